"""Curves of error rates against SNR, their confidence intervals, and where they cross 10%."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

_CONFIDENCE = 0.95
_TARGET_BLER = 0.1
_SLACK = 1.2  # a BLER within this factor of the target is a small part of a decibel from it
_LONGEST_STEP_DB = 1.0
_LONGEST_STEP_ON_SLOPE_DB = 4.0
_MOST_DOUBT_DB = 1.5


class Rate(NamedTuple):
    """A mean over frames, and its 95% confidence interval."""

    value: float
    low: float
    high: float


class Point(NamedTuple):
    """One receiver's results at one SNR, over so many `frames`. `rates` are by metric."""

    snr_db: float
    rates: dict[str, Rate]
    cpu_ms_per_frame: float
    frames: int


def rate_of(metric: str, frames: int, total: float, squares: float) -> Rate:
    """A mean and its interval, from the sums over frames of a metric and of its square.

    Errors come in bursts, so frames are the independent trials. BLER gets the interval of Clopper
    and Pearson. So do SER and BER, with as many trials as would give the variance that they show,
    which is Korn and Graubard's method. NMSE gets that of a gamma distribution.
    """
    mean, tail = total / frames, (1 - _CONFIDENCE) / 2
    variance = (squares / frames - mean**2) / max(1, frames - 1)  # of the mean
    is_spread = variance > 1e-12 * mean**2
    if metric == "nmse":
        if not is_spread:
            return Rate(mean, mean, mean)
        low, high = stats.gamma.ppf([tail, 1 - tail], mean**2 / variance, scale=variance / mean)
    else:
        trials = mean * (1 - mean) / variance if is_spread and metric != "bler" else frames
        failed = mean * trials
        low = stats.beta.ppf(tail, failed, trials - failed + 1) if mean > 0 else 0
        high = stats.beta.ppf(1 - tail, failed + 1, trials - failed) if mean < 1 else 1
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
