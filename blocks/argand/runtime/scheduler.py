"""Runs blocks in threads of their own, joined by bounded queues."""

import math
import queue
import threading
import time
from collections.abc import Iterable
from typing import Any

from argand.errors import ArgandError
from argand.runtime.block import Block, Source

LATENCY_S = 0.003
MAX_LATENCY_MS = 10_000
MAX_THREADS = 256
_END = object()


class _Inbox(queue.Queue[Any]):
    """A block's input queue, with one writer. It is unbounded while the block sheds late items."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self._block = block

    def deliver(self, item: Any) -> None:
        with self.mutex:
            arrived_s = getattr(self.queue[0], "arrived_s", None) if self.queue else None
        oldest_s = arrived_s[-1] if isinstance(arrived_s, list) else arrived_s
        # Unbounded while lateness keeps it short. Much older items mean that the block is stuck.
        limit_s = 2 * self._block.max_delay_s
        free = oldest_s is not None and time.monotonic() - oldest_s < limit_s < math.inf
        self.maxsize = 0 if free else self._block.backlog
        if item is _END or (item := self._block.admit(item, self.full())) is not None:
            self.put(item)

    def take(self, timeout_s: float | None) -> Any:
        """The next item, with any after it that the block would rather have at once."""
        item = self.get(timeout=timeout_s)
        while self.qsize() and self.queue[0] is not _END:
            if (joined := self._block.join(item, self.queue[0])) is None:
                break
            item = joined
            self.get()
        return item


class Flowgraph:
    """A tree of blocks under one source. A full queue makes its writer wait, so nothing is lost.

    Args:
        latency_s: with a live source, the longest that a block may sit on a batch.
    """

    def __init__(self, source: Source, latency_s: float = LATENCY_S) -> None:
        self.source = source
        self.latency_s = latency_s
        self._feeds: dict[Block, Source | Block] = {}
        self._readers: dict[Source | Block, list[Block]] = {source: []}
        self._inboxes: dict[Block, _Inbox] = {}
        self._errors: list[BaseException] = []
        self._silent = source.live or source.samples == 0  # and has given nothing yet

    def connect(self, first: Source | Block, *rest: Block) -> None:
        """Join a chain of blocks to the source, or to a block that is already joined."""
        if first not in self._readers:
            raise ArgandError(f"{type(first).__name__} is not connected to the source")
        for feed, block in zip((first, *rest), rest, strict=False):
            if self._feeds.setdefault(block, feed) is not feed:
                raise ArgandError(f"{type(block).__name__} already has an input")
            if block not in self._readers:
                self._readers[feed].append(block)
                self._readers[block] = []
                if not block.inline:
                    self._inboxes[block] = _Inbox(block)

    def stop(self) -> None:
        """End the run as Ctrl-C does, once the source next gives an item or None."""
        self._fail(KeyboardInterrupt())

    def run(self) -> None:
        """Run until the source ends. An error or Ctrl-C is raised once every output is closed."""
        ended = [threading.Event() for _ in self._inboxes]
        for block, event in zip(self._inboxes, ended, strict=True):
            threading.Thread(target=self._work_until, args=[block, event], daemon=True).start()
        try:
            for item in self.source:
                if self._errors:
                    break
                if item is not None:
                    self._silent = False
                    self._send(self.source, [item])
        except BaseException as error:
            self._fail(error)

        # A first Ctrl-C during the drain still lets it finish; a second abandons it.
        unended = list(self._readers[self.source])
        while True:
            try:
                while unended:
                    self._pass(unended[-1], _END)
                    unended.pop()
                for each in ended:  # a join that Ctrl-C interrupts could not be resumed
                    while not each.wait(0.1):
                        pass
                break
            except KeyboardInterrupt as error:
                if any(isinstance(earlier, KeyboardInterrupt) for earlier in self._errors):
                    raise
                self._fail(error)
        if self._errors:
            raise next((e for e in self._errors if isinstance(e, Exception)), self._errors[0])

    def _send(self, feed: Source | Block, items: Iterable[Any]) -> None:
        for item in items:
            for block in self._readers[feed]:
                self._pass(block, item)

    def _pass(self, block: Block, item: Any) -> None:
        if not block.inline:
            self._inboxes[block].deliver(item)
        elif item is _END:
            self._end(block)
        else:
            self._send(block, block.process(item))

    def _fail(self, error: BaseException) -> None:
        self._errors.append(error)
        for block in self._feeds:
            block.interrupt()

    def _work_until(self, block: Block, ended: threading.Event) -> None:
        try:
            self._work(block)
        finally:
            ended.set()

    def _work(self, block: Block) -> None:
        inbox = self._inboxes[block]
        item = None
        flushed = 0.0
        deadline: float | None = None
        try:
            while item is not _END:
                try:
                    wait_s = None if deadline is None else max(0, deadline - time.monotonic())
                    item = inbox.take(wait_s)
                except queue.Empty:
                    flushed = time.monotonic()
                    self._send(block, block.flush())
                    deadline = block.wake_s and time.monotonic() + block.wake_s
                    continue
                if self.source.live and type(block).flush is not Block.flush:
                    deadline = flushed + self.latency_s / 2  # a source may gather for as long
                self._send(block, block.finish() if item is _END else block.process(item))
        except BaseException as error:
            self._fail(error)
            while item is not _END:  # the feed must not be left waiting on a full queue
                item = inbox.get()
        self._end(block)

    def _end(self, block: Block) -> None:
        self._send(block, [_END])
        try:
            block.close(self._silent or any(isinstance(e, Exception) for e in self._errors))
        except BaseException as error:
            self._fail(error)
