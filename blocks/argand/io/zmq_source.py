"""Samples from a ZeroMQ socket, as GNU Radio's stream sinks send them."""

import struct
import time
from collections.abc import Iterator

import zmq

from argand.errors import ArgandError, check_range
from argand.io.datatypes import Datatype
from argand.io.wire import RUN_SAMPLES, StreamDecoder
from argand.stream import Samples, Source
from argand.waveform.layout import MAX_ANTENNAS

MAX_MESSAGE_BYTES = 2**26
_SOCKETS = {"sub": zmq.SUB, "pull": zmq.PULL, "req": zmq.REQ}
_POLL_MS = 50


def is_url(name: str) -> bool:
    return "://" in name


class ZmqSource(Source):
    """Connects when it is first read, so that no samples pile up while the receiver starts.

    Args:
        socket: `sub`, `pull` or `req`, for a PUB, PUSH or REP sender.
        key: the sender's PUB key. Without one, any single key is accepted.
        tags: whether messages have a tag header; None recognises it.
        timeout_s: end once nothing has come for this long.
        gather_s: look at a socket that has run dry no more often than this.
    """

    live = True

    def __init__(
        self,
        url: str,
        antennas: int,
        *,
        socket: str = "sub",
        datatype: str = "cf32_le",
        key: str | None = None,
        tags: bool | None = None,
        timeout_s: float | None = None,
        gather_s: float = 0.0,
    ) -> None:
        check_range("the number of antennas", antennas, 1, MAX_ANTENNAS)
        if key and socket != "sub":
            raise ArgandError("a key needs --socket sub")
        self.url, self.antennas, self.timeout_s = url, antennas, timeout_s
        self._kind, self._key = _SOCKETS[socket], key.encode() if key else None
        self._gather_s = 0.0 if socket == "req" else gather_s
        self._decoder = StreamDecoder(antennas, Datatype(datatype), tags)

    def __iter__(self) -> Iterator[Samples | None]:
        with zmq.Context() as context, context.socket(self._kind) as socket:
            socket.linger, socket.rcvhwm = 0, 256
            if self._kind == zmq.SUB:
                socket.subscribe(self._key or b"")
            try:
                socket.connect(self.url)
            except zmq.ZMQError as error:
                raise ArgandError(
                    f"cannot connect to {self.url}: {zmq.strerror(error.errno or 0)}; "
                    "a URL looks like tcp://127.0.0.1:5555"
                ) from None
            try:
                yield from self._runs(socket)
            except ArgandError:
                yield from self._decoder.release()
                raise

    def _runs(self, socket: zmq.Socket[bytes]) -> Iterator[Samples | None]:
        """What was waiting, and then None, whenever the socket runs dry."""
        first_key, woke, heard, asking = None, 0.0, time.monotonic(), self._kind == zmq.REQ
        while True:
            if asking:
                socket.send(struct.pack("<I", RUN_SAMPLES))
            while (frames := receive_waiting(socket)) is None:
                yield from self._decoder.release()
                yield None
                if self.timeout_s is not None and time.monotonic() - heard > self.timeout_s:
                    if first_key is None:
                        raise ArgandError(f"nothing came from {self.url} in {self.timeout_s:g} s")
                    return
                # Waking for each message would cost more than decoding it.
                time.sleep(max(0, woke + self._gather_s - time.monotonic()))
                socket.poll(_POLL_MS)
                woke = time.monotonic()
            *keys, message = frames
            if self._key and keys != [self._key]:  # ZeroMQ itself matches only a prefix
                continue
            first_key = keys if first_key is None else first_key
            if keys != first_key:
                raise ArgandError(f"{self.url} carries several keys; choose one with --key")
            yield from self._decoder.feed(message)
            heard = time.monotonic()


def receive_waiting(socket: zmq.Socket[bytes]) -> list[memoryview] | None:
    """The parts of the next message, if one has come."""
    try:
        frames = [socket.recv(zmq.NOBLOCK, copy=False)]
    except zmq.Again:
        return None
    while frames[-1].more:
        frames.append(socket.recv(copy=False))
    if len(frames[-1]) > MAX_MESSAGE_BYTES:
        raise ArgandError(f"a message of {len(frames[-1])} bytes is over the limit of 64 MiB")
    return [frame.buffer for frame in frames]
