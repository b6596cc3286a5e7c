"""The twin of `LinearDetector`."""

from collections.abc import Callable
from functools import cache

import numpy as np

from argand.kernels.lanes import WIDTH, Lanes, helper, kernel, load, local, maximum, splat, store
from argand.kernels.mimo import normal_equations, store_llrs
from argand.phy.detection import MIN_INFORMATION
from argand.waveform import Constellation


@helper
def _sweep(re: Lanes, im: Lanes, size: int, least_pivot: Lanes) -> None:
    """Turn [A; b^H], with A Hermitian, into [-A^-1; (A^-1 b)^H] by sweeping each pivot in turn."""
    for k in range(size):
        inverse = 1 / maximum(re[k * size + k], least_pivot)
        for i in range(size + 1):
            if i != k:
                a = re[max(i, k) * size + min(i, k)] * inverse
                b = (im[i * size + k] if i > k else 0 - im[k * size + i]) * inverse
                for j in range(size):
                    if j <= i and j != k:
                        c = re[max(j, k) * size + min(j, k)]
                        d = im[j * size + k] if j > k else 0 - im[k * size + j]
                        re[i * size + j] = re[i * size + j] - a * c - b * d
                        if j < i:
                            im[i * size + j] = im[i * size + j] - b * c + a * d
        for i in range(size + 1):
            if i != k:
                place = max(i, k) * size + min(i, k)
                re[place], im[place] = re[place] * inverse, im[place] * inverse
        re[k * size + k] = 0 - inverse


@cache
def lmmse_kernel(antennas: int, streams: int, bits: int) -> Callable[..., None]:
    """Compile for one shape. Arrays are as in `argand.phy.detection`, with at least WIDTH elements."""
    room, unit = (streams + 1) * streams, Constellation(bits).unit

    @kernel
    def detect(
        y: np.ndarray,
        h: np.ndarray,
        noise_var: np.ndarray,
        symbols: np.ndarray,
        error_var: np.ndarray,
        llr: np.ndarray,
    ) -> None:
        re, im = local(room), local(room)
        frames, elements = noise_var.shape
        for frame in range(frames):
            for tile in range(0, elements, WIDTH):
                at = min(tile, elements - WIDTH)  # the last tile overlaps the one before it
                noise = load(noise_var, (frame, at))
                normal_equations(y, h, frame, at, antennas, streams, re, im)
                for s in range(streams):
                    re[s * streams + s] += noise
                _sweep(re, im, streams, noise)
                for s in range(streams):
                    information = splat(-1) / (re[s * streams + s] * noise)
                    sinr = maximum(information - 1, MIN_INFORMATION)
                    variance = 1 / sinr
                    gain = information * variance
                    x_re, x_im = (
                        re[streams * streams + s] * gain,
                        0 - im[streams * streams + s] * gain,
                    )
                    store(symbols, (frame, s, at), (x_re, x_im))
                    store(error_var, (frame, s, at), variance)
                    precision = sinr * (2 * unit * unit)
                    store_llrs(llr, frame, s, 0, at, x_re * (1 / unit), precision, bits)
                    store_llrs(llr, frame, s, 1, at, x_im * (1 / unit), precision, bits)

    return detect
