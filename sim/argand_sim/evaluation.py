"""Sweeping SNR for several receivers, all on the same frames."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from argand.nn import power
from argand.phy.receiver import Receiver, Reception
from argand.waveform import Waveform
from argand_sim.datasets.recipes import Recipe, Sent, generator

METRICS = ("nmse", "ser", "ber", "bler")
_CONFIDENCE = 0.95
_STREAM = 2**31  # no shard has this number, so these are never a data set's frames


class Rate(NamedTuple):
    """A mean over frames, and its 95% confidence interval."""

    value: float
    low: float
    high: float


class Point(NamedTuple):
    snr_db: float
    rates: dict[str, Rate]
    cpu_ms_per_frame: float


@torch.no_grad()
def sweep(
    recipe: Recipe,
    receivers: Mapping[str, Receiver],
    snrs_db: Sequence[float],
    frames: int,
    progress: Callable[[int], object] = lambda frames: None,
) -> dict[str, list[Point]]:
    """Every SNR has the same payloads, channels and noise too, so that curves are smooth."""
    shape = (len(receivers), len(snrs_db))
    measured, seconds = np.zeros((*shape, len(METRICS), frames)), np.zeros(shape)
    for first in range(0, frames, recipe.batch_frames):
        count = min(recipe.batch_frames, frames - first)
        sent = recipe.draw(count, generator(recipe.settings.seed, _STREAM, first), first)
        for column, snr_db in enumerate(snrs_db):
            noise = generator(recipe.settings.seed, _STREAM + 1, first)
            y = sent._replace(snr_db=torch.full((count,), snr_db)).received(noise).y
            for row, receiver in enumerate(receivers.values()):
                on_device = y.to(receiver.fitter.known.device)
                if not first and not column:
                    receiver.warm_up(recipe.antennas)
                start = time.process_time()
                result = receiver(on_device)
                seconds[row, column] += time.process_time() - start
                h = receiver.fitter.estimator(on_device).h.cpu()
                errors = _errors(recipe.waveform, sent, h, result)
                measured[row, column, :, first : first + count] = errors
        progress(count)
    return {
        name: [
            Point(
                snr_db,
                dict(zip(METRICS, map(_rate, measured[row, column], METRICS), strict=True)),
                1e3 * seconds[row, column] / frames,
            )
            for column, snr_db in enumerate(snrs_db)
        ]
        for row, name in enumerate(receivers)
    }


def _errors(waveform: Waveform, sent: Sent, h: Tensor, result: Reception) -> np.ndarray:
    """[metric, frame]. Bits and blocks are those of the payload, after any decoding."""
    nmse = power(h - sent.h).mean((1, 2, 3, 4)) / power(sent.h).mean((1, 2, 3, 4))
    x = sent.x.numpy()[:, :, waveform.layout.data[:, waveform.layout.band]].swapaxes(1, 2)
    ser = (waveform.nearest(result.symbols.numpy()) != x).mean((1, 2))
    decoded = waveform.decode(result.llr.numpy(), result.decoded)
    ber, bler = [], []
    for truth, users in zip(sent.payloads, decoded, strict=True):
        # A payload whose header was lost is empty, and so gets half of its bits wrong.
        found = b"".join(own.data for own in users).ljust(len(truth), b"\0")
        wrong = np.bitwise_count(np.frombuffer(truth, np.uint8) ^ np.frombuffer(found, np.uint8))
        blocks = np.split(wrong, np.cumsum([len(own.data) for own in users[:-1]], dtype=int))
        ber.append(wrong.mean() / 8)
        bler.append(
            np.mean([b.any() or u.crc_ok is False for b, u in zip(blocks, users, strict=True)])
        )
    return np.stack([nmse.numpy(), ser, ber, bler])


def _rate(per_frame: np.ndarray, metric: str) -> Rate:
    """Errors within a frame come together, so the frames are the independent trials."""
    frames, mean, tail = len(per_frame), float(per_frame.mean()), (1 - _CONFIDENCE) / 2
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


def needed_snr_db(points: list[Point], metric: str = "bler", target: float = 0.1) -> float | None:
    """Where the curve falls through `target` for the last time; None if the sweep misses that."""
    values = [point.rates[metric].value for point in points]
    above = [n for n, value in enumerate(values) if value > target]
    if not above or above[-1] + 1 == len(points):
        return None
    before, after = points[above[-1]], points[above[-1] + 1]
    # No error at all shows only that the rate is below its upper limit.
    rates = values[above[-1]], after.rates[metric].value or after.rates[metric].high
    if rates[1] >= target:
        return after.snr_db
    return float(np.interp(-np.log(target), -np.log(rates), [before.snr_db, after.snr_db]))
