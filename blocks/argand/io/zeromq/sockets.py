"""The two ends of a ZeroMQ link, whatever its messages hold.

As in GNU Radio, senders bind and listeners connect unless told otherwise. Both may agree that an
empty message `ends` the stream, which GNU Radio's own blocks have no way to say.
"""

import logging
import math
import struct
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import zmq

from argand.errors import ArgandError, check_choice
from argand.io.zeromq.hangups import MAX_MESSAGE_BYTES, TOO_LARGE, Hangups
from argand.io.zeromq.ipc import claim_path
from argand.stream import Block

# ZeroMQ bounds a queue only in messages, and each may be of the largest size. With fewer, a radio
# that sends small ones could outrun the reader.
WAITING_MESSAGES = 64
_LISTENERS = {"sub": zmq.SUB, "pull": zmq.PULL, "req": zmq.REQ}
_SENDERS = {"pub": zmq.XPUB, "push": zmq.PUSH}  # XPUB is PUB, but tells us of subscribers
_POLL_MS = 50
_REQUEST = struct.pack("<I", 2**17)  # the most items that a REP sink should send
_LINGER_S = 0.5
_MOST_TRACKED = 4096  # messages; more than a queue holds


def is_url(name: str) -> bool:
    """Whether a name is a ZeroMQ address rather than a path."""
    return "://" in name


def _close_if_abandoned(owner: object, close: Callable[[], None]) -> None:
    """Close sockets before their context is collected, or it would wait for them for ever."""
    weakref.finalize(owner, close).atexit = False


def private_socket(owner: object, kind: int) -> zmq.Socket[bytes]:
    """A socket with a context of its own, which its owner destroys to close it."""
    socket: zmq.Socket[bytes] = zmq.Context().socket(kind)
    _close_if_abandoned(owner, partial(socket.close, linger=0))
    return socket


