"""Frames out to several receiver processes, and their packets back in order.

A worker's DEALER sockets talk to one ROUTER. It says that it is alive four times a second. While it
holds fewer than two jobs it gets another, a key and either raw frames or a frame message. It
answers with the key, the packets, and the samples of any frames without a CRC that it doubts. The
greeting carries a version, and a worker of another version gets no jobs.
"""

import logging
import queue
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any

import msgspec
import zmq

from argand.errors import ArgandError
from argand.io.zeromq.frame_messages import pack_frames, unpack_frames
from argand.io.zeromq.hangups import TOO_LARGE, Hangups
from argand.io.zeromq.raw_frames import is_raw, pack_raw, unpack_raw
from argand.io.zeromq.sockets import WAITING_MESSAGES, attach, private_socket
from argand.runtime.items import RawFrames
from argand.runtime.load import LoadShedder
from argand.stream import Block, Frames, Packet, Source
from argand.stream.doubt import Doubts
from argand.waveform import Waveform

_GREETING = b"argand worker "
_ALIVE = _GREETING + b"2"  # version 1 cannot read raw frames
_BEAT_S = 0.25
_SILENCE_S = 3.0
_HELD_JOBS = 2
_POLL_S = 0.002
_MOST_UNDELIVERED = 4096  # jobs that are finished, behind one that is not


@dataclass
class _Job:
    parts: list[Any]
    frames: int
    arrived_s: dict[int, float]  # of each frame's sample; empty if the source can wait
    worker: bytes | None = None
    tries: int = 0
    packets: list[Packet] | None = None


class FanOut(Block):
    """Sends frames, raw or not, to worker processes, and gives out their packets in order.

    Frames held by a worker that dies are lost if the source is live, and else sent once more.
    """

    backlog = 2
    wake_s = _BEAT_S

    def __init__(self, url: str, load: LoadShedder, waveform: Waveform) -> None:
        self._load = load
        self._waveform = waveform
        self.max_delay_s = load.max_delay_s
        self._interrupted = threading.Event()
        self._socket = private_socket(self, zmq.ROUTER)
        self._socket.rcvhwm = WAITING_MESSAGES
        self.url = attach(self._socket, url, bind=True)
        self._jobs: dict[bytes, _Job] = {}  # in the stream's order
        self._unsent: deque[bytes] = deque()
        self._held: dict[bytes, list[bytes]] = {}  # each worker's jobs
        self._heard_s: dict[bytes, float] = {}
        self._warned_of_version = False

    def process(self, item: Frames | RawFrames) -> Iterator[list[Packet]]:
        times = zip(item.sample, item.arrived_s or [], strict=False)
        if isinstance(item, RawFrames):
            jobs = [(pack_raw(item, self._waveform), len(item.sample))]
        else:  # lateness is judged here alone
            jobs = [(parts, len(parts[1])) for parts in pack_frames(replace(item, arrived_s=None))]
        for parts, frames in jobs:
            self._jobs[key := uuid.uuid4().bytes] = _Job(parts, frames, dict(islice(times, frames)))
            self._unsent.append(key)
        yield from self.flush()
        while (self._unsent or len(self._jobs) > _MOST_UNDELIVERED) and self._wait():
            yield from self.flush()

    def flush(self) -> Iterator[list[Packet]]:
        self._listen()
        self._drop_silent_workers()
        self._hand_out()
        while self._jobs and (job := self._jobs[key := next(iter(self._jobs))]).packets is not None:
            del self._jobs[key]
            yield [_timed(packet, job.arrived_s.get(packet.sample)) for packet in job.packets]
        self.wake_s = _POLL_S if self._jobs else _BEAT_S

    def finish(self) -> Iterator[list[Packet]]:
        while self._jobs and self._wait():
            yield from self.flush()
        self._listen()
        for worker in () if self._interrupted.is_set() else self._held:
            self._socket.send_multipart([worker, b""])

    def interrupt(self) -> None:
        self._interrupted.set()

    def close(self, failed: bool = False) -> None:
        self._socket.context.destroy(linger=500)

    def _wait(self) -> bool:
        """Returns whether to go on: after Ctrl-C, only while there are workers to finish."""
        self._socket.poll(20)
        return bool(self._held) or not self._interrupted.is_set()

    def _listen(self) -> None:
        while self._socket.poll(0):
            sender, key, *rest = self._socket.recv_multipart()
            if key == _ALIVE:
                self._heard_s[sender] = time.monotonic()
                self._held.setdefault(sender, [])
            elif key.startswith(_GREETING):
                self._warn_of_version()
            elif (job := self._jobs.get(key)) and job.worker and job.packets is None and rest:
                try:
                    job.packets = msgspec.json.decode(rest[0], type=list[Packet])
                    for doubtful, doubt in product(rest[1:], self._load.doubters):
                        doubt(msgspec.json.decode(doubtful, type=list[int]))
                except (msgspec.DecodeError, UnicodeDecodeError):
                    self._lose(job)
                self._held[job.worker].remove(key)
                job.parts = []

    def _warn_of_version(self) -> None:
        if not self._warned_of_version:
            self._warned_of_version = True
            logging.getLogger("argand").warning(
                "a worker runs another version of Argand and gets no frames; "
                "install the fan-out's version on it"
            )

    def _drop_silent_workers(self) -> None:
        now = time.monotonic()
        silent = [worker for worker, heard_s in self._heard_s.items() if now - heard_s > _SILENCE_S]
        for worker in silent:
            del self._heard_s[worker]
            held = self._held.pop(worker)
            frames = sum(self._jobs[key].frames for key in held)
            logging.getLogger("argand").warning("a worker has gone, holding %d frames", frames)
            for key in reversed(held):
                (job := self._jobs[key]).worker = None
                if job.arrived_s or job.tries > 1:
                    self._lose(job)
                else:
                    self._unsent.appendleft(key)

    def _lose(self, job: _Job) -> None:
        self._load.orphaned_frames += job.frames
        job.packets = []

    def _hand_out(self) -> None:
        while self._unsent:
            job = self._jobs[self._unsent[0]]
            worker = min(self._held, key=lambda name: len(self._held[name]), default=None)
            if not self._load.allows_frames(job.arrived_s.values()):
                job.packets, job.parts = [], []
            elif worker is None or len(self._held[worker]) >= _HELD_JOBS:
                return
            else:
                job.worker = worker
                job.tries += 1
                # It goes to the back, so that idle workers take turns.
                self._held[worker] = [*self._held.pop(worker), self._unsent[0]]
                self._socket.send_multipart([worker, self._unsent[0], *job.parts], copy=False)
            self._unsent.popleft()


