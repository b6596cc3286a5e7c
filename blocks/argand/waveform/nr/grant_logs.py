"""The grants of a cell in time order, from a file or as they come.

A grant's `sfn` wraps after 10.24 s. A log counts slots on from its first grant's, without a wrap.
"""

import codecs
import logging
import threading
import time
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from argand.errors import ArgandError
from argand.waveform.layout import MAX_STREAMS
from argand.waveform.nr.grants import FRAME_NUMBERS, MAX_LINE_BYTES, Grant, parse_grant

_MOST_COMPLAINTS = 20
_DISORDER_FRAMES = 8  # a line may be so much earlier than the one before it
_CLOSE_FRAMES = 64
_JUMP_FRAMES = 50  # by which a feed's lead on the samples may change at once, besides its delay
_MOST_IN_A_SLOT = 64
_KEPT_FRAMES = 100  # behind the receiver, for HARQ and in case it has counted the frames wrongly
_REORDER_SLOTS, _REORDER_S = 8, 0.02  # a slot's grants all come within either of these


class Entry(NamedTuple):
    """A grant, and the number of its line."""

    line: int
    grant: Grant


class SlotIndex(NamedTuple):
    """The slots that have grants, in order, and a hash of what each one's put on the air."""

    slots: np.ndarray
    contents: np.ndarray

    def contents_at(self, slots: np.ndarray) -> np.ndarray:
        """Zero for a slot that has no grant."""
        if not len(self.slots):
            return np.zeros_like(slots)
        places = self.slots.searchsorted(slots).clip(max=len(self.slots) - 1)
        return self.contents[places] * (self.slots[places] == slots)


def _content(grant: Grant) -> int:
    return hash(replace(grant, sfn=0, slot=0, harq_id=0)) >> 8  # so that a slot's sum has room


def _layers_with(grant: Grant, others: list[Grant]) -> int:
    """Those of all that share any resource block with a grant."""
    return sum(len(each.dmrs_ports) for each in others if grant.shares_blocks(each))


class GrantLog(ABC):
    """What the receiver and the transmitter ask of a cell's grants.

    Args:
        check: refuses a grant that the cell could not have given.

    Attributes:
        wait_s: how long after its samples a grant may yet come.
        bad_lines: how many have been skipped.
    """

    wait_s = 0.0

    def __init__(self, name: str, frame_slots: int, check: Callable[[Grant], object]) -> None:
        self.name, self._frame_slots, self._check = name, frame_slots, check
        self._cycle = FRAME_NUMBERS * frame_slots
        self.bad_lines = 0
        self._named: set[int] = set()

    @abstractmethod
    def index(self) -> SlotIndex:
        """Of all grants that are known now."""

    @abstractmethod
    def entries(self, slot: int) -> list[Entry]:
        """One slot's, in the order of their lines. A line that repeats another is left out."""

    @abstractmethod
    def likeliest_slot(self) -> int:
        """For samples whose place in it is not known."""

    @abstractmethod
    def most_layers(self) -> int:
        """That may share a resource block."""

    def settled_before(self) -> int:
        """No more grants are expected for any earlier slot."""
        return 2**62

    def release(self, slot: int | None) -> None:  # noqa: B027
        """The receiver has passed all slots before this one, or has lost its place."""

    def has_jumped(self) -> bool:
        """Whether its slots have lost step with the receiver's, since that was last released."""
        return False

    def may_hide_cycle(self, unheard_from: int, slot: int) -> bool:
        """Whether the grants from `unheard_from` on may be due anew, if none is heard by `slot`."""
        return False

    def complain(self, line: int, problem: object) -> None:
        """Skip a line, and say why."""
        if line in self._named:
            return
        self.bad_lines += 1
        if len(self._named) < _MOST_COMPLAINTS:
            self._named.add(line)
            last = "; later bad lines are only counted" * (len(self._named) == _MOST_COMPLAINTS)
            warn = logging.getLogger("argand").warning
            warn("%s, line %d is skipped: %s%s", self.name, line, problem, last)

    def _parsed(self, number: int, line: bytes) -> Grant | None:
        if not line.strip():
            return None
        try:
            grant = parse_grant(line)
            self._check(grant)
        except ArgandError as error:
            self.complain(number, error)
            return None
        return grant

    def _distinct(self, entries: list[Entry]) -> list[Entry]:
        if len(entries) < 2:
            return entries
        for line, _ in entries[_MOST_IN_A_SLOT:]:
            self.complain(line, f"its slot already has {_MOST_IN_A_SLOT} grants")
        firsts: dict[Grant, Entry] = {}
        for entry in entries[:_MOST_IN_A_SLOT]:
            firsts.setdefault(entry.grant, entry)
        return [*firsts.values()]


