"""From the samples of found frames to grids, with the carrier offset taken out."""

import math

import numpy as np
import torch
from torch import Tensor

from argand.nn import power
from argand.phy.tables import Tables
from argand.waveform import FrameLayout


def spin(cycles: Tensor) -> Tensor:
    """exp(2j pi cycles) as complex64, exact however many cycles have passed."""
    angle = (2 * math.pi * cycles.frac()).float()
    return torch.complex(angle.cos(), angle.sin())


def repeated_runs(layout: FrameLayout) -> np.ndarray:
    """[run, (begin, end)]: the samples of a frame that recur one FFT later."""
    runs: list[list[int]] = []
    for body, prefix, repeats in zip(
        layout.body_starts, layout.prefix_samples, layout.repeats, strict=True
    ):
        if repeats:
            runs[-1][1] = body
        else:
            runs.append([body - prefix, body])
    return np.array([run for run in runs if run[1] > run[0]])


def fft_windows(layout: FrameLayout) -> tuple[np.ndarray, np.ndarray]:
    """Where to take each FFT [symbol, sample], and the factor that undoes its lead [symbol, bin].

    Windows open half a prefix early, so that echoes either side of the frame's timing fit.
    """
    size = layout.fft_size
    lead = np.where(layout.repeats | (layout.prefix_samples > 0), layout.guard_samples // 2, 0)
    ramp = np.exp(2j * np.pi * lead[:, None] * (np.arange(size) - size // 2) / size)
    return (layout.body_starts - lead)[:, None] + np.arange(size), ramp.astype(np.complex64)


def spill_table(lags: np.ndarray, guard_samples: int) -> np.ndarray:
    """[echo's lag, frame's lag]: the harm that an echo does when the frame is timed elsewhere.

    It is little while the echo stays within half a prefix either way, and then rises steeply.
    """
    apart = 2 * (lags[:, None] - lags) / guard_samples
    return np.minimum(0.003 * apart**2 + apart**12, 30).astype(np.float32)


def best_lag(profile: Tensor, floor: Tensor, spill: Tensor) -> Tensor:
    """The index of the lag that spills least of what is above `floor` in profile [..., lag]."""
    floor = torch.minimum(floor, 0.7 * profile.amax(-1))
    return ((profile - floor[..., None]).relu() @ spill).argmin(-1)


def _pilot_pairs(layout: FrameLayout) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Successive elements of one bin on which the streams send the same, up to a factor.

    Returns their flat indices in the band [2, pair], that factor [pair], and the samples between.
    """
    known = layout.known[..., layout.band].astype(complex)
    position, symbol = np.nonzero(known.any(0).T)
    vectors = known[:, symbol, position]
    unit = vectors / np.linalg.norm(vectors, axis=0)
    # Sorting by which streams are active brings together the pilots that take turns on a bin.
    order = np.lexsort([symbol, position, *(vectors != 0)])
    before, after = order[:-1], order[1:]
    overlap = (unit[:, before].conj() * unit[:, after]).sum(0)
    same = (position[before] == position[after]) & (abs(overlap) > 0.999)
    pairs = np.stack([before, after])[:, same]
    times = layout.body_starts[symbol[pairs]]
    return (symbol * known.shape[2] + position)[pairs], overlap[same], times[1] - times[0]


class Demodulator(Tables):
    """Refines each frame's carrier offset on its prefixes and pilots, and takes its FFTs.

    Samples are [time, rx], and `starts` [frame] index them. Offsets [frame] are in subcarriers.

    Attributes:
        span_samples: how much of a frame is read, from its start.
    """

    repeated: Tensor
    opens: Tensor
    bins: Tensor
    ramp: Tensor
    pairs: Tensor
    pair_factor: Tensor
    pair_gap: Tensor
    gaps: Tensor

    def __init__(self, layout: FrameLayout) -> None:
        super().__init__()
        self.fft_size = layout.fft_size
        windows, ramp = fft_windows(layout)
        self.span_samples = int(windows.max()) + 1
        repeated = np.concatenate([np.arange(*run) for run in repeated_runs(layout)])
        pairs, factor, gap = _pilot_pairs(layout)
        gaps, pair_gap = np.unique(gap, return_inverse=True)
        self.keep(
            repeated=repeated[repeated + self.fft_size < self.span_samples],
            opens=windows[:, 0],
            bins=layout.subcarriers % self.fft_size,
            ramp=ramp[:, layout.band],
            pairs=pairs,
            pair_factor=factor.conj().astype(np.complex64),
            pair_gap=pair_gap,
            gaps=(gaps / self.fft_size).astype(np.float32),
        )

    def forward(self, samples: Tensor, starts: Tensor, rough_cfo: Tensor) -> tuple[Tensor, Tensor]:
        """-> grids [frame, rx, symbol, bin] and offsets, given these within half a subcarrier."""
        fraction = self.prefix_correlation(samples, starts).angle().double() / (2 * math.pi)
        return self.transform(samples, starts, fraction + (rough_cfo - fraction).round())

    def prefix_correlation(self, samples: Tensor, starts: Tensor) -> Tensor:
        """[frame]: the coefficient between repeated samples, whose angle gives the offset."""
        index = starts[:, None] + self.repeated
        first, again = samples[index].flatten(1), samples[index + self.fft_size].flatten(1)
        energy = (power(first) + power(again)).sum(1)
        return 2 * torch.linalg.vecdot(first, again) / (energy + 1e-37)

    def transform(
        self,
        samples: Tensor,
        starts: Tensor,
        cfo: Tensor,
        turns: Tensor | None = None,
        numbers: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Grids without the offsets, times `turns` [number, symbol, bin]; and better offsets."""
        size = self.fft_size
        within = spin(-cfo[:, None] / size * torch.arange(size, device=cfo.device))
        bodies = samples.unfold(0, size, 1)[starts[:, None] + self.opens].transpose(1, 2)
        grid = torch.fft.fft(bodies * within[:, None, None], norm="ortho").index_select(
            -1, self.bins
        )
        factor = self.ramp * spin(-cfo[:, None] * self.opens / size)[..., None]
        grid, left = self._trim(
            grid * (factor if turns is None else factor * turns[numbers])[:, None]
        )
        return grid, cfo + left

    def _trim(self, grid: Tensor) -> tuple[Tensor, Tensor]:
        """Take out the offset that pilots many symbols apart still show, and return it too.

        It is too small to have leaked between bins.
        """
        if not len(self.gaps):
            return grid, grid.real.new_zeros(len(grid))
        first, again = grid.flatten(2)[..., self.pairs].unbind(2)
        products = (again * first.conj()).sum(1) * self.pair_factor
        by_gap = products.new_zeros(len(grid), len(self.gaps)).index_add(1, self.pair_gap, products)
        weight = by_gap.abs() * self.gaps
        # The prefixes have had their say, and count as pairs one symbol apart.
        prefix_weight = power(first).sum(1).mean(1) * len(self.repeated) + 1e-37
        left = (
            (weight * by_gap.angle()).sum(1)
            / ((weight * self.gaps).sum(1) + prefix_weight)
            / (2 * math.pi)
        )
        turn = spin(-left[:, None] * self.opens / self.fft_size)
        return grid * turn[:, None, :, None], left
