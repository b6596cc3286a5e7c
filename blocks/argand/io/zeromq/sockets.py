"""The two ends of a ZeroMQ link, whatever its messages hold.

As in GNU Radio, senders bind and listeners connect unless told otherwise. Both may agree that an
empty message `ends` the stream, which GNU Radio's own blocks have no way to say.
"""

import struct
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

import zmq

from argand.errors import ArgandError, check_choice
from argand.stream import Block

MAX_MESSAGE_BYTES = 2**26
_LISTENERS = {"sub": zmq.SUB, "pull": zmq.PULL, "req": zmq.REQ}
_SENDERS = {"pub": zmq.XPUB, "push": zmq.PUSH}  # XPUB is PUB, but tells us of subscribers
_POLL_MS = 50
_REQUEST = struct.pack("<I", 2**17)  # the most items that a REP sink should send
_ASK_AGAIN_S = 0.5


def is_url(name: str) -> bool:
    """Whether a name is a ZeroMQ address rather than a path."""
    return "://" in name


def attach(socket: zmq.Socket[bytes], url: str, bind: bool) -> str:
    """Bind or connect. Returns the URL, with the port that port 0 was given."""
    # Or a peer whose power or cable was cut would never be missed, nor found again.
    socket.tcp_keepalive = socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = 1
    try:
        if bind:
            socket.bind(url.replace("//localhost:", "//127.0.0.1:"))
        else:
            socket.connect(url)
    except zmq.ZMQError as error:
        socket.close(linger=0)
        hint = "" if error.errno == zmq.EADDRINUSE else "; a URL looks like tcp://127.0.0.1:5555"
        raise ArgandError(
            f"cannot {'bind' if bind else 'connect to'} {url}: "
            f"{zmq.strerror(error.errno or 0)}{hint}"
        ) from None
    return socket.getsockopt_string(zmq.LAST_ENDPOINT) if bind else url


class Listener:
    """The receiving end of a ZeroMQ link.

    It connects when it is first read, so that nothing piles up while a receiver starts.

    Args:
        socket: `sub`, `pull` or `req`, for a PUB, PUSH or REP sender.
        timeout_s: end once nothing has come for this long.
        gather_s: look at a socket that has run dry no more often than this.
        backlog: the most messages that wait here.
    """

    def __init__(
        self,
        url: str,
        socket: str = "sub",
        *,
        key: str | None = None,
        bind: bool = False,
        ends: bool = False,
        timeout_s: float | None = None,
        gather_s: float = 0.0,
        backlog: int = 256,
    ) -> None:
        check_choice("the socket", socket, _LISTENERS)
        if key and socket != "sub":
            raise ArgandError("a key needs --socket sub")
        self.url = url
        self.key = key.encode() if key else None
        self._kind = _LISTENERS[socket]
        self._ends = ends
        self._timeout_s = timeout_s
        self._backlog = backlog
        self.holds_back = socket != "sub"
        self._gather_s = 0.0 if socket == "req" else gather_s
        self._bound = self._open(bind=True) if bind else None

    def __iter__(self) -> Iterator[list[memoryview] | None]:
        """Each message's parts, and None whenever the socket runs dry."""
        with self._bound or self._open(bind=False) as socket:
            woke = 0.0
            heard = time.monotonic()
            silent = True
            while True:
                asked = self._ask(socket)
                while (parts := _waiting(socket)) is None:
                    yield None
                    if self._timeout_s is not None and time.monotonic() - heard > self._timeout_s:
                        if silent:
                            raise ArgandError(f"{self.silence()} (waited {self._timeout_s:g} s)")
                        return
                    if time.monotonic() - asked > _ASK_AGAIN_S:  # the sender may have restarted
                        asked = self._ask(socket)
                    # Waking for each message would cost more than decoding it.
                    time.sleep(max(0, woke + self._gather_s - time.monotonic()))
                    socket.poll(_POLL_MS)
                    woke = time.monotonic()
                if self._kind == zmq.REQ:
                    del parts[0]
                if self._ends and not any(parts):
                    return
                if not self.key or parts[:-1] == [self.key]:  # ZeroMQ matches only a prefix
                    yield parts
                    heard = time.monotonic()
                    silent = False

    def silence(self) -> str:
        """The advice to give when nothing has come."""
        sender = {zmq.SUB: "PUB", zmq.PULL: "PUSH", zmq.REQ: "REP"}[self._kind]
        return (
            f"no data: nothing came from {self.url}; check that the sender runs, has this address, "
            f"and is a {sender} socket{' with this key' if self.key else ''}"
        )

    def _open(self, bind: bool) -> zmq.Socket[bytes]:
        # A DEALER does what a REQ does, but may ask again without having had an answer.
        kind = zmq.DEALER if self._kind == zmq.REQ else self._kind
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
        socket.linger = 0
        socket.rcvhwm = self._backlog
        socket.sndhwm = 1
        if self._kind == zmq.SUB:
            socket.subscribe(self.key or b"")
        self.url = attach(socket, self.url, bind)
        return socket

    def _ask(self, socket: zmq.Socket[bytes]) -> float:
        if self._kind == zmq.REQ and socket.poll(0, zmq.POLLOUT):
            socket.send_multipart([b"", _REQUEST])
        return time.monotonic()


