"""Running a block that threads may share on several cores, with its output in order."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Semaphore
from typing import Any, NamedTuple

from argand.runtime.block import Block


class _Job(NamedTuple):
    results: Future[list[Any]]
    arrived_s: Any


class _Scatter(Block):
    inline = True

    def __init__(self, block: Block, threads: int) -> None:
        self._block = block
        self._pool = ThreadPoolExecutor(threads)

    def process(self, item: Any) -> Iterator[_Job]:
        work = self._block.in_turn(item)
        results = self._pool.submit(lambda: list(work()))
        yield _Job(results, getattr(item, "arrived_s", None))

    def close(self, failed: bool = False) -> None:
        self._pool.shutdown()
        self._block.close(failed)


class _JoiningScatter(_Scatter):
    """It waits for a free thread, so that items pile up before it and can be joined."""

    inline = False

    def __init__(self, block: Block, threads: int) -> None:
        super().__init__(block, threads)
        self.backlog, self.max_delay_s = block.backlog, block.max_delay_s
        self._free = Semaphore(threads - 1)

    def join(self, first: Any, second: Any) -> Any:
        return self._block.join(first, second)

    def process(self, item: Any) -> Iterator[_Job]:
        for job in super().process(item):
            job.results.add_done_callback(lambda _: self._free.release())
            yield job
            self._free.acquire()


class _Gather(Block):
    def __init__(self, block: Block, threads: int) -> None:
        self.backlog = threads
        self.max_delay_s = block.max_delay_s

    def process(self, item: _Job) -> list[Any]:
        return item.results.result()


def in_parallel(block: Block, threads: int, joins: bool = False) -> list[Block]:
    """A chain of blocks that does the work of `block` on this many threads, keeping the order.

    With no threads, the block runs in the thread of the one that feeds it. With `joins`, items are
    joined while all threads are busy, as they always are for a single one.
    """
    if threads > 1:
        return [(_JoiningScatter if joins else _Scatter)(block, threads), _Gather(block, threads)]
    block.inline = threads == 0
    return [block]


def default_threads(live: bool) -> int:
    """Every core, less one for a live stream's radio and socket."""
    from numba import config  # which knows the cores that this process may use

    return max(1, config.NUMBA_DEFAULT_NUM_THREADS - live)
