"""The two interfaces of a flowgraph. Neither knows of threads, so tests can call them directly."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any


class Source:
    """Where items come from. This one hands out those that it is given.

    Attributes:
        live: items arrive in their own time, so blocks should not sit on them.
    """

    def __init__(self, items: Iterable[Any] = (), live: bool = False) -> None:
        self._items, self.live = items, live

    def __iter__(self) -> Iterator[Any]:
        """Yield items, and None now and then while waiting for one."""
        return iter(self._items)


class Block:
    """Turns items into zero or more others. How its input was cut must not change its output.

    Attributes:
        files: what the block will write on disk.
        backlog: how many items may wait for it, before their writer must wait too.
        max_delay_s: if it drops live items that are later than this, their writer need not wait.
        inline: it is quick and holds nothing back, so it runs in its writer's thread.
    """

    files: Sequence[Path] = ()
    backlog = 4
    max_delay_s = math.inf
    inline = False

    def process(self, item: Any) -> Iterable[Any]:
        raise NotImplementedError

    def join(self, first: Any, second: Any) -> Any:
        """One item that stands for two that are waiting, if that is less work; or else None."""
        return None

    def flush(self) -> Iterable[Any]:
        """Stop waiting for a fuller batch. More input may follow."""
        return ()

    def finish(self) -> Iterable[Any]:
        """The input has ended."""
        return self.flush()

    def interrupt(self) -> None:
        """Called from another thread: give up any wait for the outside world."""

    def close(self, failed: bool = False) -> None:
        """Release files and sockets. `failed` says that the run had an error, or got nothing."""

    def run(self, items: Iterable[Any]) -> Iterator[Any]:
        """Pass a whole input through this block alone, in the calling thread."""
        for item in items:
            yield from self.process(item)
        yield from self.finish()
        self.close()