class GrantFile(GrantLog):
    """Only an index is held, and a line is read again when its slot comes."""

    def __init__(self, path: Path, frame_slots: int, check: Callable[[Grant], object]) -> None:
        super().__init__(str(path), frame_slots, check)
        if not path.is_file():
            raise ArgandError(f"the grants {path} are not a file; live ones come from a URL")
        self._path, self._lock = path, threading.Lock()
        self._file, self._most_layers = path.open("rb"), 1
        in_cycle, contents, offsets, lines = self._scan()
        if not len(lines):
            raise ArgandError(f"{path} has no usable grant; argand grants converts a gNB's log")
        is_stray = self._strays(in_cycle)
        for line in lines[is_stray].tolist():
            self.complain(line, "its sfn and slot are out of order")
        kept = np.flatnonzero(~is_stray)
        slots = in_cycle[kept[0]] + np.r_[0, self._steps(np.diff(in_cycle[kept])).cumsum()]
        order = slots.argsort(kind="stable")
        self._slots, self._offsets, self._lines = (
            array("q", each.tobytes())
            for each in (slots[order], offsets[kept[order]], lines[kept[order]])
        )
        distinct, firsts = np.unique(slots[order], return_index=True)
        self._index = SlotIndex(distinct, np.add.reduceat(contents[kept[order]], firsts))

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def index(self) -> SlotIndex:
        return self._index

    def entries(self, slot: int) -> list[Entry]:
        entries = []
        for place in range(bisect_left(self._slots, slot), bisect_right(self._slots, slot)):
            with self._lock:
                self._file.seek(self._offsets[place])
                line = self._file.readline(MAX_LINE_BYTES + 1)
            if grant := self._parsed(self._lines[place], line):
                entries.append(Entry(self._lines[place], grant))
        return self._distinct(entries)

    def likeliest_slot(self) -> int:
        return self._slots[0]

    def most_layers(self) -> int:
        return self._most_layers

    def may_hide_cycle(self, unheard_from: int, slot: int) -> bool:
        is_long = slot - unheard_from > self._cycle - 2 * _DISORDER_FRAMES * self._frame_slots
        return is_long and unheard_from <= self._slots[-1]

    def _scan(self) -> np.ndarray:
        """[(slot within the cycle, content, offset in the file, line), grant]"""
        start = self._file.read(len(codecs.BOM_UTF8))
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise ArgandError(f"{self._path} is not UTF-8 text; save it in that encoding")
        offset = self._file.seek(len(start) * (start == codecs.BOM_UTF8))
        columns, number, is_line_start = array("q"), 0, True
        together, last_slot = list[Grant](), None
        for piece in iter(partial(self._file.readline, MAX_LINE_BYTES + 1), b""):
            number += is_line_start
            if is_line_start and (grant := self._parsed(number, piece)):
                slot = grant.sfn * self._frame_slots + grant.slot
                together = together[-_MOST_IN_A_SLOT:] if slot == last_slot else []
                together.append(grant)
                last_slot = slot
                self._most_layers = max(self._most_layers, _layers_with(grant, together))
                columns.extend((slot, _content(grant), offset, number))
            if self.bad_lines > 1000 and not columns:
                break
            offset, is_line_start = offset + len(piece), piece.endswith(b"\n")
        return np.frombuffer(columns, np.int64).reshape(-1, 4).T

    def _steps(self, differences: np.ndarray) -> np.ndarray:
        """Time moves on from line to line, but for a little disorder."""
        disorder = _DISORDER_FRAMES * self._frame_slots
        return (differences + disorder) % self._cycle - disorder

    def _strays(self, in_cycle: np.ndarray) -> np.ndarray:
        """The lines that would put a whole cycle between two close neighbours."""
        steps, across = self._steps(np.diff(in_cycle)), self._steps(in_cycle[2:] - in_cycle[:-2])
        is_stray = np.zeros(len(in_cycle), bool)
        is_close = abs(across) < _CLOSE_FRAMES * self._frame_slots
        is_stray[1:-1] = is_close & (steps[:-1] + steps[1:] != across)
        return is_stray


