"""Samples from a ZeroMQ socket, as GNU Radio's stream sinks send them."""

import struct
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import zmq

from argand.errors import ArgandError, check_range
from argand.io.datatypes import Datatype
from argand.io.wire import StreamDecoder
from argand.stream import Samples, Source
from argand.waveform.layout import MAX_ANTENNAS

MAX_MESSAGE_BYTES = 2**26
_SOCKETS = {"sub": zmq.SUB, "pull": zmq.PULL, "req": zmq.REQ}
_RUN_SAMPLES = 2**16
_POLL_MS = 50
_NAP_S = 5e-4  # lets a few messages gather: waking for each would cost more than decoding it


def is_url(name: str) -> bool:
    return "://" in name


class ZmqSource(Source):
    """Connects when it is first read, so that no samples pile up while the receiver starts.

    Args:
        socket: `sub`, `pull` or `req`, for a PUB, PUSH or REP sender.
        key: the sender's PUB key. Without one, any single key is accepted.
        tags: whether messages have a tag header; None recognises it.
        timeout_s: end once nothing has come for this long.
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
    ) -> None:
        check_range("the number of antennas", antennas, 1, MAX_ANTENNAS)
        if key and socket != "sub":
            raise ArgandError("a key needs --socket sub")
        self.url, self.antennas, self.timeout_s = url, antennas, timeout_s
        self._kind, self._key = _SOCKETS[socket], key.encode() if key else None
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
            yield from _joined(self._runs(socket))

    def _runs(self, socket: zmq.Socket[bytes]) -> Iterator[Samples | None]:
        """Each message's samples, and None whenever the socket runs dry."""
        first_key = None
        while True:
            if self._kind == zmq.REQ:
                socket.send(struct.pack("<I", _RUN_SAMPLES))
            waiting_since = time.monotonic()
            while not socket.getsockopt(zmq.EVENTS) & zmq.POLLIN:
                yield None
                if self.timeout_s is not None and time.monotonic() - waiting_since > self.timeout_s:
                    return
                time.sleep(_NAP_S * (self._kind != zmq.REQ))
                socket.poll(_POLL_MS)
            *keys, message = socket.recv_multipart()
            if self._key and keys != [self._key]:  # ZeroMQ itself matches only a prefix
                continue
            first_key = keys if first_key is None else first_key
            if keys != first_key:
                raise ArgandError(f"{self.url} carries several keys; choose one with --key")
            if len(message) > MAX_MESSAGE_BYTES:
                raise ArgandError(f"a message of {len(message)} bytes is over the limit of 64 MiB")
            yield from self._decoder.decode(message)


def _joined(runs: Iterator[Samples | None]) -> Iterator[Samples | None]:
    """Join the runs that were already waiting, so that blocks see few large items under load."""
    held: list[Samples] = []

    def release() -> Samples | None:
        joined = held[0] if held else None
        if len(held) > 1:
            joined = replace(held[0], values=np.concatenate([run.values for run in held]))
        held.clear()
        return joined

    try:
        for run in runs:
            if run is None or (held and not _extends(held, run)):
                yield release()
            if run is not None:
                held.append(run)
    except ArgandError:
        yield release()
        raise
    yield release()


def _extends(held: list[Samples], run: Samples) -> bool:
    first = held[0]
    return (
        run.first_sample == held[-1].end_sample < first.first_sample + _RUN_SAMPLES
        and not run.restarted
        and (run.sample_rate_hz, run.frequency_hz) == (first.sample_rate_hz, first.frequency_hz)
    )
