"""Samples as a virtual radio's transmitter gives them, in srsRAN and OCUDU.

Each antenna has a REP socket. Whatever a request holds, its reply is the next samples as cf32_le,
with no header. Time is the count of samples, so none may be lost or made up.
"""

import queue
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
import zmq

from argand.errors import ArgandError
from argand.io.zeromq.sockets import attach
from argand.stream import Block, Samples

_REPLY_SAMPLES = 2**15
_WAITING_REPLIES = 64
_POLL_S = 0.05
_MOST_REQUEST_BYTES = 1024


class SampleServer(Block):
    """Waits for its readers, each of which may run ahead of the others by some replies."""

    passes_samples = True

    def __init__(self, urls: Sequence[str]) -> None:
        self._context, self._interrupted = zmq.Context(), threading.Event()
        sockets = [self._context.socket(zmq.REP) for _ in urls]
        try:
            pairs = zip(sockets, urls, strict=True)
            self.url = " ".join(attach(*pair, True, _MOST_REQUEST_BYTES) for pair in pairs)
        except ArgandError:
            self._context.destroy(linger=0)
            raise
        self._replies = [queue.Queue[np.ndarray | None](_WAITING_REPLIES) for _ in urls]
        self._threads = [
            threading.Thread(target=self._serve, args=pair, daemon=True)
            for pair in zip(sockets, self._replies, strict=True)
        ]
        for thread in self._threads:
            thread.start()

    def process(self, item: Samples) -> Iterable[Samples]:
        if (antennas := item.values.shape[1]) != len(self._replies):
            raise ArgandError(f"there are {antennas} antennas to serve, and each needs one URL")
        for first in range(0, len(item.values), _REPLY_SAMPLES):
            piece = item.values[first : first + _REPLY_SAMPLES]
            for replies, values in zip(self._replies, piece.T, strict=True):
                self._put(replies, np.ascontiguousarray(values, "<c8"))
        return () if self._interrupted.is_set() else [item]

    def interrupt(self) -> None:
        self._interrupted.set()

    def close(self, failed: bool = False) -> None:
        for replies in self._replies:
            self._put(replies, None)
        for thread in self._threads:
            thread.join()
        self._context.destroy(linger=0 if self._interrupted.is_set() else -1)

    def _put(self, replies: queue.Queue[np.ndarray | None], values: np.ndarray | None) -> None:
        while not self._interrupted.is_set():
            with suppress(queue.Full):
                return replies.put(values, timeout=_POLL_S)

    def _serve(self, socket: zmq.Socket[bytes], replies: queue.Queue[np.ndarray | None]) -> None:
        while not self._interrupted.is_set():
            try:
                values = replies.get(timeout=_POLL_S)
            except queue.Empty:
                continue
            if values is None:
                return
            while not socket.poll(round(1e3 * _POLL_S)):
                if self._interrupted.is_set():
                    return
            socket.recv_multipart()
            socket.send(values.data, copy=False)
