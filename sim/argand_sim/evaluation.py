"""Sweeping SNR for several receivers, all on the same frames."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from argand.nn import power
from argand.phy.hardware.facts import FrameFacts
from argand.phy.turbo import Receiver, Reception
from argand.waveform import Waveform
from argand_sim.datasets.recipes import Recipe, Sent, generator
from argand_sim.placing import simulating_on

METRICS = ("nmse", "ser", "ber", "bler")
_CPU_SECONDS = len(METRICS)  # the row of a measurement that follows the metrics
_CONFIDENCE = 0.95
_TARGET_BLER = 0.1
_SLACK = 1.2  # a BLER within this factor of the target is a small part of a decibel from it
_LONGEST_STEP_DB = 1.0
_LONGEST_STEP_ON_SLOPE_DB = 4.0
_MOST_DOUBT_DB = 1.5
_STREAM = 2**31  # no shard has this number, so these are never a data set's frames


class Rate(NamedTuple):
    """A mean over frames, and its 95% confidence interval."""

    value: float
    low: float
    high: float


class Point(NamedTuple):
    """One receiver's results at one SNR. `rates` has an entry for each of `METRICS`."""

    snr_db: float
    rates: dict[str, Rate]
    cpu_ms_per_frame: float


@dataclass(frozen=True)
class Sweep:
    """Measures receivers over a list of SNRs, on frames drawn from a recipe.

    Every SNR uses the same payloads, channels and scaled noise, so that curves are smooth. The
    frames come in numbered batches, which can be measured anywhere and in any order.
    """

    recipe: Recipe
    snrs_db: Sequence[float]
    frames: int

    @property
    def batches(self) -> range:
        return range(-(-self.frames // self.recipe.batch_frames))

    def measurer(self, receivers: Callable[[], Iterable[Receiver]]) -> Callable[[int], list]:
        """Build and warm up the receivers, and return a function that measures one batch."""
        made = list(receivers())
        for receiver in made:
            receiver.warm_up(self.recipe.antennas)
        return partial(self.measure, made)

    @torch.no_grad()
    def measure(self, receivers: Sequence[Receiver], batch: int) -> list:
        """Measure one batch, as nested lists [receiver, SNR, figure, frame].

        The figures are `METRICS` and then CPU seconds. Lists can be stored in a JSON journal.
        The frames are simulated on the first receiver's device.
        """
        recipe = self.recipe
        first = batch * self.recipe.batch_frames
        count = min(recipe.batch_frames, self.frames - first)
        seed, device = recipe.settings.seed, receivers[0].device
        with simulating_on(device):
            sent = recipe.draw(count, generator(seed, _STREAM, first, device=device), first)
        facts = FrameFacts(np.arange(count), range(first, first + count))
        measured = np.zeros((len(receivers), len(self.snrs_db), len(METRICS) + 1, count))
        for column, snr_db in enumerate(self.snrs_db):
            noise = generator(seed, _STREAM + 1, first, device=device)
            with simulating_on(device):
                y = sent._replace(snr_db=torch.full((count,), snr_db)).received(noise).y
            for figures, receiver in zip(measured[:, column], receivers, strict=True):
                on_device = y.to(receiver.device)
                start = time.process_time()
                result = receiver(on_device, facts=facts)
                figures[_CPU_SECONDS] = (time.process_time() - start) / count
                h = receiver.fitter.estimator(on_device).h.to(sent.h.device)
                figures[:_CPU_SECONDS] = _errors(recipe.waveform, sent, h, result)
        return measured.tolist()

    def curves(self, names: Iterable[str], measured: Mapping[int, list]) -> dict[str, list[Point]]:
        """Combine the measurements of all batches into a curve for each named receiver."""
        whole = np.concatenate([measured[batch] for batch in self.batches], -1)
        return {
            name: [
                Point(
                    snr_db,
                    dict(zip(METRICS, map(_rate, figures, METRICS), strict=True)),
                    1e3 * float(figures[_CPU_SECONDS].mean()),
                )
                for snr_db, figures in zip(self.snrs_db, rows, strict=True)
            ]
            for name, rows in zip(names, whole, strict=True)
        }


def sweep(
    recipe: Recipe, receivers: Mapping[str, Receiver], snrs_db: Sequence[float], frames: int
) -> dict[str, list[Point]]:
    """Run a whole `Sweep` in this process, and return each receiver's curve."""
    plan = Sweep(recipe, snrs_db, frames)
    measure = plan.measurer(receivers.values)
    return plan.curves(receivers, {batch: measure(batch) for batch in plan.batches})


def _errors(waveform: Waveform, sent: Sent, h: Tensor, result: Reception) -> np.ndarray:
    """[metric, frame]. Bits and blocks are those of the payload, after any decoding."""
    nmse = power(h - sent.h).mean((1, 2, 3, 4)) / power(sent.h).mean((1, 2, 3, 4))
    x = sent.x.numpy(force=True)[:, :, waveform.layout.data[:, waveform.layout.band]].swapaxes(1, 2)
    ser = (waveform.nearest(result.symbols.numpy()) != x).mean((1, 2))
    decoded = waveform.decode(result.llr.numpy(), result.decoded)
    ber, bler = [], []
    for truth, users in zip(sent.payloads, decoded, strict=True):
        # A payload whose header was lost is empty, and so gets half of its bits wrong.
        found = b"".join(user.data for user in users).ljust(len(truth), b"\0")
        wrong = np.bitwise_count(np.frombuffer(truth, np.uint8) ^ np.frombuffer(found, np.uint8))
        blocks = np.split(wrong, np.cumsum([len(user.data) for user in users[:-1]], dtype=int))
        ber.append(wrong.mean() / 8)
        bler.append(
            np.mean([b.any() or u.crc_ok is False for b, u in zip(blocks, users, strict=True)])
        )
    return np.stack([nmse.numpy(force=True), ser, ber, bler])


def _rate(per_frame: np.ndarray, metric: str) -> Rate:
    """A metric's mean and interval. Errors come in bursts, so each frame counts as one trial."""
    frames = len(per_frame)
    mean = float(per_frame.mean())
    tail = (1 - _CONFIDENCE) / 2
    if metric == "bler" or not mean:  # Clopper and Pearson's, which holds when errors are few
        failed = mean * frames
        low = stats.beta.ppf(tail, failed, frames - failed + 1) if mean > 0 else 0
        high = stats.beta.ppf(1 - tail, failed + 1, frames - failed) if mean < 1 else 1
    else:  # the bootstrap
        rng = np.random.default_rng(0)
        low, high = np.quantile(
            [rng.choice(per_frame, frames).mean() for _ in range(500)], [tail, 1 - tail]
        )
    return Rate(mean, min(float(low), mean), max(float(high), mean))


def snr_bracket_db(points: list[Point]) -> tuple[float | None, float | None]:
    """The last SNR at which BLER is clearly over 10%, and the first from which it stays under.

    Either is None if no point shows it.
    """
    blers = [point.rates["bler"] for point in points]
    end = _end_of_excess([bler.value for bler in blers], _TARGET_BLER)
    over = [n for n in range(end) if blers[n].low > _TARGET_BLER / _SLACK]
    under = [n for n in range(end, len(blers)) if blers[n].high < _TARGET_BLER * _SLACK]
    return points[over[-1]].snr_db if over else None, points[under[0]].snr_db if under else None


def needed_snr_db(points: list[Point]) -> float | None:
    """The SNR at which BLER last falls through 10%, or None if the sweep cannot place it.

    It cannot if that lies outside it, or if its steps are too long or its frames too few.
    """
    snrs_db = [point.snr_db for point in points]
    values, lows, highs = zip(*(point.rates["bler"] for point in points), strict=True)
    earliest_db = _crossing_db(snrs_db, lows, _TARGET_BLER / _SLACK)
    latest_db = _crossing_db(snrs_db, highs, _TARGET_BLER * _SLACK)
    needed_db = _crossing_db(snrs_db, values, _TARGET_BLER)
    if earliest_db is None or latest_db is None or needed_db is None:
        return None
    after = _end_of_excess(values, _TARGET_BLER)
    # A point at which all blocks fail, or none, does not show how far off the slope is.
    on_slope = values[after - 1] < 1 and values[after] > 0
    longest_db = _LONGEST_STEP_ON_SLOPE_DB if on_slope else _LONGEST_STEP_DB
    step_db = round(snrs_db[after] - snrs_db[after - 1], 6)
    doubt_db = max(needed_db - earliest_db, latest_db - needed_db)
    return needed_db if step_db <= longest_db and doubt_db <= _MOST_DOUBT_DB else None


def _end_of_excess(rates: Sequence[float], target: float) -> int:
    """The index from which no rate is over the target."""
    return max((n + 1 for n, rate in enumerate(rates) if rate > target), default=0)


def _crossing_db(snrs_db: Sequence[float], rates: Sequence[float], target: float) -> float | None:
    """Interpolates on the probit scale, on which a curve of block errors is nearly straight."""
    after = _end_of_excess(rates, target)
    if not 0 < after < len(rates):
        return None
    pair = slice(after - 1, after + 1)
    probits = stats.norm.isf(np.clip(rates[pair], 1e-3, 1 - 1e-3))
    return float(np.interp(stats.norm.isf(target), probits, snrs_db[pair]))
