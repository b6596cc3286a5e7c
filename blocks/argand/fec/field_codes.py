"""What a frame with a header needs of the code on one of its fields."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np


def to_bits(data: bytes) -> np.ndarray:
    """[bit] uint8, each byte's lowest bit first."""
    return np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")


def to_bytes(bits: np.ndarray) -> bytes:
    """The reverse of `to_bits`. A last byte is filled with zeros."""
    return np.packbits(bits, bitorder="little").tobytes()


class FieldCode(ABC):
    """Protects `data_bits` bits. Unlike a `Code`, it leaves checking them to its field."""

    data_bits: int

    @property
    @abstractmethod
    def coded_bits(self) -> int:
        """How many bits go on the air."""

    @abstractmethod
    def encode(self, bits: np.ndarray) -> np.ndarray:
        """[data bit] uint8 -> [coded bit] uint8."""

    @abstractmethod
    def decode(self, llr: np.ndarray) -> np.ndarray:
        """LLRs [coded bit] -> the likeliest data bits."""

    def extrinsic(self, llr: np.ndarray) -> np.ndarray:
        """LLRs [coded bit] -> what the other bits say of each. This drives turbo iterations."""
        return np.zeros_like(llr)


@dataclass(frozen=True)
class Uncoded(FieldCode):
    """The bits go out as they are."""

    data_bits: int

    @property
    def coded_bits(self) -> int:
        return self.data_bits

    def encode(self, bits: np.ndarray) -> np.ndarray:
        return bits

    def decode(self, llr: np.ndarray) -> np.ndarray:
        return (llr < 0).view(np.uint8)