def _timed(packet: Packet, arrived_s: float | None) -> Packet:
    if arrived_s is None:
        return packet
    return replace(packet, latency_ms=1e3 * (time.monotonic() - arrived_s))


class WorkSource(Source):
    """The frames, raw or not, that a `FanOut` sends to this worker.

    With `ends` it stops when that stream ends. Otherwise it waits for another. A `demodulator`
    turns raw frames into `Frames`, for readers that need them so.
    """

    live = True
    whole = False

    def __init__(self, url: str, waveform: Waveform, ends: bool, demodulator: Block | None) -> None:
        self._demodulator = demodulator
        self.url = url
        self._waveform = waveform
        self._ends = ends
        self.keys: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def __iter__(self) -> Iterator[Any]:
        with (
            zmq.Context() as context,
            context.socket(zmq.DEALER) as socket,
            Hangups(socket) as hangups,
        ):
            # Not `immediate`, which would drop an unread end when the other side closes.
            socket.linger = 0
            socket.sndhwm = 1
            socket.rcvhwm = WAITING_MESSAGES
            said_s = 0.0
            attach(socket, str(self.url), bind=False)
            while True:
                if time.monotonic() - said_s > _BEAT_S and socket.poll(0, zmq.POLLOUT):
                    socket.send(_ALIVE)
                    said_s = time.monotonic()
                if not socket.poll(50):
                    if hangups.happened():
                        raise ArgandError(f"{self.url}: {TOO_LARGE}")
                    yield None
                    continue
                key, *parts = (part.buffer for part in socket.recv_multipart(copy=False))
                if key:
                    self.keys.put(bytes(key))
                    yield from self._unpack(parts)
                elif self._ends:
                    return

    def _unpack(self, parts: list[memoryview]) -> Iterable[Any]:
        if not is_raw(parts):
            return [unpack_frames(parts, self._waveform)]
        item = unpack_raw(parts, self._waveform)
        return self._demodulator.process(item) if self._demodulator else [item]


class WorkSink(Block):
    """Returns packets to the `FanOut`. Each job must give exactly one list of them, in order."""

    inline = True

    def __init__(self, source: WorkSource, doubts: Doubts) -> None:
        self._doubts = doubts
        self._keys = source.keys
        self._socket = private_socket(self, zmq.DEALER)
        attach(self._socket, str(source.url), bind=False)

    def process(self, item: list[Packet]) -> Iterable[None]:
        answer = map(msgspec.json.encode, (item, self._doubts.take(item)))
        self._socket.send_multipart([self._keys.get_nowait(), *answer])
        return ()

    def close(self, failed: bool = False) -> None:
        self._socket.context.destroy(linger=500)
