"""Blocks that send over ZeroMQ: frame messages, and what GNU Radio's sources read."""

import math
import time
from collections.abc import Iterable
from itertools import groupby
from typing import Any

import numpy as np

from argand.io.zeromq import pmt
from argand.io.zeromq.frame_messages import pack_frames
from argand.io.zeromq.sockets import Sender
from argand.io.zeromq.wire import WAITS_TAG, Tag, pack_message
from argand.stream import Frames, Packet, Samples, Symbols

_MESSAGE_SAMPLES = 8192
_MAX_LAG_S = 0.1


class ZmqSampleSink(Sender):
    """`Samples` as a stream of vectors, tagged like a radio's and with gaps as offset jumps.

    Args:
        paced: send no faster than the sample rate, as a radio would.
        recorded: tell readers that they may take their time, even if it is paced or is live.
        bursts: tag the start of each item with its length, for a radio's sink.
    """

    passes_samples = True
    unread_unit = "samples"

    def __init__(
        self,
        url: str,
        socket: str = "pub",
        *,
        tags: bool = True,
        paced: bool = False,
        recorded: bool = False,
        bursts: bool = False,
        **sending: Any,
    ) -> None:
        super().__init__(url, socket, **sending)
        self._bursts = bursts
        self._tags = tags
        self._paced = paced
        self._recorded = recorded
        self._announced: tuple[object, ...] = ()
        self._due = 0.0

    def process(self, item: Samples) -> Iterable[Samples]:
        for first in range(0, len(item.values), _MESSAGE_SAMPLES):
            values = item.values[first : first + _MESSAGE_SAMPLES]
            offset = item.first_sample + first
            tags = self._describe(item, offset) if self._tags else None
            if tags is not None and self._bursts and not first:
                tags.append(Tag(offset, "packet_len", len(item.values)))
            if self._paced and item.sample_rate_hz:
                now = time.monotonic()
                if self._due < now - _MAX_LAG_S:  # time spent waiting for a reader is not made up
                    self._due = now
                self._interrupted.wait(self._due - now)
                self._due += len(values) / item.sample_rate_hz
            self.send(pack_message(values, offset, tags), units=len(values))
        return () if self._interrupted.is_set() else [item]

    def _describe(self, item: Samples, offset: int) -> list[Tag]:
        """Tags at the start, on a change, and about every million samples for late subscribers."""
        facts = {
            "antennas": item.values.shape[1],
            "rx_rate": item.sample_rate_hz,
            "rx_freq": item.frequency_hz,
            WAITS_TAG: self._recorded or (not self._paced and item.arrived_s is None),
        }
        last, self._announced = self._announced, (offset >> 20, *facts.values())
        return [
            Tag(offset, key, value)
            for key, value in facts.items()
            if value is not None and last != self._announced
        ]


class ZmqSymbolSink(Sender):
    """One content of `Symbols` as a tagged stream, one frame to a message.

    Args:
        content: a key of CONTENT_AXES.
        sample_axes: how many of the content's last axes make one vector of the stream.
    """

    unread_unit = "frames"

    def __init__(
        self,
        url: str,
        socket: str = "pub",
        *,
        content: str = "symbols",
        sample_axes: int = 1,
        tags: bool = True,
        **sending: Any,
    ) -> None:
        super().__init__(url, socket, **sending)
        self._content, self._sample_axes, self._tags = content, sample_axes, tags
        self._offset = 0

    def process(self, item: Symbols) -> Iterable[None]:
        for values, facts in item.by_frame(self._content):
            count = math.prod(values.shape[: values.ndim - self._sample_axes])
            facts = {"packet_len": count, **facts}
            if self._content != "symbols":
                facts["shape"] = values.shape
            tags = [Tag(self._offset, key, value) for key, value in facts.items()]
            dtype = "<f4" if self._content == "llrs" else "<c8"
            self.send(pack_message(values, self._offset, tags if self._tags else None, dtype))
            self._offset += count
        return ()


class ZmqPacketSink(Sender):
    """Packets as PDUs. Those that fail their CRC stay behind, as PDU blocks trust what they get."""

    unread_unit = "packets"

    def process(self, item: list[Packet]) -> Iterable[None]:
        for packet in item:
            if packet.is_delivered:
                facts = {key: value for key, value in packet.fields().items() if value is not None}
                payload = np.frombuffer(facts.pop("payload"), np.uint8)
                self.send(pmt.serialise(pmt.Pair(facts, payload)))
        return ()


class ZmqMeasurementSink(Sender):
    """A PMT dict for each frame, failed ones included. `crc_ok` is that of all its users."""

    unread_unit = "frames"

    def process(self, item: list[Packet]) -> Iterable[None]:
        for _, together in groupby(item, lambda packet: packet.sample):
            packets = list(together)
            worst = min(packets, key=lambda packet: packet.crc_ok is not False)
            facts = {key: value for key, value in worst.fields().items() if value is not None}
            del facts["payload"], facts["user"]
            self.send(pmt.serialise(facts))
        return ()


class ZmqFrameSink(Sender):
    """`Frames` or `Symbols` as frame messages, for another Argand process."""

    waiting_messages = 2
    unread_unit = "frames"

    def process(self, item: Frames | Symbols) -> Iterable[None]:
        for parts in pack_frames(item):
            self.send(*parts, units=len(parts[1]))
        return ()
