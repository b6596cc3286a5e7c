"""From the samples of found frames to grids, with carrier offset and drift taken out."""

import math

import numpy as np
import torch
from torch import Tensor

from argand.nn import power
from argand.phy.ofdm.offsets import MAX_DRIFT_PPM, PilotOffsets
from argand.phy.tables import Tables
from argand.waveform import FrameLayout

_LEAKY_SUBCARRIERS = 0.008  # a bin that drift moves by this much leaks -37 dB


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
    """The index of the frame timing at which the echoes in profile [..., lag] do least harm.

    Only power above floor [...] counts. `spill` comes from `spill_table`.
    """
    floor = torch.minimum(floor, 0.7 * profile.amax(-1))
    return ((profile - floor[..., None]).relu() @ spill).argmin(-1)


class Demodulator(Tables):
    """Refines each frame's carrier offset on its prefixes and pilots, and takes its FFTs.

    Samples are [time, rx], and `starts` [frame] index them. Offsets [frame] are in subcarriers.

    Attributes:
        span_samples: how much of a frame is read, from its start.
    """

    repeated: Tensor
    opens: Tensor
    ramp: Tensor
    subcarriers: Tensor
    times: Tensor

    def __init__(self, layout: FrameLayout) -> None:
        super().__init__()
        self.fft_size = layout.fft_size
        windows, ramp = fft_windows(layout)
        self.span_samples = int(windows.max()) + 1
        repeated = np.concatenate([np.arange(*run) for run in repeated_runs(layout)])
        repeated = repeated[repeated + self.fft_size < self.span_samples]
        self.offsets = PilotOffsets(layout, len(repeated))
        self.leaky_ppm = 1e6 * _LEAKY_SUBCARRIERS / max(1, abs(layout.subcarriers).max())
        self.keep(
            repeated=repeated,
            opens=windows[:, 0],
            subcarriers=layout.subcarriers,
            times=(windows[:, 0] - windows[:, 0].mean()) / self.fft_size,
            ramp=ramp[:, layout.band],
        )

    def forward(self, samples: Tensor, starts: Tensor, rough_cfo: Tensor) -> tuple[Tensor, Tensor]:
        """Returns grids [frame, rx, symbol, bin] and their carrier offsets.

        `rough_cfo` must be right to within half a subcarrier.
        """
        fraction = self.prefix_correlation(samples, starts).angle().double() / (2 * math.pi)
        return self.transform(samples, starts, fraction + (rough_cfo - fraction).round())

    def prefix_correlation(self, samples: Tensor, starts: Tensor) -> Tensor:
        """The complex correlation coefficient [frame] of the prefixes with their copies.

        Its angle is 2 pi times the carrier offset (van de Beek, Sandell and Borjesson, 1997).
        """
        index = starts[:, None] + self.repeated
        first, again = samples[index].flatten(1), samples[index + self.fft_size].flatten(1)
        energy = (power(first) + power(again)).sum(1)
        return 2 * torch.linalg.vecdot(first, again) / (energy + 1e-37)

    def transform(
        self,
        samples: Tensor,
        starts: Tensor,
        cfo: Tensor,
        rotations: Tensor | None = None,
        numbers: Tensor | None = None,
        usual_ppm: float = 0.0,
    ) -> tuple[Tensor, Tensor]:
        """Like `forward`, for offsets `cfo` that need only the pilots' correction.

        Each grid is multiplied by the one of `rotations` [number, symbol, bin] that `numbers`
        [frame] picks. Clock drift is taken out too. It is `usual_ppm` if the pilots cannot tell.
        """
        size = self.fft_size
        inside = torch.arange(size, device=cfo.device) / size
        bodies = samples.unfold(0, size, 1)[starts[:, None] + self.opens].transpose(1, 2)
        bodies = bodies * spin(-cfo[:, None] * inside)[:, None, None]
        factor = self.ramp * spin(-cfo[:, None] * self.opens / size)[..., None]
        factor = (factor if rotations is None else factor * rotations[numbers])[:, None]

        def spectra(values: Tensor) -> Tensor:
            return torch.fft.fft(values, norm="ortho")[..., self.subcarriers] * factor

        grid = spectra(bodies)
        left, drift_ppm = self.offsets(grid, usual_ppm)
        moved = 1e-6 * drift_ppm[:, None, None] * self.subcarriers  # in subcarriers
        if self.leaky_ppm < MAX_DRIFT_PPM:  # the DFT at the moved bins, to first order
            notable = (moved * (drift_ppm.abs() > self.leaky_ppm)[:, None, None]).float()
            grid = grid - 2j * math.pi * notable[:, None] * spectra(bodies * (inside - 0.5))
        # What is left of the offset is too small to have leaked between bins.
        cycles = moved * self.times[:, None] + (left[:, None] * self.opens / size)[..., None]
        return grid * spin(-cycles)[:, None], cfo + left


class SampleLossCheck(Tables):
    """Detects samples lost within a frame, after which its last prefix no longer matches its copy.

    It stands in for a CRC on waveforms that have none. Frames too noisy to tell pass.
    """

    halves: Tensor

    def __init__(self, layout: FrameLayout) -> None:
        super().__init__()
        self.fft_size = layout.fft_size
        guard = layout.guard_samples
        # Of each prefix, the half whose copy lies within an FFT window.
        self.keep(halves=repeated_runs(layout)[:, 1:] + np.arange(-guard, -(guard // 2)))

    def forward(self, samples: Tensor, starts: Tensor) -> Tensor:
        """Whether each frame is whole [frame], for samples [time, rx] that `starts` index."""
        index = starts[:, None, None] + self.halves
        first, again = samples[index].flatten(2), samples[index + self.fft_size].flatten(2)
        energies = torch.stack([power(first), power(again)]).sum(3)
        product = torch.linalg.vecdot(first, again)
        energy = energies.mean(0)
        early = product[:, :3].sum(1)
        usual = energy.mean(1) + 1e-37
        noise = 1 - early.abs() / (energy[:, :3].sum(1) + 1e-37)
        misfit = (energy[:, -1] - (product[:, -1] * early.sgn().conj()).real) / usual
        silent = energies[..., -1].amin(0) / usual < (2 * noise).clamp(0.02, 0.1)
        return ~silent & (misfit < 0.35 + 8 * noise)
