"""The latest samples of a stream, kept without copying them."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from argand.runtime.items import Samples


class SampleBuffer:
    """Runs of samples in order, which may have gaps between them. It is true if it has any."""

    def __init__(self) -> None:
        self._runs: deque[Samples] = deque()

    def __bool__(self) -> bool:
        return bool(self._runs)

    @property
    def begin(self) -> int:
        """The first sample that is held."""
        return self._runs[0].first_sample

    @property
    def end(self) -> int:
        """One past the last."""
        return self._runs[-1].end_sample

    def add(self, run: Samples) -> None:
        """Hold a run that comes after all others. Whether it was a restart is not kept."""
        self._runs.append(replace(run, restarted=False) if run.restarted else run)

    def runs(self, begin: int, end: int) -> Iterator[Samples]:
        """What is held from `begin` to `end`, as views."""
        for run in self._runs:
            first, last = max(begin, run.first_sample), min(end, run.end_sample)
            if first < last:
                values = run.values[first - run.first_sample : last - run.first_sample]
                yield replace(run, values=values, first_sample=first)

    def holds(self, begin: int, end: int) -> bool:
        """Whether none of these samples is missing."""
        for run in self._runs:
            if run.first_sample <= begin < run.end_sample:
                begin = run.end_sample
        return begin >= end

    def next_held(self, sample: int) -> int:
        """This sample, or the end of the gap that it lies in."""
        later = (run.first_sample for run in self._runs if sample < run.end_sample)
        return max(sample, next(later, sample))

    def read(self, begin: int, end: int, antennas: list[int] | None = None) -> np.ndarray:
        """Contiguous samples [time, antenna], with zeros where none are held. It may be a view."""
        some = antennas or slice(None)
        for run in self._runs:
            if run.first_sample <= begin and end <= run.end_sample:
                values = run.values[begin - run.first_sample : end - run.first_sample, some]
                return np.ascontiguousarray(values)
        width = len(antennas) if antennas else self._runs[0].values.shape[1]
        values = np.zeros((end - begin, width), np.complex64)
        for run in self.runs(begin, end):
            values[run.first_sample - begin : run.end_sample - begin] = run.values[:, some]
        return values

    def release(self, before: int) -> None:
        """Stop holding the runs that lie wholly before this sample, but never the last."""
        while len(self._runs) > 1 and self._runs[0].end_sample <= before:
            self._runs.popleft()
