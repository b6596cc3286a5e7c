"""From a frame's soft bits to decoded words, and back."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from argand.phy.decoding.ldpc import CHANNEL_LIMIT, LIMIT, STEPS_PER_NAT, LdpcDecoder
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
    crc_ok: Tensor


class Collector(Tables):
    """Undoes one user's scrambling, interleaving and rate matching.

    LLRs [frame, stream, bit, element] -> words [frame, block, column, z] for the decoder.
    """

    scale: Tensor
    source: Tensor
    filler: Tensor

    def __init__(self, user: CodedUser) -> None:
        super().__init__()
        coding = user.coding
        self.shape = (coding.blocks, coding.columns, coding.code.z)
        self.span = slice(int(user.places.min()), int(user.places.max()) + 1)
        places = user.places - self.span.start
        scale = np.zeros(places.max() + 1, np.float32)
        scale[places] = STEPS_PER_NAT * (1 - 2.0 * user.flips)
        # At low rates a bit is sent more than once, and each copy gets a row. One that is never
        # sent comes from a zero past the end.
        order = np.argsort(coding.position, kind="stable")
        position = coding.position[order]
        copy = np.arange(position.size) - np.searchsorted(position, position)
        source = np.full((copy.max() + 1, np.prod(self.shape)), len(scale), np.int32)
        source[copy, position] = places[order]
        filler = np.zeros((coding.blocks, coding.columns * coding.code.z), np.int8)
        filler[:, coding.block_bits : coding.code.info_columns * coding.code.z] = LIMIT
        self.keep(scale=scale, source=source, filler=filler.ravel())

    def forward(self, llr: Tensor) -> Tensor:
        steps = (llr.flatten(1)[:, self.span] * self.scale).nan_to_num_()
        steps = steps.clamp_(-CHANNEL_LIMIT, CHANNEL_LIMIT).round_().to(torch.int8)
        copies = nn.functional.pad(steps, (0, 1)).index_select(1, self.source.flatten())
        total = copies.view(-1, *self.source.shape).sum(1).clamp_(-CHANNEL_LIMIT, CHANNEL_LIMIT)
        return (total.to(torch.int8) + self.filler).view(-1, *self.shape)


class UserDecoder(Tables):
    """Decodes one user's code blocks, and checks them."""

    places: Tensor
    position: Tensor
    signs: Tensor

    def __init__(self, user: CodedUser) -> None:
        super().__init__()
        self.coding = user.coding
        self.collect: nn.Module = Collector(user)
        self.ldpc: nn.Module = LdpcDecoder(user.coding.code)
        signs = 1 - 2 * user.flips.astype(np.float32)
        self.keep(places=user.places, position=user.coding.position, signs=signs)

    def forward(self, llr: Tensor) -> Tensor:
        """LLRs [frame, stream, bit, element] -> decoded words [frame, block, column, z]."""
        received = self.collect(llr)
        return self.ldpc(received.flatten(0, 1)).view_as(received)

    def retry(self, llr: Tensor, earlier: Decoding) -> Decoding:
        """Decode the blocks that were not right `earlier`."""
        received, wrong = self.collect(llr), ~earlier.crc_ok
        words = earlier.words.index_put((wrong,), self.ldpc(received[wrong]))
        right = self.coding.check(words.numpy(force=True)).crc_ok
        return Decoding(received, words, torch.from_numpy(right).to(llr.device))

    def feed_back(self, decoding: Decoding, prior: Tensor) -> None:
        """Write what the code has added about each of this user's bits into a detector's prior."""
        received, words, right = decoding
        steps = torch.where(right[..., None, None], LIMIT * words.sign(), words.short() - received)
        steps = steps.clamp(-LIMIT, LIMIT).flatten(1).index_select(1, self.position)
        prior.flatten(1).index_copy_(1, self.places, steps * (self.signs / STEPS_PER_NAT))
