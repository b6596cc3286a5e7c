"""What the receiver needs of a channel code."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Decoded(NamedTuple):
    """One user's payload in each frame.

    Attributes:
        payloads: one for each frame, failed ones included.
        crc_ok: [frame, block] bool. A payload is right if all of its code blocks pass.
    """

    payloads: list[bytes]
    crc_ok: np.ndarray

    @classmethod
    def joined(cls, batches: Sequence["Decoded"]) -> "Decoded":
        """The frames of one batch after another's."""
        payloads = [payload for batch in batches for payload in batch.payloads]
        return cls(payloads, np.concatenate([batch.crc_ok for batch in batches]))


class Code(ABC):
    """Protects a payload of fixed size, and can tell whether it has been recovered.

    A code is part of a `FrameFormat`, so it must compare and hash by value, as a frozen dataclass
    does. Backends have compiled decoders for `TransportBlock`, and call `decode` for any other.
    """

    @property
    @abstractmethod
    def payload_bytes(self) -> int:
        """The size of a payload."""

    @property
    @abstractmethod
    def coded_bits(self) -> int:
        """How many bits go on the air for one payload."""

    @property
    def blocks(self) -> int:
        """How many parts of a payload are checked separately."""
        return 1

    @abstractmethod
    def encode(self, payloads: Sequence[bytes]) -> np.ndarray:
        """Payloads -> bits [payload, coded bit] uint8."""

    @abstractmethod
    def decode(self, llr: np.ndarray) -> tuple[Decoded, np.ndarray]:
        """LLRs [payload, coded bit] -> the payloads, and extrinsic LLRs shaped as the input.

        Extrinsic LLRs are what the other bits say of each bit. They drive the turbo iterations, and
        a decoder that has none may return zeros.
        """
