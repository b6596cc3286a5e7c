"""From a frame's soft bits to decoded words, and back."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from argand.phy.ldpc import CHANNEL_LIMIT, LIMIT, STEPS_PER_NAT, LdpcDecoder
from argand.phy.tables import Tables
from argand.waveform import CodedUser


class Decoding(NamedTuple):
    """One user's code blocks.

    Attributes:
        received, words: [frame, block, column, z] int8; LLRs before and after the decoder.
        right: [frame, block] bool; the block has passed its CRC.
    """

    received: Tensor
    words: Tensor
    right: Tensor


class UserDecoder(Tables):
    """Undoes one user's scrambling, interleaving and rate matching, and decodes the code blocks."""

    source: Tensor
    scale: Tensor
    filler: Tensor
    places: Tensor
    position: Tensor
    signs: Tensor

    def __init__(self, user: CodedUser) -> None:
        super().__init__()
        self.coding = coding = user.coding
        self.ldpc: nn.Module = LdpcDecoder(coding.code)
        self.shape = (coding.blocks, coding.columns, coding.code.z)
        signs = 1 - 2 * user.flips.astype(np.float32)
        # At low rates a bit is sent more than once, and each copy gets a row of the tables.
        order = np.argsort(coding.position, kind="stable")
        position = coding.position[order]
        copy = np.arange(position.size) - np.searchsorted(position, position)
        source = np.zeros((copy.max() + 1, np.prod(self.shape)), np.int32)
        scale = np.zeros(source.shape, np.float32)
        source[copy, position] = user.places[order]
        scale[copy, position] = STEPS_PER_NAT * signs[order]
        filler = np.zeros((coding.blocks, coding.columns * coding.code.z), np.int8)
        filler[:, coding.block_bits : coding.code.info_columns * coding.code.z] = LIMIT
        self.keep(source=source, scale=scale, filler=filler.ravel())
        self.keep(places=user.places, position=coding.position, signs=signs)

    def forward(self, llr: Tensor, earlier: Decoding | None = None) -> Decoding:
        """llr: [frame, stream, bit, element]. Blocks that were right `earlier` are left alone."""
        copies = llr.flatten(1).index_select(1, self.source.flatten()).view(-1, *self.source.shape)
        steps = (copies * self.scale).sum(1).nan_to_num_().clamp_(-CHANNEL_LIMIT, CHANNEL_LIMIT)
        received = (steps.round_().to(torch.int8) + self.filler).view(-1, *self.shape)
        if earlier is None:
            words = self.ldpc(received.flatten(0, 1)).view_as(received)
        else:
            words = earlier.words.index_put((~earlier.right,), self.ldpc(received[~earlier.right]))
        right = torch.from_numpy(self.coding.check(words.cpu().numpy())[1])
        return Decoding(received, words, right.to(llr.device))

    def feed_back(self, decoding: Decoding, prior: Tensor) -> None:
        """Write what the code has added about each of this user's bits into a detector's prior."""
        received, words, right = decoding
        steps = torch.where(right[..., None, None], LIMIT * words.sign(), words.short() - received)
        steps = steps.clamp(-LIMIT, LIMIT).flatten(1).index_select(1, self.position)
        prior.flatten(1).index_copy_(1, self.places, steps * (self.signs / STEPS_PER_NAT))
