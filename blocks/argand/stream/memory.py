"""What earlier frames have taught, handed to later ones whatever the batches and threads.

Frames are counted in the stream's order. Frame n may use the lessons of the frames before
`taught_before(n)`, and no others. That lag is what lets threads work side by side: one waits only
if the frames that far back are still being received.
"""

import threading
from collections.abc import Hashable, Iterable, Iterator
from itertools import groupby

from argand.phy.hardware.fitting import Lesson

_STEP_FRAMES = 8  # that share a lesson
_LAG_FRAMES = 48
_LIFE_FRAMES = 1024  # after which a lesson is forgotten, unless a newer one has replaced it


def taught_before(ordinal: int) -> int:
    """The lag starts short, so that a brief recording gains too."""
    first = ordinal - ordinal % _STEP_FRAMES
    return max(first // 2, first - _LAG_FRAMES)


def runs_of(ordinals: range) -> Iterator[range]:
    """Cut a batch wherever its frames may have another lesson."""
    for _, run in groupby(ordinals, taught_before):
        first, *rest = run
        yield range(first, first + 1 + len(rest))


class Memory:
    """A stream's lessons. Each link has only its newest, so it forgets as soon as it learns.

    Every frame that is counted must be reported, even if it is dropped, as others wait for it.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._counted = self._reported = 0  # all frames before the second have been reported
        self._reported_runs: dict[int, int] = {}  # those after it: from each start to its end
        self._open: set[int] = set()  # the starts of batches that may still ask for a lesson
        self._lessons: dict[int, tuple[Hashable, Lesson]] = {}

    @property
    def is_blank(self) -> bool:
        """Whether it holds no fault so far, which makes it likely that a batch will need none."""
        with self._changed:
            return not any(lesson.faults for _, lesson in self._lessons.values())

    def count(self, frames: int) -> range:
        """The ordinals of the stream's next frames."""
        with self._changed:
            first, self._counted = self._counted, self._counted + frames
            self._open.add(first)
            return range(first, self._counted)

    def recall(self, ordinal: int, link: Hashable) -> Lesson | None:
        """The lesson for this frame, if that has a fault."""
        end = taught_before(ordinal)
        with self._changed:
            self._changed.wait_for(lambda: self._reported >= end)
            taught = [n for n, (key, _) in self._lessons.items() if n < end and key == link]
            if not taught or max(taught) < end - _LIFE_FRAMES:
                return None
            _, lesson = self._lessons[max(taught)]
        return lesson if lesson.faults else None

    def report(self, run: range, link: Hashable, lessons: Iterable[tuple[int, Lesson]]) -> None:
        """These frames have been received. Lessons of other frames are ignored."""
        with self._changed:
            self._lessons |= {n: (link, lesson) for n, lesson in lessons if n in run}
            self._mark(run)

    def close(self, batch: range) -> None:
        """A batch will ask for no more, and those of its frames that are not reported are lost."""
        with self._changed:
            self._open.discard(batch.start)
            self._mark(batch)
            end = taught_before(min(self._open, default=self._counted))
            newest = {link: n for n, (link, _) in sorted(self._lessons.items()) if n < end}
            self._lessons = {
                n: (link, lesson)
                for n, (link, lesson) in self._lessons.items()
                if n >= end or (newest[link] == n and n >= end - _LIFE_FRAMES)
            }

    def _mark(self, run: range) -> None:
        self._reported_runs[run.start] = run.stop
        for start in sorted(self._reported_runs):
            if start <= self._reported:
                self._reported = max(self._reported, self._reported_runs.pop(start))
        self._changed.notify_all()
