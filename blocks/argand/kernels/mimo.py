"""Pieces that the detector kernels share. Matrices are row-major, and only lower triangles are used."""

import numpy as np

from argand.kernels.lanes import Lanes, absolute, helper, load, maximum, minimum, splat, store


@helper
def normal_equations(
    y: np.ndarray,
    h: np.ndarray,
    frame: int,
    at: int,
    antennas: int,
    streams: int,
    re: Lanes,
    im: Lanes,
) -> None:
    """Fill `re` and `im` with [H y]^H H: the Gram matrix, and below it the conjugate of H^H y."""
    for i in range((streams + 1) * streams):
        re[i] = im[i] = splat(0)
    for antenna in range(antennas):
        y_re, y_im = load(y, (frame, antenna, at))
        for j in range(streams):
            c, d = load(h, (frame, antenna, j, at))
            for i in range(streams):
                if i >= j:
                    a, b = load(h, (frame, antenna, i, at))
                    re[i * streams + j] = re[i * streams + j] + a * c + b * d
                    if i > j:
                        im[i * streams + j] = im[i * streams + j] + a * d - b * c
            last = streams * streams + j
            re[last] = re[last] + y_re * c + y_im * d
            im[last] = im[last] + y_re * d - y_im * c


@helper
def store_llrs(
    llr: np.ndarray,
    frame: int,
    stream: int,
    axis: int,
    at: int,
    amplitude: Lanes,
    precision: Lanes,
    bits: int,
) -> None:
    """The twin of `max_log_llr`, for one axis."""
    for depth in range(bits // 2):
        half = 1 << (bits // 2 - 1 - depth)
        distance = amplitude * half
        for level in range(1, half):
            distance -= minimum(maximum(amplitude, -2 * level), 2 * level)
        store(llr, (frame, stream, 2 * depth + axis, at), 2 * precision * distance)
        amplitude = half - absolute(amplitude)
