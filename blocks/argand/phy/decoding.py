"""From a frame's soft bits to one user's checked payload, and back to priors for the detector."""

from collections.abc import Callable
from functools import lru_cache
from typing import Protocol, cast

import numpy as np
import torch
from torch import Tensor

from argand.fec import Code, Decoded, LdpcCode, TransportBlock
from argand.fec.ldpc_decoder import LIMIT, STEPS_PER_NAT, LdpcDecoder
from argand.fec.transport_decoder import TransportDecoder
from argand.waveform import UserFormat

CERTAIN_NATS = 3
"""A prior L leaves its bit the doubt 1 - (L / CERTAIN_NATS)^2, and none from this size up."""
PRIOR_LIMIT_NATS = LIMIT / STEPS_PER_NAT
"""The detectors are made for priors of the LDPC decoder's range."""


class UserResults(Protocol):
    """What has been made of one user's payloads in a batch, so far."""

    @property
    def crc_ok(self) -> np.ndarray:
        """[frame, block] bool."""

    def decoded(self) -> Decoded:
        """Of all frames."""


class UserDecoder(UserResults, Protocol):
    """One user's decoding in a batch, from pass to pass.

    `frames` index the batch. LLRs and priors are the whole batch's, [frame, stream, bit, element].
    Their rows may be padded past the last element.
    """

    def decode(self, frames: np.ndarray, llr: Tensor, patient: np.ndarray) -> None:
        """Try the blocks that have not passed. `patient` frames do not stop when they stall."""

    def feed_back(self, frames: np.ndarray, prior: Tensor) -> np.ndarray:
        """Write the user's extrinsic LLRs into `prior`. Returns the sum of their doubt [frame]."""


class CombiningDecoder(UserDecoder, Protocol):
    """A `UserDecoder` of a `TransportBlock`, which can take up where an earlier one has failed."""

    def combine(self, earlier: np.ndarray) -> None:
        """As `TransportDecoder.combine`."""

    def soft_buffer(self) -> np.ndarray:
        """As `TransportDecoder.soft_buffer`."""


class _PlainDecoder:
    """Gives any `Code` the calls of `TransportDecoder`. It starts afresh each time."""

    def __init__(self, code: Code, frames: int) -> None:
        self._code = code
        self._payloads = [b""] * frames
        self._extrinsic = np.zeros((frames, code.coded_bits), np.float32)
        self.crc_ok = np.zeros((frames, code.blocks), bool)

    def decode(self, frames: np.ndarray, llr: Tensor, patient: np.ndarray) -> None:
        failed = ~self.crc_ok[frames].all(1)
        if len(frames := frames[failed]):
            decoded, self._extrinsic[frames] = self._code.decode(llr.numpy(force=True)[failed])
            self.crc_ok[frames] = decoded.crc_ok
            for frame, payload in zip(frames, decoded.payloads, strict=True):
                self._payloads[frame] = payload

    def extrinsic(self, frames: np.ndarray) -> Tensor:
        extrinsic = self._extrinsic[frames].clip(-PRIOR_LIMIT_NATS, PRIOR_LIMIT_NATS)
        if (passed := self.crc_ok[frames].all(1)).any():
            bits = self._code.encode([self._payloads[frame] for frame in frames[passed]])
            extrinsic[passed] = np.where(bits, -PRIOR_LIMIT_NATS, PRIOR_LIMIT_NATS)
        return torch.from_numpy(extrinsic)

    def decoded(self) -> Decoded:
        return Decoded(self._payloads, self.crc_ok)


@lru_cache(64)
def _signs(user: UserFormat, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(1 - 2 * user.flips.astype(np.float32)).to(device)


class TorchUserDecoder:
    """A `UserDecoder` that picks out and descrambles the user's bits for its code."""

    def __init__(
        self,
        user: UserFormat,
        frames: int,
        device: torch.device,
        make_decoder: Callable[[LdpcCode], LdpcDecoder] = LdpcDecoder,
    ) -> None:
        assert user.code
        self._streams = slice(user.streams.start, user.streams.stop)
        self._bits = user.constellation.bits
        self._header_bits = user.header_symbols * self._bits
        self._signs = _signs(user, device)
        self._decoder = (
            TransportDecoder(user.code, frames, device, make_decoder)
            if type(user.code) is TransportBlock
            else _PlainDecoder(user.code, frames)
        )

    @property
    def crc_ok(self) -> np.ndarray:
        return self._decoder.crc_ok

    def decode(self, frames: np.ndarray, llr: Tensor, patient: np.ndarray) -> None:
        in_order = llr[frames, self._streams, : self._bits].permute(0, 3, 1, 2).flatten(1)
        coded = in_order[:, self._header_bits :][:, : len(self._signs)]
        self._decoder.decode(frames, coded * self._signs, patient)

    def feed_back(self, frames: np.ndarray, prior: Tensor) -> np.ndarray:
        extrinsic = self._decoder.extrinsic(frames).to(prior) * self._signs
        in_order = torch.nn.functional.pad(extrinsic, (self._header_bits, 0))
        streams = self._streams.stop - self._streams.start
        by_stream = in_order.view(len(frames), -1, streams, self._bits).permute(0, 2, 3, 1)
        prior[frames, self._streams, : self._bits, : by_stream.shape[-1]] = by_stream
        return (1 - (extrinsic / CERTAIN_NATS) ** 2).relu().sum(1).numpy(force=True)

    def decoded(self) -> Decoded:
        return self._decoder.decoded()

    def combine(self, earlier: np.ndarray) -> None:
        cast(TransportDecoder, self._decoder).combine(earlier)

    def soft_buffer(self) -> np.ndarray:
        return cast(TransportDecoder, self._decoder).soft_buffer()
