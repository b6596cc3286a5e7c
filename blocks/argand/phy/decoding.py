"""From a frame's soft bits to decoded words."""

import numpy as np
import torch
from torch import Tensor, nn

from argand.phy.ldpc import CHANNEL_LIMIT, LIMIT, STEPS_PER_NAT, LdpcDecoder
from argand.phy.tables import Tables
from argand.waveform import CodedUser


class UserDecoder(Tables):
    """Undoes one user's scrambling, interleaving and rate matching, and decodes the code blocks."""

    source: Tensor
    scale: Tensor
    filler: Tensor

    def __init__(self, user: CodedUser) -> None:
        super().__init__()
        coding = user.coding
        self.ldpc: nn.Module = LdpcDecoder(coding.code)
        self.shape = (coding.blocks, coding.columns, coding.code.z)
        # At low rates a bit is sent more than once, and each copy gets a row of the tables.
        order = np.argsort(coding.position, kind="stable")
        position = coding.position[order]
        copy = np.arange(position.size) - np.searchsorted(position, position)
        source = np.zeros((copy.max() + 1, np.prod(self.shape)), np.int32)
        scale = np.zeros(source.shape, np.float32)
        source[copy, position] = user.places[order]
        scale[copy, position] = STEPS_PER_NAT * (1 - 2.0 * user.flips[order])
        filler = np.zeros((coding.blocks, coding.columns * coding.code.z), np.int8)
        filler[:, coding.block_bits : coding.code.info_columns * coding.code.z] = LIMIT
        self.keep(source=source, scale=scale, filler=filler.ravel())

    def forward(self, llr: Tensor) -> Tensor:
        """LLRs [frame, stream, bit, element] -> posteriors [frame, block, column, z], int8."""
        copies = llr.flatten(1).index_select(1, self.source.flatten()).view(-1, *self.source.shape)
        steps = (
            (copies * self.scale)
            .sum(1)
            .nan_to_num_()
            .clamp_(-CHANNEL_LIMIT, CHANNEL_LIMIT)
            .round_()
        )
        words = (steps.to(torch.int8) + self.filler).view(-1, *self.shape[1:])
        return self.ldpc(words).view(-1, *self.shape)
