"""Noticing that ZeroMQ has refused a message for its size.

It does so from the length alone, before reading any more, and tells nobody: it hangs up. After any
other break a connecting socket tries again at once, so a break with no retry shows a refusal.
"""

import time
import uuid
from typing import Self

import zmq
from zmq.utils.monitor import recv_monitor_message

MAX_MESSAGE_BYTES = 2**26
TOO_LARGE = f"a message is over the limit of {MAX_MESSAGE_BYTES >> 20} MiB"
_RETRY_WAIT_S = 0.5


class Hangups:
    """Watches a socket. Make it before the socket binds or connects, and close it first.

    Attributes:
        breaks: how many `happened` has seen, with or without a retry.
    """

    def __init__(self, socket: zmq.Socket[bytes]) -> None:
        address = f"inproc://{uuid.uuid4()}"
        watched = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
        self._socket = socket
        self._events = socket.context.socket(zmq.PAIR)
        self._events.rcvhwm = 0  # a full queue would stall ZeroMQ's own thread
        socket.monitor(address, watched)
        self._events.connect(address)
        self._peers = self.breaks = 0
        self._broke_s: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._socket.closed:
            self._socket.disable_monitor()
        self._events.close(linger=0)

    @property
    def is_undecided(self) -> bool:
        """Whether `happened` has seen a break, and still waits for a retry."""
        return self._broke_s is not None

    def happened(self) -> bool:
        """Whether a link has broken with no retry. For a bound socket, that is every break."""
        while self._events.poll(0):
            event = recv_monitor_message(self._events)["event"]
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._peers += 1
            elif event == zmq.EVENT_CONNECT_RETRIED:
                self._broke_s = None
            elif self._peers:
                self._peers -= 1
                self.breaks += 1
                self._broke_s = self._broke_s or time.monotonic()
        if self._broke_s is None or time.monotonic() - self._broke_s < _RETRY_WAIT_S:
            return False
        self._broke_s = None
        return True