def attach(
    socket: zmq.Socket[bytes], url: str, bind: bool, most_bytes: int = MAX_MESSAGE_BYTES
) -> str:
    """Bind or connect. Returns the URL, with the port that port 0 was given."""
    # Or a peer whose power or cable was cut would never be missed, nor found again.
    socket.tcp_keepalive = socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = 1
    socket.maxmsgsize = most_bytes
    try:
        if bind:
            claim_path(url)
            socket.bind(url.replace("//localhost:", "//127.0.0.1:"))
        else:
            socket.connect(url)
    except ArgandError:
        socket.close(linger=0)
        raise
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
        backlog: int = WAITING_MESSAGES,
    ) -> None:
        check_choice("the socket", socket, _LISTENERS)
        if key and socket != "sub":
            raise ArgandError("a key needs --socket sub")
        self.url = url
        self.key = key.encode() if key else None
        self._kind = _LISTENERS[socket]
        self._ends = ends
        self._timeout_s = math.inf if timeout_s is None else timeout_s
        self._backlog = backlog
        self.holds_back = socket != "sub"
        self._gather_s = 0.0 if socket == "req" else gather_s
        self._opened = ExitStack()
        _close_if_abandoned(self, self._opened.close)
        self._bound = self._open(bind=True) if bind else None

    def __iter__(self) -> Generator[list[memoryview] | ArgandError | None]:
        """Each message's parts, or why it was refused; and None whenever the socket runs dry."""
        socket, hangups = self._bound or self._open(bind=False)
        with self._opened:
            woke = 0.0
            taken = 0  # since it woke
            heard = time.monotonic()
            silent = True
            while True:
                asked_of = self._ask(socket, hangups)
                while (parts := _waiting(socket)) is None:
                    yield None
                    if hangups.happened():
                        yield from self._recover(socket)
                        heard = time.monotonic()
                    is_over = time.monotonic() - heard > self._timeout_s
                    if is_over and not hangups.is_undecided:
                        if silent:
                            raise ArgandError(f"{self.silence()} (waited {self._timeout_s:g} s)")
                        return
                    if asked_of != hangups.breaks:  # a request is lost with its connection
                        asked_of = self._ask(socket, hangups)
                    # Waking for each message would cost more than decoding it.
                    if taken < self._backlog:  # or else more are held up behind a full queue
                        time.sleep(max(0, woke + self._gather_s - time.monotonic()))
                    socket.poll(_POLL_MS)
                    woke, taken = time.monotonic(), 0
                taken += 1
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

    def _recover(self, socket: zmq.Socket[bytes]) -> Iterator[ArgandError]:
        """After a hang-up. A bound socket cannot tell a refusal from a sender that has left."""
        if self._bound:
            logging.getLogger("argand").warning(
                "a sender has left %s, or was cut off because %s", self.url, TOO_LARGE
            )
            return
        yield ArgandError(f"{self.url}: {TOO_LARGE}")
        with suppress(zmq.ZMQError):  # it may have forgotten the address already
            socket.disconnect(self.url)
        socket.connect(self.url)

    def _open(self, bind: bool) -> tuple[zmq.Socket[bytes], Hangups]:
        # A DEALER does what a REQ does, but may ask again without having had an answer.
        kind = zmq.DEALER if self._kind == zmq.REQ else self._kind
        # A socket closes in the background. Only ending its context waits for its address.
        context = self._opened.enter_context(zmq.Context()) if bind else zmq.Context.instance()
        socket: zmq.Socket[bytes] = self._opened.enter_context(context.socket(kind))
        socket.linger = 0
        socket.rcvhwm = self._backlog
        socket.sndhwm = 1
        if self._kind == zmq.SUB:
            socket.subscribe(self.key or b"")
        hangups = self._opened.enter_context(Hangups(socket))
        self.url = attach(socket, self.url, bind)
        return socket, hangups

    def _ask(self, socket: zmq.Socket[bytes], hangups: Hangups) -> int | None:
        """Returns how many breaks came before the request, or None if it could not be sent."""
        if self._kind == zmq.REQ:
            if not socket.poll(0, zmq.POLLOUT):
                return None
            socket.send_multipart([b"", _REQUEST])
        return hangups.breaks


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
        self._ends = ends
        self._socket = private_socket(self, _SENDERS[socket])
        self._socket.sndhwm = self.waiting_messages * (1 if lossless else 16)
        self._socket.sndtimeo = _POLL_MS if lossless else 0
        self._lossless = lossless
        self._awaits_subscriber = lossless and socket == "pub"
        if socket == "pub":  # tell us of a full queue, and of each reader that comes or goes
            self._socket.xpub_nodrop = self._socket.xpub_verboser = 1
        self._subscribers = 0
        self._queued: deque[tuple[zmq.MessageTracker, int]] = deque()  # if not lossless
        self._interrupted = threading.Event()
        self.url = attach(self._socket, url, bind)

    def finish(self) -> Iterable[Any]:
        if self._ends and not self._interrupted.is_set():
            self._socket.sndtimeo = _POLL_MS if self._lossless else 2000  # it must not be dropped
            self.send(b"", units=0)
        return ()

    def interrupt(self) -> None:
        self._interrupted.set()

    def close(self, failed: bool = False) -> None:
        patient = self._lossless and not self._interrupted.is_set()
        deadline_s = time.monotonic() + _LINGER_S
        while self._queued and not self._queued[-1][0].done and time.monotonic() < deadline_s:
            time.sleep(0.01)
        stuck = sum(units for tracker, units in self._queued if not tracker.done)
        self.unread += stuck
        self._socket.context.destroy(
            linger=-1 if patient else 0 if stuck else round(1e3 * _LINGER_S)
        )

    def wait_for_reader(self) -> None:
        """Wait until a lossless PUB socket has a subscriber. Other sockets return at once."""
        while self._awaits_subscriber and not self._interrupted.is_set():
            self._awaits_subscriber = not self._socket.poll(_POLL_MS)

    def send(self, *parts: Any, units: int = 1) -> None:
        """Send one message. On a full queue, wait if lossless, or else count its `units` unread."""
        self.wait_for_reader()
        if not self._lossless:
            self._offer(parts, units)
            return
        while not self._try(parts):
            if self._interrupted.is_set():
                self._socket.sndtimeo = 0
                return

    def _offer(self, parts: Sequence[Any], units: int) -> None:
        # A reader that is stuck on one message must not make us remember all the later ones.
        while self._queued and (self._queued[0][0].done or len(self._queued) > _MOST_TRACKED):
            self._queued.popleft()
        last = zmq.Frame(parts[-1], track=True, copy=False)
        if self._try([*parts[:-1], last]):
            assert last.tracker
            self._queued.append((last.tracker, units))
            return
        self.unread += units
        if self._count_subscribers() > 1:
            # The others must still get it. ZeroMQ then skips the slow one without telling us.
            self.unread_is_exact = False
            self._socket.xpub_nodrop = 0
            self._try(parts)
            self._socket.xpub_nodrop = 1

    def _try(self, parts: Sequence[Any]) -> bool:
        try:
            self._socket.send_multipart(parts)
        except zmq.Again:
            return False
        return True

    def _count_subscribers(self) -> int:
        while self._socket.poll(0):
            self._subscribers += {b"\x01": 1, b"\x00": -1}.get(self._socket.recv()[:1], 0)
        return self._subscribers
