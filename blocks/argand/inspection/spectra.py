"""What can be told of a signal without knowing its waveform. Samples are [time, antenna]."""

import numpy as np
from scipy import fft, ndimage

from argand.waveform.layout import MAX_FFT_SIZE

_SHORTEST_FFT = 16


def power_spectrum(samples: np.ndarray, size: int) -> np.ndarray:
    """Power per bin [antenna, bin], averaged over Hann-windowed pieces of `size` samples.

    Bins rise from -size / 2, and add up to the signal's power. It needs at least `size` samples.
    """
    pieces = samples[: len(samples) // size * size].T.reshape(samples.shape[1], -1, size)
    window = np.hanning(size + 2)[1:-1]
    spectra = abs(fft.fft(pieces * window)) ** 2 / (size * (window**2).sum())
    return fft.fftshift(spectra.mean(1), -1)


def without_tones(samples: np.ndarray) -> np.ndarray:
    """Suppress tones by capping each bin of one long FFT at 12 times the local geometric mean.

    The result is shorter by a sixteenth at each end.
    """
    spectrum = fft.fft(samples, axis=0)
    power = abs(spectrum).astype(float) ** 2 + 1e-300
    usual = np.exp(ndimage.uniform_filter1d(np.log(power), 1 + len(power) // 64, 0, mode="wrap"))
    clean = fft.ifft(spectrum * np.sqrt(np.minimum(1, 12 * usual / power)), axis=0)
    return clean[len(clean) // 16 : -len(clean) // 16]  # a tone still rings at the ends


def ofdm_size(samples: np.ndarray) -> int | None:
    """Estimate an OFDM signal's FFT size, or give None if there seems to be no such signal.

    Cyclic prefixes put a peak in the autocorrelation at a lag of one FFT.
    """
    lags = fft.ifft((abs(fft.fft(samples, axis=0)) ** 2).sum(1))
    likeness = abs(lags[: min(MAX_FFT_SIZE + 9, len(lags) // 2)]) ** 2
    around = ndimage.median_filter(likeness, 65) + np.median(likeness) + 1e-300
    peaks = likeness * (likeness > 15 * around) * (likeness == ndimage.maximum_filter(likeness, 17))
    peaks[:_SHORTEST_FFT] = 0
    strong = np.flatnonzero(peaks > 0.2 * peaks.max())
    if not len(strong):
        return None
    # Pilots on a comb repeat within their symbol too.
    return int(max(lag for lag in strong if abs(lag / strong[0] - np.arange(1, 7)).min() < 0.05))


def is_noise(samples: np.ndarray) -> bool:
    """Whether the power is steady, and the spectrum flat but for a radio's filter at its edges."""
    levels = (abs(samples[: len(samples) // 256 * 256]) ** 2).reshape(len(samples) // 256, -1)
    middle = power_spectrum(samples, 64).mean(0)[10:-10]
    low, high = np.quantile(levels.mean(1), [0.05, 0.99])
    return bool(high < 2 * low and np.quantile(middle, 0.9) < 3 * np.quantile(middle, 0.1))


def band_centre(samples: np.ndarray, share: float) -> float:
    """The centre, in cycles per sample, of the strongest band `share` of the sample rate wide."""
    level = np.log(power_spectrum(samples, 1024).sum(0) + 1e-300)
    box = ndimage.uniform_filter1d(level, max(1, round(1024 * share)), mode="wrap")
    return float(box.argmax() / 1024 - 0.5)
