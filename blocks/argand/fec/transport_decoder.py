"""Decoding transport blocks in PyTorch, over as many turbo iterations as they take."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from argand.fec.code import Decoded
from argand.fec.ldpc import LdpcCode
from argand.fec.ldpc_decoder import CHANNEL_LIMIT, LIMIT, STEPS_PER_NAT, LdpcDecoder
from argand.fec.transport import TransportBlock


@lru_cache(64)
def _position(code: TransportBlock, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(code.position).to(device)


def dematch(code: TransportBlock, llr: Tensor, earlier: Tensor | None = None) -> Tensor:
    """Rate dematching: LLRs [frame, coded bit] -> the decoder's [frame, block, column, z] int8.

    Copies of a bit add up, bits that were never sent are zero, and filler bits are certain.
    `earlier` [frame, block, bit of a word] is what other transmissions have shown.
    """
    steps = (llr * STEPS_PER_NAT).nan_to_num().clamp(-CHANNEL_LIMIT, CHANNEL_LIMIT).round()
    words = steps.new_zeros(len(llr), code.blocks, code.columns * code.ldpc.z)
    words.flatten(1).index_add_(1, _position(code, llr.device), steps)
    words += 0 if earlier is None else earlier
    words.clamp_(-CHANNEL_LIMIT, CHANNEL_LIMIT)
    words[..., code.filler] = LIMIT
    return words.to(torch.int8).unflatten(2, (code.columns, -1))


def kept_steps(
    code: TransportBlock, received: np.ndarray, posterior: np.ndarray, crc_ok: np.ndarray
) -> np.ndarray:
    """What HARQ keeps of a decoder's words [frame, block, bit] int8, for the next transmission.

    That is all that the channel has shown so far, and certainty of the blocks that have passed.
    """
    kept = received.copy()
    is_one = posterior[crc_ok, : code.block_bits] < 0
    kept[crc_ok, : code.block_bits] = np.where(is_one, -LIMIT, LIMIT)
    return kept


class TransportDecoder:
    """The state of one user's code blocks in a batch. `frames` index that batch.

    A block that has passed its CRC is left alone. The others keep their checks' messages, so a
    new pass of the detector only changes the channel's share of each posterior.

    Attributes:
        crc_ok: [frame, block] bool.
    """

    def __init__(
        self,
        code: TransportBlock,
        frames: int,
        device: torch.device | None = None,
        make_decoder: Callable[[LdpcCode], LdpcDecoder] = LdpcDecoder,
    ) -> None:
        self._code = code
        self._ldpc = make_decoder(code.ldpc)
        self._received, self._posterior, self._messages = (
            torch.zeros(frames, code.blocks, rows, code.ldpc.z, dtype=torch.int8, device=device)
            for rows in (code.columns, code.columns, code.ldpc.edge_count(code.columns))
        )
        self._payloads = [b""] * frames
        self._earlier: Tensor | None = None
        self.crc_ok = np.zeros((frames, code.blocks), bool)

    def combine(self, earlier: np.ndarray) -> None:
        """Have every pass add these to its LLRs: the `soft_buffer` of earlier transmissions."""
        self._earlier = torch.from_numpy(earlier).to(self._received.device)

    def soft_buffer(self) -> np.ndarray:
        """See `kept_steps`."""
        received = self._received.flatten(2).numpy(force=True)
        posterior = self._posterior.flatten(2).numpy(force=True)
        return kept_steps(self._code, received, posterior, self.crc_ok)

    def decode(self, frames: np.ndarray, llr: Tensor, patient: np.ndarray) -> None:
        """Take new LLRs [frame, coded bit]. Frames that are not `patient` stop when they stall."""
        rows, blocks = np.nonzero(~self.crc_ok[frames])
        failed = frames[rows], blocks
        before, received = self._posterior[failed].short(), self._received[failed]
        earlier = None if self._earlier is None else self._earlier[frames]
        fresh = dematch(self._code, llr, earlier)[rows, blocks]
        posterior = (before + fresh - received).clamp(-LIMIT - 1, LIMIT)
        self._received[failed] = (received + (posterior - before)).to(torch.int8)
        self._posterior[failed], self._messages[failed] = self._ldpc.resume(
            posterior.to(torch.int8),
            self._messages[failed],
            torch.from_numpy(patient[rows]).to(llr.device),
        )
        payloads, self.crc_ok[frames] = self._code.check(self._posterior[frames].numpy(force=True))
        for frame, payload in zip(frames, payloads, strict=True):
            self._payloads[frame] = payload

    def extrinsic(self, frames: np.ndarray) -> Tensor:
        """What the code has added about each bit, in nats: [frame, coded bit]."""
        posterior = self._posterior[frames]
        passed = torch.from_numpy(self.crc_ok[frames]).to(posterior.device)[..., None, None]
        added = (posterior.short() - self._received[frames]).clamp(-LIMIT, LIMIT)
        steps = torch.where(passed, torch.where(posterior < 0, -LIMIT, LIMIT), added)
        return steps.flatten(1)[:, _position(self._code, steps.device)] / STEPS_PER_NAT

    def decoded(self) -> Decoded:
        """Of all frames."""
        return Decoded(self._payloads, self.crc_ok)
