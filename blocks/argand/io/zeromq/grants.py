"""Live grants from a ZeroMQ socket."""

import logging
import threading
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from argand.errors import ArgandError
from argand.io.zeromq.sockets import Listener
from argand.stream import Block
from argand.waveform.nr.grant_logs import GrantFeed

_WAITING_MESSAGES = 2**12  # a busy cell's grants, while the receiver's kernels compile


class GrantListener(Block):
    """Fills a feed from a PUB socket, until the items that it passes on have ended.

    The last part of each message is one or more lines, so a sender may put any key before it.
    """

    inline = True

    def __init__(self, feed: GrantFeed) -> None:
        self._feed, self._ended = feed, threading.Event()
        self._messages = Listener(feed.name, backlog=_WAITING_MESSAGES).__iter__()
        self._take(next(self._messages))  # which connects, so that a bad URL is refused now
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def process(self, item: Any) -> Iterator[Any]:
        if self._error:
            raise self._error
        yield item

    def close(self, failed: bool = False) -> None:
        self._ended.set()
        self._thread.join()
        if self._error:
            raise self._error

    def _listen(self) -> None:
        try:
            with closing(self._messages):
                while not self._ended.is_set():
                    self._take(next(self._messages))
        except Exception as error:  # or the receiver would go on with no grants
            self._error = error

    def _take(self, message: list[memoryview] | ArgandError | None) -> None:
        if isinstance(message, ArgandError):
            logging.getLogger("argand").warning("grants are lost: %s", message)
        elif message:
            self._feed.add(bytes(message[-1]))
