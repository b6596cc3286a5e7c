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
from argand.io import pmt
from argand.io.datatypes import Datatype
from argand.stream import Samples

WAITS_TAG = "sender_waits"
"""True from a sender that has no clock to keep, and so is read as a file is: without loss."""
RUN_SAMPLES = 2**17
_MAGIC = b"\xf0\x5f\x01"  # 0x5FF0 and version 1, from a little-endian host


class Tag(NamedTuple):
    offset: int
    key: Any
    value: Any
    source: Any = False


def pack_message(values: np.ndarray, offset: int, tags: Sequence[Tag] | None) -> bytes:
    """values: [time, antenna]. Without `tags` there is no header."""
    parts = []
    if tags is not None:
        parts.append(_MAGIC + struct.pack("<QQ", offset, len(tags)))
        parts += [
            struct.pack("<Q", tag.offset) + b"".join(map(pmt.serialise, tag[1:])) for tag in tags
        ]
    return b"".join([*parts, np.asarray(values, "<c8").tobytes()])


def has_header(message: bytes | memoryview) -> bool:
    return message[:3] == _MAGIC


def split_header(message: bytes | memoryview) -> tuple[int, list[Tag], memoryview]:
    """-> the offset of the first item, the tags, and the payload."""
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
    return offset, tags, reader.rest


class StreamDecoder:
    """Turns one sender's messages into `Samples`, and what they say of losses into index jumps.

    Messages that follow each other are held and joined, as radios send thousands a second.

    Args:
        tags: whether messages have a header; None takes it from the first one.
    """

    def __init__(self, antennas: int, datatype: Datatype, tags: bool | None) -> None:
        self.antennas, self.datatype, self.has_header = antennas, datatype, tags
        self._position = 0  # ours, of the next sample
        self._offsets: range | None = None  # the sender's, of the last message
        self._clock: tuple[int, int, float] | None = None  # a position, and its rx_time
        self._sender_waits = False
        self._rate_hz: float | None = None
        self._frequency_hz: float | None = None
        self._step_bytes = antennas * datatype.sample_bytes
        self._held: list[memoryview] = []
        self._run = Samples(np.empty(0))  # the facts of what is held

    def feed(self, message: bytes | memoryview) -> list[Samples]:
        """Returns the runs that this message ends."""
        if not len(message):
            return []
        if self.has_header is None:
            self.has_header = has_header(message)
        offset, tags, payload = (
            split_header(message) if self.has_header else (0, [], memoryview(message))
        )
        count, spare = divmod(len(payload), self._step_bytes)
        events = self._read_tags(tags, range(offset, offset + count)) if tags else {0: {}}
        if spare and not self.has_header and has_header(message):
            raise ArgandError(
                "messages have a tag header; use --tags, or turn Pass Tags off at the sender"
            )
        if spare:
            raise ArgandError(
                f"a message of {len(payload)} bytes is not a whole number of {self.datatype.name} "
                f"samples from {self.antennas} antennas; check --antennas and --datatype"
            )
        if not count:
            return []
        runs, expected = [], self._position
        restarted = bool(self.has_header) and self._follow_offsets(range(offset, offset + count))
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
        """What is held, if anything."""
        if not self._held:
            return []
        raw, self._held = bytearray().join(self._held), []
        return [replace(self._run, values=self.datatype.decode(memoryview(raw), self.antennas))]

    def _read_tags(self, tags: list[Tag], offsets: range) -> dict[int, dict[str, Any]]:
        """The radio's tags, by their place in the message and in order from 0."""
        named = [tag for tag in tags if isinstance(tag.key, str)]
        self._check_antennas(named)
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
        if offsets.start >= last.stop:
            self._position += offsets.start - last.stop
            return False
        if offsets.start > last.start:
            raise ArgandError(
                f"the sender counted {offsets.start - last.start} items in a message where we read "
                f"{len(last)}; check --antennas and --datatype"
            )
        self._clock = None
        return True

    def _follow_radio(self, tags: dict[str, Any]) -> bool:
        """Skip what the radio's clock says it dropped. Returns whether the clock was reset."""
        last_rate_hz, reset = self._rate_hz, False
        if _is_number(rate := tags.get("rx_rate")) and rate > 0:
            self._rate_hz = rate
        if _is_number(frequency := tags.get("rx_freq")):
            self._frequency_hz = frequency
        match tags.get("rx_time"):
            case (int(seconds), float(fraction)) if _is_number(fraction):
                if self._clock and last_rate_hz:
                    position, last_seconds, last_fraction = self._clock
                    # Whole seconds go apart: a double cannot hold an epoch time to one sample.
                    elapsed = ((seconds - last_seconds) + (fraction - last_fraction)) * last_rate_hz
                    missing = position + round(elapsed) - self._position
                    self._position, reset = self._position + max(0, missing), missing < -1
                self._clock = (self._position, seconds, fraction)
        return reset


def _is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value) and abs(value) < 1e15
