"""Layered LDPC decoding in 8-bit fixed point, which its compiled twin matches bit for bit.

A check sends each bit the box-plus of its other inputs. Only the three weakest inputs matter much,
so only they are combined, with a piecewise-linear form of log(1 + exp(-x)).
"""

import torch
from torch import Tensor, nn

from argand.waveform.coding import LdpcCode

STEPS_PER_NAT = 8
LIMIT = 127
"""Of a posterior. A check remembers only what of its message fitted, so saturation erases nothing."""
MESSAGE_LIMIT = 63
CHANNEL_LIMIT = 60
"""Below MESSAGE_LIMIT, so that one check can overturn a parity bit that has no other."""
KNEES = (22, 6)  # log(1 + exp(-x)) is about (max(22 - x, 0) + max(6 - x, 0)) / 4, in steps
MAX_ITERATIONS = 25


def _box_plus(weak: Tensor, strong: Tensor) -> Tensor:
    """The reliability of the parity of two bits, for 0 <= weak <= strong."""
    near, far = (
        sum((knee - x).clamp(min=0) for knee in KNEES) for x in (strong - weak, strong + weak)
    )
    return (weak - ((near - far + 1) >> 2)).clamp(min=0)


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
                inputs = (posterior[:, bits] - message).clamp(-LIMIT - 1, LIMIT)
                size = inputs.abs()
                first, second, third = size.topk(3, 1, largest=False).values.split(1, 1)
                to_weakest = _box_plus(second, third)
                to_others = _box_plus(first.minimum(to_weakest), first.maximum(to_weakest))
                size = torch.where(size == first, to_weakest, to_others).clamp(max=MESSAGE_LIMIT)
                negative = inputs < 0
                flip = negative ^ (negative.sum(1, keepdim=True) % 2 == 1)
                posterior[:, bits] = (inputs + size.where(~flip, -size)).clamp(-LIMIT - 1, LIMIT)
                message.copy_(posterior[:, bits] - inputs)
            result[active] = posterior.to(torch.int8)
            failed = [((posterior[:, bits] < 0).sum(1) % 2).any(1) for bits in layers]
            going = torch.stack(failed).any(0).nonzero()[:, 0]
            if not len(going):
                break
            active, posterior = active[going], posterior[going]
            messages = [message[going] for message in messages]
        return result.view_as(llr)
