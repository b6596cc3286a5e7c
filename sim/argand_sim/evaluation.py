"""Sweeping SNR for several receivers, all on the same frames."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from argand.phy.turbo import Receiver
from argand_sim.curves import Point, rate_of
from argand_sim.datasets.common import generator
from argand_sim.datasets.flat import FlatRecipe
from argand_sim.datasets.recipes import Recipe
from argand_sim.placing import simulating_on
from argand_sim.trials import FLAT_METRICS, METRICS, LinkTrial, Trial

_STREAM = 2**31  # no shard has this number, so these are never a data set's frames


class Job(NamedTuple):
    """A batch of frames, and where it is needed: `wanted` [receiver][SNR]."""

    batch: int
    wanted: list[list[bool]]


@dataclass(frozen=True)
class Sweep:
    """Measures receivers over a list of SNRs, on frames drawn from a recipe.

    Every SNR uses the same payloads, channels and scaled noise, so that curves are smooth. The
    frames come in numbered batches, which can be measured anywhere and in any order.

    Attributes:
        frames: at each SNR.
        errors: a receiver stops at an SNR after the batch that brings it to so many block errors.
    """

    recipe: Recipe | FlatRecipe
    snrs_db: Sequence[float]
    frames: int
    errors: int | None = None

    @property
    def batches(self) -> range:
        return range(-(-self.frames // self.recipe.batch_frames))

    @property
    def metrics(self) -> tuple[str, ...]:
        return FLAT_METRICS if isinstance(self.recipe, FlatRecipe) else METRICS

    def measurer(self, trials: Callable[[], Iterable[Trial]]) -> Callable[[Job], list]:
        """Build the trials, and return a function that measures one batch."""
        return partial(self.measure, list(trials()))

    @torch.no_grad()
    def measure(self, trials: Sequence[Trial], job: Job) -> list:
        """One batch's sums, as nested lists [receiver, SNR, figure], which JSON can hold.

        The figures are the frames, the CPU seconds, and each metric's sum and sum of squares.
        The frames are simulated on the first receiver's device.
        """
        first = job.batch * self.recipe.batch_frames
        count = min(self.recipe.batch_frames, self.frames - first)
        seed, device = self.recipe.settings.seed, trials[0].device
        with simulating_on(device):
            sent = self.recipe.draw(count, generator(seed, _STREAM, first, device=device), first)
        wanted = np.array(job.wanted)
        sums = np.zeros((*wanted.shape, 2 + 2 * len(self.metrics)))
        for column in np.flatnonzero(wanted.any(0)).tolist():
            noise = generator(seed, _STREAM + 1, first, device=device)
            with simulating_on(device):
                snr_db = torch.full((count,), self.snrs_db[column])
                seen = sent._replace(snr_db=snr_db).received(noise)
            for row in np.flatnonzero(wanted[:, column]).tolist():
                metrics, cpu_s = trials[row](sent, seen, first)
                moments = np.stack([metrics.sum(1), (metrics**2).sum(1)], 1)
                sums[row, column] = count, cpu_s, *moments.ravel()
        return sums.tolist()


class Tally:
    """Adds up a sweep's batches in their order, so that no result depends on when one arrives."""

    def __init__(self, plan: Sweep, names: Iterable[str]) -> None:
        self._plan, self._names = plan, list(names)
        self._is_open = np.ones((len(self._names), len(plan.snrs_db)), bool)
        self._sums = np.zeros((*self._is_open.shape, 2 + 2 * len(plan.metrics)))
        self._counted = 0
        self._early: dict[int, list] = {}
        recipe = plan.recipe
        self._frame_blocks = len(recipe.waveform.user_streams) if isinstance(recipe, Recipe) else 1

    def jobs(self) -> Iterator[Job]:
        """The batches that are still needed. Each follows from what has been added by then."""
        for batch in self._plan.batches:
            if not self._is_open.any():
                return
            if batch >= self._counted and batch not in self._early:
                yield Job(batch, self._is_open.tolist())

    def add(self, batch: int, sums: list) -> None:
        """Take what `Sweep.measure` has returned."""
        self._early[batch] = sums
        while self._counted in self._early:
            self._sums += np.array(self._early.pop(self._counted)) * self._is_open[..., None]
            self._counted += 1
            if self._plan.errors:
                block_errors = self._frame_blocks * self._sums[..., -2]  # BLER is the last metric
                self._is_open &= block_errors.round() < self._plan.errors

    def curves(self) -> dict[str, list[Point]]:
        """Each receiver's, once all jobs are added."""
        return {
            name: [*map(self._point, self._plan.snrs_db, rows.tolist())]
            for name, rows in zip(self._names, self._sums, strict=True)
        }

    def _point(self, snr_db: float, sums: list[float]) -> Point:
        frames, cpu_s, *moments = sums
        by_metric = zip(self._plan.metrics, moments[::2], moments[1::2], strict=True)
        rates = {metric: rate_of(metric, int(frames), *its) for metric, *its in by_metric}
        return Point(snr_db, rates, 1e3 * cpu_s / frames, int(frames))


def sweep(
    recipe: Recipe | FlatRecipe,
    receivers: Mapping[str, Receiver | Trial],
    snrs_db: Sequence[float],
    frames: int,
    errors: int | None = None,
) -> dict[str, list[Point]]:
    """Run a whole `Sweep` in this process, and return each receiver's curve."""
    plan = Sweep(recipe, snrs_db, frames, errors)
    trials = [
        each if isinstance(each, Trial) else LinkTrial(each, recipe.antennas)
        for each in receivers.values()
    ]
    tally = Tally(plan, receivers)
    for job in tally.jobs():
        tally.add(job.batch, plan.measure(trials, job))
    return tally.curves()
