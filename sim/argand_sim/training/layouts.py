"""Random frame layouts, so that the estimator's network is tied to no pilot pattern."""

import numpy as np

from argand.waveform import FrameLayout
from argand.waveform.burst import burst_layout


def random_layout(rng: np.random.Generator) -> FrameLayout:
    """Draw a layout of 1 to 4 streams, with burst, NR-like, leading or scattered pilots."""
    streams = int(rng.choice([1, 1, 2, 2, 2, 3, 4]))
    style = rng.choice(["burst", "burst", "slot", "slot", "slot", "leading", "scattered"])
    if style == "burst":
        fft_size = int(rng.choice([64, 128, 128, 256]))
        prefix = fft_size // int(rng.choice([4, 8, 8, 16]))
        return burst_layout(
            streams, fft_size, prefix, int(rng.integers(12, 48)), int(rng.integers(6, 24))
        )

    if style == "slot":
        fft_size, prefix, symbols = 512, 36, 14
        bins = 12 * int(rng.choice([1, 3, 6, 10, 15, 19, 24]))
    else:
        fft_size = int(rng.choice([64, 128]))
        prefix = fft_size // int(rng.choice([4, 8]))
        symbols = int(rng.integers(12, 32))
        bins = 2 * int(fft_size * rng.uniform(0.3, 0.44))
    known = np.zeros((streams, symbols, bins), complex)
    {"slot": _slot_pilots, "leading": _leading_pilots, "scattered": _scattered_pilots}[style](
        known, rng
    )
    known *= np.exp(2j * np.pi * rng.random(known.shape[1:]))
    margin = (fft_size - bins) // 2
    return FrameLayout(
        known=np.pad(known, [(0, 0), (0, 0), (margin, margin)]),
        data=np.pad(~known.any(0), [(0, 0), (margin, margin)]),
        prefix_samples=np.full(symbols, prefix),
    )


def _slot_pilots(known: np.ndarray, rng: np.random.Generator) -> None:
    """One to four symbols of combs or of spaced pairs, shared by cover codes, as in 5G NR."""
    times = [[2], [2, 11], [2, 11], [2, 11], [2, 7, 11], [2, 5, 8, 11]][rng.integers(6)]
    paired = rng.random() < 0.25
    per_comb = 2 if len(known) > 2 else rng.integers(1, 3)
    bins = np.arange(known.shape[-1])
    for stream, grid in enumerate(known):
        comb, code = divmod(stream, per_comb)
        pilot_bins = bins[bins // 2 % 3 == comb] if paired else bins[comb::2]
        grid[np.array(times)[:, None], pilot_bins] = 2**0.5 * (-1) ** (
            code * np.arange(pilot_bins.size)
        )


def _leading_pilots(known: np.ndarray, rng: np.random.Generator) -> None:
    """Whole symbols at the start, from each stream in turn or from all at once, as in Wi-Fi."""
    streams = len(known)
    cover = np.fft.fft(np.eye(streams)) if rng.random() < 0.5 else np.eye(streams)
    cover = cover.repeat(rng.integers(1, 3), 1)
    known[:, : cover.shape[1]] = cover[..., None]


def _scattered_pilots(known: np.ndarray, rng: np.random.Generator) -> None:
    """A diagonal lattice per stream, as in broadcasting."""
    symbol, position = np.indices(known.shape[1:])
    period = max(len(known) + 2, int(rng.choice([6, 8, 12])))
    for stream, grid in enumerate(known):
        grid[(position + symbol * (period // 2 + 1)) % period == stream] = 4 / 3
