"""What one frame carries where. A link fixes the numerology, and each frame brings a format."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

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


class Run(NamedTuple):
    """OFDM symbols in a row, their data elements, and each stream's constellation on them."""

    symbols: np.ndarray
    elements: slice
    constellations: tuple[Constellation, ...]

    def own_bits(self, llr: Any) -> Any:
        """Its part of a frame's LLRs [..., stream, bit, element]."""
        return llr[..., : max(each.bits for each in self.constellations), self.elements]


@dataclass(frozen=True)
class FrameFormat:
    """An allocation with its pilots, and the users who share it.

    Formats compare by value, and a receiver keeps a plan for each of those that it has met lately.

    Attributes:
        is_single: its frames come one at a time, so a receiver need not prepare for batches.
        symbol_constellations: for uncoded users, each OFDM symbol's with data, if they differ.
            The users' own is then the largest.
    """

    layout: FrameLayout
    users: tuple[UserFormat, ...]
    is_single: bool = False
    symbol_constellations: tuple[Constellation, ...] = ()

    def __post_init__(self) -> None:
        streams = [stream for user in self.users for stream in user.streams]
        if streams != [*range(self.layout.streams)]:
            raise ArgandError(
                f"a format's users must send the layout's {self.layout.streams} streams in order, "
                f"got {streams}"
            )
        if mixed := self.symbol_constellations:
            largest = max(mixed, key=lambda each: each.bits)
            is_uncoded = not self.coded_users and {*self.constellations} == {largest}
            if not is_uncoded or len(mixed) != self.layout.data.any(1).sum():
                raise ArgandError(
                    "symbol_constellations needs one for each symbol with data, and uncoded users "
                    "that have the largest of them"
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
    def runs(self) -> tuple[Run, ...]:
        """Its symbols with data, cut wherever their constellations change."""
        data, streams = self.layout.data, self.layout.streams
        rows, ends = np.flatnonzero(data.any(1)), data.sum(1).cumsum()
        mixed = [(each,) * streams for each in self.symbol_constellations]
        runs, first_row, first = [], 0, 0
        for constellations, alike in groupby(mixed or [self.constellations] * len(rows)):
            its_rows = rows[first_row : (first_row := first_row + len([*alike]))]
            runs.append(
                Run(its_rows, slice(first, first := int(ends[its_rows[-1]])), constellations)
            )
        return tuple(runs)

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
