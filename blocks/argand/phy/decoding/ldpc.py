"""Layered LDPC decoding in 8-bit fixed point, which its compiled twin matches bit for bit.

A check sends its weakest bit the box-plus of all other inputs, and every other bit the box-plus of
all inputs (Jones and others' approximate min*). Cheaper rules decode nearly as well, but overstate
what a failed word knows, which misleads a further round.
"""

from functools import reduce

import torch
from torch import Tensor, nn

from argand.fec import LdpcCode

STEPS_PER_NAT = 8
LIMIT = 127
"""Of a posterior. A check remembers only what it managed to add, so saturation erases nothing."""
MESSAGE_LIMIT = 63
CHANNEL_LIMIT = 60
"""Below MESSAGE_LIMIT, so that one check can overturn a parity bit that has no other."""
KNEES = (22, 6)  # log(1 + exp(-x)) is about (max(22 - x, 0) + max(6 - x, 0)) / 4, in steps
MAX_ITERATIONS = 20


def _box_plus(a: Tensor, b: Tensor) -> Tensor:
    """The reliability of the parity of two bits, from theirs."""
    near, far = (sum((knee - x).clamp(min=0) for knee in KNEES) for x in ((a - b).abs(), a + b))
    return (a.minimum(b) - ((near - far + 1) >> 2)).clamp(min=0)


def _checks(inputs: Tensor) -> Tensor:
    """What each check sends back to its inputs [word, edge, check]."""
    sizes = inputs.abs()
    weakest = sizes.cummin(1).values
    rest = reduce(_box_plus, sizes[:, 1:].maximum(weakest[:, :-1]).split(1, 1))
    weakest, negative = weakest[:, -1:], inputs < 0
    sizes = torch.where(sizes == weakest, rest, _box_plus(weakest, rest)).clamp(max=MESSAGE_LIMIT)
    return sizes.where(negative == (negative.sum(1, keepdim=True) % 2 == 1), -sizes)


class LdpcDecoder(nn.Module):
    """Each word stops at the first iteration after which all of its checks hold."""

    def __init__(self, code: LdpcCode, iterations: int = MAX_ITERATIONS) -> None:
        super().__init__()
        self.code, self.iterations = code, iterations

    def forward(self, llr: Tensor) -> Tensor:
        """
        Args:
            llr: [word, column, z] int8, in steps and within LIMIT. Columns past the core that
                were never sent may be left off, and their checks are then skipped.
        Returns:
            Posterior LLRs of the same form.
        """
        z = self.code.z
        layers = []
        for row in self.code.rows[: llr.shape[1] - self.code.info_columns]:
            column, shift = torch.tensor(row, device=llr.device).T[..., None]
            layers.append(column * z + (torch.arange(z, device=llr.device) + shift) % z)
        result = llr.flatten(1).clone()
        posterior, active = result.short(), torch.arange(len(llr), device=llr.device)
        messages = [posterior.new_zeros(len(llr), *bits.shape) for bits in layers]
        for _ in range(self.iterations):
            for bits, message in zip(layers, messages, strict=True):
                before = posterior[:, bits]
                change = _checks((before - message).clamp(-LIMIT - 1, LIMIT)) - message
                posterior[:, bits] = (before + change).clamp(-LIMIT - 1, LIMIT)
                message += posterior[:, bits] - before
            result[active] = posterior.to(torch.int8)
            failed = [((posterior[:, bits] < 0).sum(1) % 2).any(1) for bits in layers]
            going = torch.stack(failed).any(0).nonzero()[:, 0]
            if not len(going):
                break
            active, posterior = active[going], posterior[going]
            messages = [message[going] for message in messages]
        return result.view_as(llr)