def _waiting(socket: zmq.Socket[bytes]) -> list[memoryview] | None:
    try:
        frames = [socket.recv(zmq.NOBLOCK, copy=False)]
    except zmq.Again:
        return None
    while frames[-1].more:
        frames.append(socket.recv(copy=False))
    return [frame.buffer for frame in frames]


class Sender(Block):
    """The sending end of a ZeroMQ link.

    It binds at once, so that a busy port is reported before any work is done.

    Args:
        socket: `pub` or `push`.
        lossless: wait for a first reader, and for slow ones. Otherwise what they cannot take is
            dropped, so that they never hold up a live input.
    """

    waiting_messages = 64

    def __init__(
        self,
        url: str,
        socket: str = "pub",
        lossless: bool = True,
        *,
        bind: bool = True,
        ends: bool = False,
    ) -> None:
        check_choice("the socket", socket, _SENDERS)
        self._context = zmq.Context()
        self._ends = ends
        self._socket = self._context.socket(_SENDERS[socket])
        self._socket.sndhwm = self.waiting_messages * (1 if lossless else 16)
        self._socket.sndtimeo = _POLL_MS if lossless else 0
        self._lossless = lossless
        self._awaits_subscriber = lossless and socket == "pub"
        if self._awaits_subscriber:
            self._socket.setsockopt(zmq.XPUB_NODROP, 1)
        self._interrupted = threading.Event()
        self.url = attach(self._socket, url, bind)

    def finish(self) -> Iterable[Any]:
        if self._ends and not self._interrupted.is_set():
            self._socket.sndtimeo = _POLL_MS if self._lossless else 2000  # it must not be dropped
            self.send(b"")
        return ()

    def interrupt(self) -> None:
        self._interrupted.set()

    def close(self, failed: bool = False) -> None:
        patient = self._lossless and not self._interrupted.is_set()
        self._context.destroy(linger=-1 if patient else 500)

    def wait_for_reader(self) -> None:
        """Wait until a lossless PUB socket has a subscriber. Other sockets return at once."""
        while self._awaits_subscriber and not self._interrupted.is_set():
            self._awaits_subscriber = not self._socket.poll(_POLL_MS)

    def send(self, *parts: Any) -> None:
        """Send one message. On a full queue, wait if lossless, or else drop and count it."""
        self.wait_for_reader()
        while True:
            try:
                self._socket.send_multipart(parts)
                return
            except zmq.Again:
                if self._interrupted.is_set():
                    self._socket.sndtimeo = 0
                    return
                if not self._lossless:
                    self.unread += 1
                    return
