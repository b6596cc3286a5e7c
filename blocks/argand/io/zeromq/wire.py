"""GNU Radio's ZeroMQ stream messages: an optional tag header, then items [time, antenna]."""

import math
import struct
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from argand.errors import ArgandError, Misfit
from argand.io.datatypes import Datatype
from argand.io.zeromq import pmt
from argand.stream import Samples

WAITS_TAG = "sender_waits"
"""True from a sender that has no clock to keep, and so is read as a file is: without loss."""
RUN_SAMPLES = 2**17
_STRIDES = 8
_LONGEST_GAP = 2**40
_MAGIC = b"\xf0\x5f\x01"  # 0x5FF0 and version 1, from a little-endian host


class Tag(NamedTuple):
    """A GNU Radio stream tag. `offset` is its item's index, counted from the stream's start."""

    offset: int
    key: Any
    value: Any
    source: Any = False


class Message(NamedTuple):
    """A stream message: its first item's index in the stream, its tags, and its items' bytes."""

    offset: int
    tags: list[Tag]
    payload: memoryview


class _TimeStamp(NamedTuple):
    """A radio's rx_time, in whole and fractional seconds, and the sample that it was on."""

    position: int
    seconds: int
    fraction: float


def pack_message(
    values: np.ndarray, offset: int, tags: Sequence[Tag] | None, dtype: str = "<c8"
) -> bytes:
    """A stream message of `values` [time, antenna]. With `tags` None, it has no header."""
    parts = []
    if tags is not None:
        parts.append(_MAGIC + struct.pack("<QQ", offset, len(tags)))
        for tag in tags:
            parts.append(struct.pack("<Q", tag.offset))
            parts += map(pmt.serialise, (tag.key, tag.value, tag.source))
    return b"".join([*parts, np.asarray(values, dtype).tobytes()])


def has_header(message: bytes | memoryview) -> bool:
    """Whether a message starts with the magic number and version of GNU Radio's tag header."""
    return message[:3] == _MAGIC


def split_header(message: bytes | memoryview) -> Message:
    """Split a message that has a tag header into its offset, tags and payload."""
    if not has_header(message):
        raise ArgandError(
            "a message has no tag header; use --no-tags, or turn Pass Tags on at the sender"
        )
    reader = pmt.Reader(message)
    offset, count = reader.unpack("<3xQQ")
    tags = [
        Tag(reader.unpack("<Q")[0], reader.value(), reader.value(), reader.value())
        for _ in range(count)
    ]
    return Message(offset, tags, reader.rest)


