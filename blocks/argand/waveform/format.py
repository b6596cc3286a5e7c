"""What one frame carries where. A link fixes the numerology, and each frame brings a format."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from argand.errors import ArgandError
from argand.fec import Code
from argand.waveform.constellation import Constellation
from argand.waveform.layout import FrameLayout
from argand.waveform.sequences import gold_bits


@dataclass(frozen=True)
class UserFormat:
    """One user's share of a frame.

    Its symbols fill the data elements in order, and within each element its streams in order.

    Attributes:
        streams: which of the layout's it sends.
        code: None if its bits go out as they are.
        scrambling_seed: of the Gold sequence that flips its coded bits; None for no scrambling.
        header_symbols: how many of its first symbols lie outside the code.
    """

    streams: range
    constellation: Constellation
    code: Code | None = None
    scrambling_seed: int | None = None
    header_symbols: int = 0

    @cached_property
    def flips(self) -> np.ndarray:
        """[coded bit] uint8: the scrambling."""
        assert self.code
        if self.scrambling_seed is None:
            return np.zeros(self.code.coded_bits, np.uint8)
        return gold_bits(self.scrambling_seed, self.code.coded_bits)

    def encode(self, payloads: Sequence[bytes]) -> np.ndarray:
        """Payloads of the code's size -> the symbols after the header, [payload, symbol]."""
        assert self.code
        bits = self.code.encode(payloads) ^ self.flips
        return self.constellation.map(bits.reshape(len(bits), -1, self.constellation.bits))


@dataclass(frozen=True)
class FrameFormat:
    """An allocation with its pilots, and the users who share it.

    Formats compare by value, and a receiver keeps a plan for each of those that it has met lately.

    Attributes:
        is_single: its frames come one at a time, so a receiver need not prepare for batches.
    """

    layout: FrameLayout
    users: tuple[UserFormat, ...]
    is_single: bool = False

    def __post_init__(self) -> None:
        streams = [stream for user in self.users for stream in user.streams]
        if streams != [*range(self.layout.streams)]:
            raise ArgandError(
                f"a format's users must send the layout's {self.layout.streams} streams in order, "
                f"got {streams}"
            )
        for user in self.users:
            symbols = self.layout.data_elements * len(user.streams) - user.header_symbols
            if user.code and user.code.coded_bits != symbols * user.constellation.bits:
                raise ArgandError(
                    f"a code gives {user.code.coded_bits} bits, but its user's symbols carry "
                    f"{symbols * user.constellation.bits}"
                )

    @cached_property
    def constellations(self) -> tuple[Constellation, ...]:
        """One for each stream."""
        return tuple(user.constellation for user in self.users for _ in user.streams)

    @cached_property
    def coded_users(self) -> tuple[UserFormat, ...]:
        """Those that have a code."""
        return tuple(user for user in self.users if user.code)

    @cached_property
    def coded_bits(self) -> int:
        """Of all users together."""
        return sum(user.code.coded_bits for user in self.users if user.code)

    @cached_property
    def llr_shape(self) -> tuple[int, int, int]:
        """[stream, bit, element], as a detector gives one frame's soft bits."""
        bits = max(user.constellation.bits for user in self.users)
        return self.layout.streams, bits, self.layout.data_elements
