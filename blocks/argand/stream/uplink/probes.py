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
_MOST_BLOCKS, _MOST_ROWS, _MOST_LAYERS, _MOST_ANTENNAS = 8, 2, 2, 2
_STEPS, _TRIALS = 3, 5  # carrier offsets to a subcarrier, and to a scan
SCAN_SUBCARRIERS = _TRIALS / _STEPS
"""The range of carrier offsets that one scan covers."""
_CHANCE_NATS, _CHANCE_ROW_NATS = 12, 3
_MOST_SHARE = 0.999
_MOST_PEAKS, _ALIAS_SHARE = 4, 0.25  # of the best one's nats


class Peak(NamedTuple):
    """Where a probe's slot may start, and its carrier offset in subcarriers."""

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

    def scan(self, pusch: Pusch, centre: float) -> Iterator[Peak]:
        """The best match with a carrier offset near `centre`, unless chance would explain it.

        Those that come near it within a symbol follow. Pilots look the same at other delays, and
        another port's cover code is just such a delay.
        """
        lowest, pilots, bodies = self._probe(pusch)
        shares = self._shares(lowest + centre + self._cell.shift, pilots, bodies - bodies[0])
        _, rows, bins = pilots.shape
        unexplained = (1 - shares.clip(max=_MOST_SHARE)).prod(1)
        best = int(unexplained.argmin() % unexplained.shape[1])
        first = max(0, best - _SIZE)
        nats = -bins * np.log(unexplained[:, first : best + _SIZE])
        least = max(_CHANCE_NATS + _CHANCE_ROW_NATS * rows * len(pilots), _ALIAS_SHARE * nats.max())
        lobe = max(_SIZE // 16, _SIZE // bins)
        for _ in range(_MOST_PEAKS):
            trial, place = map(int, np.unravel_index(nats.argmax(), nats.shape))
            if not nats[trial, place] > least:
                return
            start = self._first_sample + (first + place) * self._size // _SIZE - int(bodies[0])
            between = _vertex(np.log(shares[..., first + place].sum(1) + 1e-9), trial)
            yield Peak(start, centre + (between - _TRIALS // 2) / _STEPS)
            nats[:, max(0, place - lobe) : place + lobe + 1] = 0

    def _shares(self, lowest: float, pilots: np.ndarray, lags: np.ndarray) -> np.ndarray:
        """[trial, row, time of the first row], for pilots from the subcarrier `lowest` up."""
        per_bin, length = self._per_bin, _SIZE * self._per_bin
        band = np.arange(-3 * per_bin // 2, (2 * pilots.shape[2] + 1) * per_bin // 2)
        seen = self._values.take(round(lowest * per_bin) + band, 1, mode="wrap")
        energy = _power(fft.ifft(seen, length)).cumsum(dtype=float)
        energy = energy[_SIZE:] - energy[:-_SIZE]
        scale = (1 / (energy + 1e-5 * energy.max() + 1e-20)).astype(np.float32)
        bodies = fft.ifft(pilots / np.linalg.norm(pilots[0, 0]), _SIZE, norm="ortho")
        matched, steps = fft.fft(bodies, length).conj(), lags * _SIZE // self._size
        shares = np.empty((_TRIALS, len(lags), len(scale) - steps[-1]), np.float32)
        for trial, rows in enumerate(shares, -(_TRIALS // 2)):
            moved = matched[..., band - trial * per_bin // _STEPS]
            powers = _power(fft.ifft(seen[:, None, None] * moved, length)).sum(0)
            for row, power, step in zip(rows, powers, steps, strict=True):
                row[:] = (power[: len(scale)] * scale)[step:][: len(row)]
        return shares

    def _probe(self, pusch: Pusch) -> tuple[int, np.ndarray, np.ndarray]:
        """Its lowest subcarrier, its pilots [layer, row, bin], and their bodies' starts."""
        layout, pilots = self._cell.layout, pusch.pilots
        blocks = min(pusch.grant.rb_count, _MOST_BLOCKS)
        skipped = BLOCK_BINS * ((pusch.grant.rb_count - blocks) // 2)
        sequence = self._cell.derotation(pusch)[:, skipped:][:, : BLOCK_BINS * blocks].conj()
        # With transform precoding all rows are alike, so only all together tell which is which.
        rows = _MOST_ROWS if pilots.papr_group is None else None
        values = (pilots.pattern(blocks)[0][:, pilots.rows] * sequence)[:_MOST_LAYERS, :rows]
        bodies = layout.body_starts[[*pilots.pilot_symbols[:rows]]]
        return int(layout.subcarriers[pusch.bins.start + skipped]), values, bodies


def _power(by_antenna: np.ndarray) -> np.ndarray:
    return (by_antenna.real**2 + by_antenna.imag**2).sum(0)


def _vertex(values: np.ndarray, peak: int) -> float:
    """Where a parabola through a peak and its neighbours is highest."""
    if not 0 < peak < len(values) - 1:
        return peak
    before, at, after = values[peak - 1 : peak + 2].tolist()
    return peak + min(max((after - before) / (2 * max(2 * at - before - after, 1e-9)), -0.5), 0.5)