class StreamDecoder:
    """Turns one sender's messages into `Samples`, and what they say of losses into index jumps.

    Messages that follow each other are held and joined, as radios send thousands a second.

    Args:
        tags: whether messages have a header; None takes it from the first one.
    """

    def __init__(self, antennas: int, datatype: Datatype, tags: bool | None) -> None:
        self.antennas = antennas
        self.datatype = datatype
        self.has_header = tags
        self._position = 0  # ours, of the next sample
        self._offsets: range | None = None  # the sender's, of the last message
        self._clock: _TimeStamp | None = None  # the latest
        self._sender_waits = False
        self._strides = list[float]()
        self._rate_hz: float | None = None
        self._frequency_hz: float | None = None
        self._step_bytes = antennas * datatype.sample_bytes
        self._held: list[memoryview] = []
        self._run = Samples(np.empty(0))  # the facts of what is held

    def feed(self, message: bytes | memoryview) -> list[Samples]:
        """`parse` and then `take` one message. Returns the runs of samples that it completes."""
        return self.take(self.parse(message)) if len(message) else []

    def parse(self, message: bytes | memoryview) -> Message:
        """Split off any header, and check that the message fits the antennas and the datatype."""
        if self.has_header is None:
            self.has_header = has_header(message)
        parsed = split_header(message) if self.has_header else Message(0, [], memoryview(message))
        if parsed.tags:
            self._check_antennas([tag for tag in parsed.tags if isinstance(tag.key, str)])
        if not len(parsed.payload) % self._step_bytes:
            return parsed
        if not self.has_header and has_header(message):
            raise ArgandError(
                "messages have a tag header; use --tags, or turn Pass Tags off at the sender"
            )
        raise ArgandError(
            f"a message of {len(parsed.payload)} bytes is not a whole number of "
            f"{self.datatype.name} samples from {self.antennas} antennas; "
            "check --antennas and --datatype"
        )

    def take(self, message: Message) -> list[Samples]:
        """Add a message to the run being held, and return the runs that it completes.

        A gap, a restart, a radio's tag or a length of `RUN_SAMPLES` ends a run.
        """
        offset, tags, payload = message
        if not (count := len(payload) // self._step_bytes):
            return []
        runs = []
        expected = self._position
        restarted = bool(self.has_header) and self._follow_offsets(range(offset, offset + count))
        self._sender_waits &= not restarted
        events = self._read_tags(tags, range(offset, offset + count)) if tags else {0: {}}
        for begin, end in pairwise([*events, count]):
            restarted |= bool(events[begin]) and self._follow_radio(events[begin])
            full = self._position - self._run.first_sample >= RUN_SAMPLES
            if restarted or events[begin] or full or self._position != expected or not self._held:
                runs += self.release()
                self._run = Samples(
                    self._run.values,
                    self._position,
                    self._rate_hz,
                    self._frequency_hz,
                    restarted,
                    None if self._sender_waits else time.monotonic(),
                )
            self._held.append(payload[begin * self._step_bytes : end * self._step_bytes])
            expected = self._position = self._position + end - begin
            restarted = False
        return runs

    def release(self) -> list[Samples]:
        """End the run being held, and return it; or nothing, if no samples are held."""
        if not self._held:
            return []
        raw, self._held = bytearray().join(self._held), []
        return [replace(self._run, values=self.datatype.decode(memoryview(raw), self.antennas))]

    def _read_tags(self, tags: list[Tag], offsets: range) -> dict[int, dict[str, Any]]:
        """The radio's tags, by their place in the message and in order from 0."""
        named = [tag for tag in tags if isinstance(tag.key, str)]
        events: dict[int, dict[str, Any]] = {0: {}}
        for tag in sorted(named, key=lambda tag: tag.offset):
            if tag.key == WAITS_TAG:
                self._sender_waits = tag.value is True
            elif tag.key in ("rx_time", "rx_rate", "rx_freq") and tag.offset in offsets:
                events.setdefault(tag.offset - offsets.start, {})[tag.key] = tag.value
        return events

    def _check_antennas(self, named: list[Tag]) -> None:
        # Argand's senders state the count. A radio's blocks repeat their tags for each antenna.
        rates = [t.offset for t in named if t.key == "rx_rate"]
        counts = [t.value for t in named if t.key == "antennas" and isinstance(t.value, int)]
        if rates and rates.count(rates[0]) > self.antennas:
            counts.append(rates.count(rates[0]))
        if counts and counts[0] != self.antennas:
            raise Misfit(
                f"the sender has {counts[0]} antennas, not {self.antennas}; "
                f"use --antennas {counts[0]}"
            )

    def _follow_offsets(self, offsets: range) -> bool:
        """Skip what the sender counted and we did not get. Returns whether it has restarted."""
        last, self._offsets = self._offsets, offsets
        if last is None:
            return False
        stride = offsets.start - last.start
        # A loss in just the same proportion from the very start is a wrong count, and no loss.
        first_strides = self._strides = [*self._strides[:_STRIDES], stride / len(last)]
        steady = (
            len(first_strides) == _STRIDES and len({*first_strides}) == 1 and stride > len(last)
        )
        if steady or 0 < stride < len(last):
            raise (Misfit if len(first_strides) <= _STRIDES else ArgandError)(
                f"the sender counted {stride} items in a message where we read {len(last)}; "
                "check --antennas and --datatype"
            )
        if 0 < stride < _LONGEST_GAP:
            self._position += offsets.start - last.stop
            return False
        self._clock = None
        return True

    def _follow_radio(self, tags: dict[str, Any]) -> bool:
        """Skip what the radio's clock says it dropped. Returns whether the clock was reset."""
        last_rate_hz = self._rate_hz
        reset = False
        if _is_number(rate := tags.get("rx_rate")) and rate > 0:
            self._rate_hz = rate
        if _is_number(frequency := tags.get("rx_freq")):
            self._frequency_hz = frequency
        match tags.get("rx_time"):
            case (int(seconds), float(fraction)) if _is_number(fraction):
                if (last := self._clock) and last_rate_hz:
                    # Whole seconds go apart: a double cannot hold an epoch time to one sample.
                    elapsed = ((seconds - last.seconds) + (fraction - last.fraction)) * last_rate_hz
                    missing = last.position + round(elapsed) - self._position
                    reset = not -1 <= missing < _LONGEST_GAP  # as when a GPS clock gets its fix
                    self._position += 0 if reset else max(0, missing)
                self._clock = _TimeStamp(self._position, seconds, fraction)
        return reset


def _is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value) and abs(value) < 1e15