class GrantFeed(GrantLog):
    """Grants that another thread adds. Each is taken to be within 5 s of the last.

    Attributes:
        late: how many have come after the receiver had passed their slot.
    """

    def __init__(
        self, name: str, frame_slots: int, check: Callable[[Grant], object], wait_s: float
    ) -> None:
        super().__init__(name, frame_slots, check)
        self.wait_s = wait_s
        self.late = self._lines = 0
        self._lead: int | None = None  # slots, of the last grant on the receiver
        self._has_jumped = False
        self._lock = threading.Lock()
        self._slots: list[int] = []
        self._entries: dict[int, list[Entry]] = {}
        self._contents: dict[int, int] = {}
        self._last_slot, self._last_s = 0, 0.0
        self._released: int | None = None

    def add(self, message: bytes) -> None:
        """Take one or more lines."""
        for line in message.splitlines():
            self._lines += 1
            if grant := self._parsed(self._lines, line):
                with self._lock:
                    self._insert(Entry(self._lines, grant))

    def index(self) -> SlotIndex:
        with self._lock:
            contents = [*map(self._contents.get, self._slots)]
            return SlotIndex(np.array(self._slots, np.int64), np.array(contents, np.int64))

    def entries(self, slot: int) -> list[Entry]:
        with self._lock:
            return self._distinct([*self._entries.get(slot, ())])

    def likeliest_slot(self) -> int:
        """Samples are searched only once they have waited for their grants."""
        return self._last_slot - round(100 * self.wait_s * self._frame_slots)

    def most_layers(self) -> int:
        return MAX_STREAMS

    def settled_before(self) -> int:
        with self._lock:
            is_quiet = time.monotonic() - self._last_s > _REORDER_S
            return self._last_slot + (1 if is_quiet else -_REORDER_SLOTS)

    def has_jumped(self) -> bool:
        return self._has_jumped

    def release(self, slot: int | None) -> None:
        with self._lock:
            self._released = slot
            if slot is None:
                self._lead, self._has_jumped = None, False
            else:
                self._lead = self._last_slot - slot if self._lead is None else self._lead
                self._drop(0, bisect_left(self._slots, slot - _KEPT_FRAMES * self._frame_slots))

    def _insert(self, entry: Entry) -> None:
        half = self._cycle // 2
        # After a pause, only the receiver knows how many cycles have passed.
        near = self._last_slot if self._released is None else max(self._last_slot, self._released)
        in_cycle = entry.grant.sfn * self._frame_slots + entry.grant.slot
        slot = near + (in_cycle - near + half) % self._cycle - half
        self._last_slot, self._last_s = slot, time.monotonic()
        if self._released is not None:
            self._note_lead(slot - self._released)
        if slot not in self._entries:
            insort(self._slots, slot)
        if len(entries := self._entries.setdefault(slot, [])) <= _MOST_IN_A_SLOT:
            entries.append(entry)
            self._contents[slot] = self._contents.get(slot, 0) + _content(entry.grant)
        self._drop(bisect_left(self._slots, slot + self._cycle), len(self._slots))
        self._drop(0, bisect_left(self._slots, slot - self._cycle))

    def _drop(self, first: int, end: int) -> None:
        for slot in self._slots[first:end]:
            del self._entries[slot], self._contents[slot]
        del self._slots[first:end]

    def _note_lead(self, lead: int) -> None:
        warn = logging.getLogger("argand").warning
        most_change = (_JUMP_FRAMES + 100 * self.wait_s) * self._frame_slots
        if self._lead is not None and abs(lead - self._lead) > most_change and not self._has_jumped:
            warn("the frame numbers from %s have jumped, so the cell is searched for", self.name)
            self._has_jumped = True
        self._lead = lead
        if lead < 0 and not self._has_jumped:
            self.late += 1
            if self.late == 1:
                warn("a grant from %s has come too late; raise grants_delay_ms", self.name)
