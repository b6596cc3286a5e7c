"""Running a block that keeps no state between items on several cores, with its output in order."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from argand.stream.block import Block


class _Scatter(Block):
    def __init__(self, block: Block, threads: int) -> None:
        self._block, self._pool, self.sheds = block, ThreadPoolExecutor(threads), block.sheds

    def process(self, item: Any) -> Iterator[Future[list[Any]]]:
        yield self._pool.submit(lambda: list(self._block.process(item)))

    def close(self, failed: bool = False) -> None:
        self._pool.shutdown()
        self._block.close(failed)


class _Gather(Block):
    def __init__(self, threads: int) -> None:
        self.backlog = threads

    def process(self, item: Future[list[Any]]) -> list[Any]:
        return item.result()


def in_parallel(block: Block, threads: int) -> list[Block]:
    """A chain that does what `block` does."""
    return [block] if threads == 1 else [_Scatter(block, threads), _Gather(threads)]
