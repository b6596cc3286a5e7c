"""The two interfaces of a flowgraph. Neither knows of threads, so tests can call them directly."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from argand.errors import ArgandError, check_range
from argand.runtime.items import Samples


class Source:
    """Where items come from. This one hands out those that it is given.

    Attributes:
        live: items arrive in their own time, so blocks should not sit on them.
        holds_back: it is live, but its sender waits for a slow reader.
        antennas, sample_rate_hz, samples: what is known of them beforehand.
        files: what is read from disk.
        url: of its socket, if it has one.
        format, shows_loss: how it is encoded, and whether that tells of missing samples.
        silence: what to say if it gives nothing.
        malformed: how many messages had to be skipped.
        whole: it gives all of a stream, and not one worker's share.
    """

    antennas: int | None = None
    sample_rate_hz: float | None = None
    samples: int | None = None
    files: Sequence[Path] = ()
    url: str | None = None
    format = ""
    shows_loss = True
    holds_back = False
    silence = "no data: the source holds no samples"
    malformed = 0
    whole = True

    def __init__(self, items: Iterable[Any] = (), live: bool = False) -> None:
        self._items = items
        self.live = live

    def __iter__(self) -> Iterator[Any]:
        """Yield items, and None now and then while waiting for one."""
        return iter(self._items)


class SampleSource(Source):
    """A source of `Samples`, which can stop early."""

    _left = math.inf
    _rate_hz = 0.0

    def runs(self) -> Iterator[Samples | None]:
        """Yield the samples, and None while waiting. Iterating adds `limit` and `at_rate`."""
        raise NotImplementedError

    def keep_integers(self) -> None:
        """Give `PackedSamples` where that can be done, as only a GPU will read most of them."""

    def limit(self, samples: int | None) -> Self:
        """Stop after this many samples per antenna. None sets no limit."""
        if samples is not None:
            check_range("samples", samples, 1, 2**62)
            self._left = samples
            self.samples = self.samples and min(self.samples, samples)
        return self

    def at_rate(self, rate_hz: float | None) -> Self:
        """Set the sample rate. If the source states one too, they must agree to 0.1%."""
        if rate_hz is not None:
            check_range("the sample rate in Hz", rate_hz, 1, 1e10)
            self._rate_hz = rate_hz
            self.sample_rate_hz = self._agreed(self.sample_rate_hz)
        return self

    def _agreed(self, stated_hz: float | None) -> float:
        if stated_hz and not math.isclose(stated_hz, self._rate_hz, rel_tol=1e-3):
            raise ArgandError(
                f"--sample-rate-hz is {self._rate_hz:.10g}, but the source says {stated_hz:.10g}"
            )
        return self._rate_hz

    def __iter__(self) -> Iterator[Samples | None]:
        left = self._left
        for run in self.runs():
            if run is not None and self._rate_hz:
                run = replace(run, sample_rate_hz=self._agreed(run.sample_rate_hz))
            if run is not None and len(run.values) >= left:
                yield replace(run, values=run.values[: int(left)])
                return
            left -= 0 if run is None else len(run.values)
            yield run


class Block:
    """A processing step. Its `process(item)` yields zero or more output items.

    Its output must not depend on how its input is split into items.

    Attributes:
        files: the paths that it will write.
        antennas: the number of antennas in its output, if that differs from its input.
        passes_samples: true for a sink that passes on the samples it has accepted, to be counted.
        backlog: how many items may queue for it before the block that feeds it must wait.
        max_delay_s: the age at which it drops live items. If finite, its feed never has to wait.
        unread, unread_unit: how much it has dropped because its reader was too slow.
        unread_is_exact: false if `unread` is only a lower bound.
        wake_s: with a live source, it is flushed after this long without input.
        inline: true if it is quick and buffers nothing, so that it runs in its feed's thread.
    """

    files: Sequence[Path] = ()
    antennas: int | None = None
    passes_samples = False
    backlog = 4
    max_delay_s = math.inf
    unread = 0
    unread_unit = "items"
    unread_is_exact = True
    wake_s: float | None = None
    inline = False

    def process(self, item: Any) -> Iterable[Any]:
        raise NotImplementedError

    def in_turn(self, item: Any) -> Callable[[], Iterable[Any]]:
        """Called in the items' order when threads share the block. Gives the work that is left."""
        return partial(self.process, item)

    def join(self, first: Any, second: Any) -> Any:
        """One item that stands for two that are waiting, if that is less work; or else None."""
        return None

    def admit(self, item: Any, is_full: bool) -> Any:
        """Called from its writer's thread: what to queue of this item.

        None drops it, so that the writer need not wait for a queue that `is_full`.
        """
        return item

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
