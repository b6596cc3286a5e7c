"""Blocks that send samples, symbols and packets over ZeroMQ, for GNU Radio's sources to read."""

import threading
import time
from collections.abc import Iterable

import numpy as np
import zmq

from argand.errors import ArgandError
from argand.io import pmt
from argand.io.wire import WAITS_TAG, Tag, pack_message
from argand.stream import Block, Packet, Samples, Symbols

_MESSAGE_SAMPLES = 8192
_POLL_MS = 50
_MAX_LAG_S = 0.1


class _Sink(Block):
    """Binds at once, so that a busy port is reported before any work is done.

    Args:
        socket: `pub` or `push`.
        lossless: wait for a first reader, and for slow ones. Otherwise what they cannot take is
            dropped, so that they never hold up a live input.
    """

    def __init__(self, url: str, socket: str = "pub", lossless: bool = True) -> None:
        self._context = zmq.Context()
        # XPUB is PUB on the wire, but also tells us when somebody subscribes.
        self._socket = self._context.socket(zmq.XPUB if socket == "pub" else zmq.PUSH)
        self._socket.sndhwm, self._socket.sndtimeo = (64, _POLL_MS) if lossless else (1000, 0)
        self._lossless, self._awaits_subscriber = lossless, lossless and socket == "pub"
        if self._awaits_subscriber:
            self._socket.setsockopt(zmq.XPUB_NODROP, 1)
        self._interrupted = threading.Event()
        try:
            self._socket.bind(url.replace("//localhost:", "//127.0.0.1:"))
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)
            raise ArgandError(f"cannot bind {url}: {zmq.strerror(error.errno or 0)}") from None
        self.url = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def interrupt(self) -> None:
        self._interrupted.set()

    def close(self, failed: bool = False) -> None:
        patient = self._lossless and not self._interrupted.is_set()
        self._context.destroy(linger=-1 if patient else 500)

    def wait_for_reader(self) -> None:
        while self._awaits_subscriber and not self._interrupted.is_set():
            self._awaits_subscriber = not self._socket.poll(_POLL_MS)

    def _send(self, message: bytes) -> None:
        self.wait_for_reader()
        while True:
            try:
                return self._socket.send(message)
            except zmq.Again:
                if self._interrupted.is_set():
                    self._socket.sndtimeo = 0
                    return
                if not self._lossless:
                    return


class ZmqSampleSink(_Sink):
    """`Samples` as a stream of vectors, tagged like a radio's and with gaps as offset jumps.

    What has been sent is passed on, to be counted.

    Args:
        paced: send no faster than the sample rate, as a radio would.
        recorded: even so, tell readers that they may take their time and need drop nothing.
    """

    def __init__(
        self,
        url: str,
        socket: str = "pub",
        *,
        tags: bool = True,
        paced: bool = False,
        recorded: bool = False,
    ) -> None:
        super().__init__(url, socket)
        self._tags, self._paced, self._waits = tags, paced, recorded or not paced
        self._announced: tuple[object, ...] = ()
        self._due = 0.0

    def process(self, item: Samples) -> Iterable[Samples]:
        for first in range(0, len(item.values), _MESSAGE_SAMPLES):
            values, offset = (
                item.values[first : first + _MESSAGE_SAMPLES],
                item.first_sample + first,
            )
            tags = self._describe(item, offset) if self._tags else None
            if self._paced and item.sample_rate_hz:
                now = time.monotonic()
                if self._due < now - _MAX_LAG_S:  # time spent waiting for a reader is not made up
                    self._due = now
                self._interrupted.wait(self._due - now)
                self._due += len(values) / item.sample_rate_hz
            self._send(pack_message(values, offset, tags))
        return () if self._interrupted.is_set() else [item]

    def _describe(self, item: Samples, offset: int) -> list[Tag]:
        """Tags at the start, on a change, and about every million samples for late subscribers."""
        facts = {
            "antennas": item.values.shape[1],
            "rx_rate": item.sample_rate_hz,
            "rx_freq": item.frequency_hz,
            WAITS_TAG: self._waits,
        }
        last, self._announced = self._announced, (offset >> 20, *facts.values())
        return [
            Tag(offset, *fact)
            for fact in facts.items()
            if fact[1] is not None and last != self._announced
        ]


class ZmqSymbolSink(_Sink):
    """`Symbols` as a tagged stream of vectors with one entry per stream, one frame to a message."""

    def __init__(
        self, url: str, socket: str = "pub", lossless: bool = True, *, tags: bool = True
    ) -> None:
        super().__init__(url, socket, lossless)
        self._tags, self._offset = tags, 0

    def process(self, item: Symbols) -> Iterable[None]:
        for frame, values in enumerate(item.values):
            facts = {
                "packet_len": len(values),
                "sample": item.sample[frame],
                "snr_db": item.snr_db[frame],
                "cfo_hz": item.cfo_hz[frame],
            }
            tags = [Tag(self._offset, *fact) for fact in facts.items()]
            self._send(pack_message(values, self._offset, tags if self._tags else None))
            self._offset += len(values)
        return ()


class ZmqPacketSink(_Sink):
    """Packets as PDUs. Those that fail their CRC stay behind, as PDU blocks trust what they get."""

    def process(self, item: list[Packet]) -> Iterable[None]:
        for packet in item:
            if packet.crc_ok is not False:
                facts = {key: value for key, value in vars(packet).items() if value is not None}
                payload = np.frombuffer(facts.pop("payload"), np.uint8)
                self._send(pmt.serialise(pmt.Pair(facts, payload)))
        return ()
