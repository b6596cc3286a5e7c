"""Finding one grant's pilots at any time and carrier offset, by a matched filter.

Only the few resource blocks of a probe are kept of the spectrum, so its cost does not grow with the
carrier. On each pilot symbol, the share r of that band's energy which its n subcarriers' pilots
explain gives -n log(1 - r) nats. A downlink gains nothing by being strong.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import fft

from argand.waveform.nr.carrier import BLOCK_BINS
from argand.waveform.nr.pusch import Pusch
from argand.waveform.nr.scheduled import NrCell

_SIZE = 128  # samples to a symbol's body, once the band is cut out
_MOST_BLOCKS, _MOST_ROWS, _MOST_ANTENNAS = 8, 2, 2
_STEPS, _TRIALS = 3, 5  # carrier offsets to a subcarrier, and to a scan
SCAN_SUBCARRIERS = _TRIALS / _STEPS
"""The range of carrier offsets that one scan covers."""
_CHANCE_NATS, _CHANCE_ROW_NATS = 12, 3
_MOST_SHARE = 0.999


class Peak(NamedTuple):
    """Where a probe's slot may start, and its carrier offset in subcarriers."""

    nats: float
    start: int
    cfo: float


def probe_key(pusch: Pusch) -> tuple:
    """Grants that are equal in this have the same probe."""
    grant, is_spread = pusch.grant, pusch.pilots.papr_group is not None
    return pusch.pilots, grant.rb_start, grant.rb_count, None if is_spread else grant.slot


class Spectrum:
    """That of samples [time, rx] from `first_sample` on, for their strongest antennas."""

    def __init__(self, cell: NrCell, samples: np.ndarray, first_sample: int) -> None:
        self._cell, self._first_sample, self._size = cell, first_sample, cell.layout.fft_size
        self._per_bin = _STEPS * fft.next_fast_len(-(-len(samples) // (_STEPS * self._size)))
        levels = abs(samples[::16]).sum(0, dtype=float)
        strongest = samples.T[levels.argsort()[::-1][:_MOST_ANTENNAS]]
        strongest *= np.float32(len(samples) / (16 * levels.max() + 1e-20))
        self._values = fft.fft(strongest, self._per_bin * self._size)

    def scan(self, pusch: Pusch, centre: float) -> Peak | None:
        """The best match with a carrier offset near `centre`, unless chance would explain it."""
        lowest, pilots, bodies = self._probe(pusch)
        width, length = pilots.shape[1], _SIZE * self._per_bin
        band = np.arange(-self._per_bin, (width + 1) * self._per_bin)
        bodies_in_time = fft.ifft(pilots, _SIZE, norm="ortho")
        matched = fft.fft(bodies_in_time, length)[:, band].conj() / np.linalg.norm(pilots[0])
        first = round((lowest + centre + self._cell.shift) * self._per_bin)

        def seen(trial: int) -> np.ndarray:
            moved = (trial - _TRIALS // 2) * self._per_bin // _STEPS
            return self._values.take(first + moved + band, 1, mode="wrap")

        energy = _power(fft.ifft(seen(_TRIALS // 2), length)).cumsum(dtype=float)
        energy = energy[_SIZE:] - energy[:-_SIZE]
        scale = (1 / (energy + 1e-5 * energy.max() + 1e-20)).astype(np.float32)
        steps = (bodies - bodies[0]) * _SIZE // self._size
        shares = np.stack([*self._shares(map(seen, range(_TRIALS)), matched, scale, steps)])
        unexplained = (1 - shares.clip(max=_MOST_SHARE)).prod(1)
        trial, place = np.unravel_index(unexplained.argmin(), unexplained.shape)
        nats = -width * float(np.log(unexplained[trial, place]))
        if not nats > _CHANCE_NATS + _CHANCE_ROW_NATS * len(pilots):
            return None
        start = self._first_sample + int(place * self._size // _SIZE - bodies[0])
        between = _vertex(np.log(shares[..., place].sum(1) + 1e-9), int(trial))
        return Peak(nats, start, centre + (between - _TRIALS // 2) / _STEPS)

    def _shares(
        self,
        trials: Iterator[np.ndarray],
        matched: np.ndarray,
        scale: np.ndarray,
        steps: np.ndarray,
    ) -> Iterator[np.ndarray]:
        """[row, time of the first row] for each trial's band."""
        times = len(scale) - steps[-1]
        for band in trials:
            powers = _power(fft.ifft(band[:, None] * matched, _SIZE * self._per_bin))
            shares = powers[:, : len(scale)] * scale
            yield np.stack([row[step:][:times] for row, step in zip(shares, steps, strict=True)])

    def _probe(self, pusch: Pusch) -> tuple[int, np.ndarray, np.ndarray]:
        """Its lowest subcarrier, its first layer's pilots [row, bin], and their bodies' starts."""
        layout, pilots = self._cell.layout, pusch.pilots
        blocks = min(pusch.grant.rb_count, _MOST_BLOCKS)
        skipped = BLOCK_BINS * ((pusch.grant.rb_count - blocks) // 2)
        sequence = self._cell.derotation(pusch)[:, skipped:][:, : BLOCK_BINS * blocks].conj()
        values = (pilots.pattern(blocks)[0][0, pilots.rows] * sequence)[:_MOST_ROWS]
        bodies = layout.body_starts[[*pilots.pilot_symbols[:_MOST_ROWS]]]
        return int(layout.subcarriers[pusch.bins.start + skipped]), values, bodies


def _power(by_antenna: np.ndarray) -> np.ndarray:
    return (by_antenna.real**2 + by_antenna.imag**2).sum(0)


def _vertex(values: np.ndarray, peak: int) -> float:
    """Where a parabola through a peak and its neighbours is highest."""
    if not 0 < peak < len(values) - 1:
        return peak
    before, at, after = values[peak - 1 : peak + 2].tolist()
    return peak + min(max((after - before) / (2 * max(2 * at - before - after, 1e-9)), -0.5), 0.5)
