"""Layered LDPC decoding in 8-bit fixed point, which its compiled twin matches bit for bit.

A check sends its weakest bit the box-plus of all other inputs, and every other bit the box-plus of
all inputs (Jones and others' approximate min*). Cheaper rules decode nearly as well, but overstate
what a failed word knows, which misleads a turbo iteration.

Rows run from the last to the first. The short checks at the end are the ones that can recover the
punctured columns, so the long core checks then have something to work with in the same iteration.
"""

from functools import reduce

import torch
from torch import Tensor, nn

from argand.fec.ldpc import CORE_ROWS, LdpcCode

STEPS_PER_NAT = 8
LIMIT = 127
"""Of a posterior. A check remembers only what it managed to add, so saturation erases nothing."""
MESSAGE_LIMIT = 63
CHANNEL_LIMIT = 60
"""Below MESSAGE_LIMIT, so that one check can overturn a parity bit that has no other."""
KNEES = (22, 6)  # log(1 + exp(-x)) is about (max(22 - x, 0) + max(6 - x, 0)) / 4, in steps
MAX_ITERATIONS = 20
STALLED_256THS = 252
"""A run has stalled once an iteration leaves this share of the last one's unsatisfied checks."""


def _box_plus(a: Tensor, b: Tensor) -> Tensor:
    """The reliability of the parity of two bits, from theirs."""
    near, far = (sum((knee - x).clamp(min=0) for knee in KNEES) for x in ((a - b).abs(), a + b))
    return (a.minimum(b) - ((near - far + 1) >> 2)).clamp(min=0)


def _checks(inputs: Tensor) -> Tensor:
    """What each check sends back to its inputs [word, edge, check]."""
    sizes = inputs.abs()
    weakest = sizes.cummin(1).values
    others = sizes[:, 1:].maximum(weakest[:, :-1]).split(1, 1)
    # In two chains, which a processor can overlap.
    rest = _box_plus(reduce(_box_plus, others[::2]), reduce(_box_plus, others[1::2]))
    weakest, negative = weakest[:, -1:], inputs < 0
    sizes = torch.where(sizes == weakest, rest, _box_plus(weakest, rest)).clamp(max=MESSAGE_LIMIT)
    return sizes.where(negative == (negative.sum(1, keepdim=True) % 2 == 1), -sizes)


class LdpcDecoder(nn.Module):
    """Each word stops at the first iteration after which all of its checks hold.

    Words are [word, column, z] int8 LLRs, in steps and within LIMIT. Columns past the core that
    were never sent may be left off, and their checks are then skipped.
    """

    def __init__(self, code: LdpcCode, iterations: int = MAX_ITERATIONS) -> None:
        super().__init__()
        self.code, self.iterations = code, iterations

    def forward(self, llr: Tensor) -> Tensor:
        """The channel's LLRs -> the posterior's."""
        messages = llr.new_zeros(len(llr), self.code.edge_count(llr.shape[1]), self.code.z)
        return self.resume(llr, messages, llr.new_ones(len(llr), dtype=torch.bool))[0]

    def resume(self, posterior: Tensor, messages: Tensor, patient: Tensor) -> tuple[Tensor, Tensor]:
        """Go on from an earlier state, and return the new one.

        Args:
            posterior: the channel's LLRs plus the messages.
            messages: [word, edge, z] int8; what each check has added to each of its bits.
            patient: [word] bool. The other words stop once their core checks hold, as those cover
                all information bits; and also when they stall.
        """
        z, device = self.code.z, posterior.device
        layers = []
        for row in self.code.rows[: posterior.shape[1] - self.code.info_columns]:
            column, shift = torch.tensor(row, device=device).T[..., None]
            layers.append(column * z + (torch.arange(z, device=device) + shift) % z)
        degrees = [len(bits) for bits in layers]
        words, messages = posterior.flatten(1).short(), messages.short()
        active = torch.arange(len(words), device=device)
        unsatisfied = torch.full_like(active, 2 * z * len(layers))
        for _ in range(self.iterations):
            word, message = words[active], messages[active]
            count = torch.zeros_like(active)
            for bits, old in reversed([*zip(layers, message.split(degrees, 1), strict=True)]):
                before = word[:, bits]
                inputs = (before - old).clamp(-LIMIT - 1, LIMIT)
                count += ((inputs < 0).sum(1) % 2).sum(1)
                word[:, bits] = (before + _checks(inputs) - old).clamp(-LIMIT - 1, LIMIT)
                old += word[:, bits] - before
            words[active], messages[active] = word, message
            failing = torch.stack([((word[:, bits] < 0).sum(1) % 2).any(1) for bits in layers])
            moving = 256 * count < STALLED_256THS * unsatisfied
            going = torch.where(
                patient[active], failing.any(0), failing[:CORE_ROWS].any(0) & moving
            )
            active, unsatisfied = active[going], count[going]
            if not len(active):
                break
        return words.to(torch.int8).view_as(posterior), messages.to(torch.int8)
