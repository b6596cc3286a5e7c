"""Small dense linear algebra for the other kernels."""

from functools import partial

import numpy as np
from numba import float32, intp

from argand.kernels.lanes import WIDTH
from argand.kernels.target import nonallocating
from argand.kernels.vectors import across, load, splat, store, times, times_j

PAIRS = WIDTH // 2  # complex numbers in a vector


def as_real(matrix: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """[..., k, n] complex -> [..., part, rows, part, columns], so that [re, im] @ it is [re, im].

    It is padded with zeros.
    """
    *outer, k, n = matrix.shape
    result = np.zeros((*outer, 2, rows, 2, columns), np.float32)
    result[..., 0, :k, 0, :n] = result[..., 1, :k, 1, :n] = matrix.real
    result[..., 0, :k, 1, :n], result[..., 1, :k, 0, :n] = matrix.imag, -matrix.imag
    return result


@partial(nonallocating, signature=(float32[:, :], float32[:, :, :], float32[:, :], intp))
def convolve(out: np.ndarray, a: np.ndarray, b: np.ndarray, step: int) -> None:
    """out[m, n] = the sum over t and k of a[t, m, k] b[k, n + t step]; with one t, a product.

    The rows of `out` are whole vectors. Four of them by three vectors stay in registers.
    """
    rows, columns = out.shape
    whole, last = columns // (3 * WIDTH) * (3 * WIDTH), columns - WIDTH
    for m0 in range(0, rows, 4):
        m1, m2, m3 = min(m0 + 1, rows - 1), min(m0 + 2, rows - 1), min(m0 + 3, rows - 1)
        for n in range(0, whole, 3 * WIDTH):
            p0 = p1 = p2 = p3 = q0 = q1 = q2 = q3 = r0 = r1 = r2 = r3 = splat(0)
            for t in range(len(a)):
                at = n + t * step
                for k in range(np.uintp(a.shape[2])):
                    p, q, r = load(b, k, at), load(b, k, at + WIDTH), load(b, k, at + 2 * WIDTH)
                    w0, w1, w2, w3 = a[t, m0, k], a[t, m1, k], a[t, m2, k], a[t, m3, k]
                    p0, p1, p2, p3 = p0 + w0 * p, p1 + w1 * p, p2 + w2 * p, p3 + w3 * p
                    q0, q1, q2, q3 = q0 + w0 * q, q1 + w1 * q, q2 + w2 * q, q3 + w3 * q
                    r0, r1, r2, r3 = r0 + w0 * r, r1 + w1 * r, r2 + w2 * r, r3 + w3 * r
            tile = (m0 + 0, p0, q0, r0), (m1, p1, q1, r1), (m2, p2, q2, r2), (m3, p3, q3, r3)
            for m, p, q, r in tile:
                store(p, out, m, n)
                store(q, out, m, n + WIDTH)
                store(r, out, m, n + 2 * WIDTH)
        if whole < columns:  # two vectors, or one twice over
            p0 = p1 = p2 = p3 = q0 = q1 = q2 = q3 = splat(0)
            for t in range(len(a)):
                for k in range(np.uintp(a.shape[2])):
                    p, q = load(b, k, whole + t * step), load(b, k, last + t * step)
                    w0, w1, w2, w3 = a[t, m0, k], a[t, m1, k], a[t, m2, k], a[t, m3, k]
                    p0, p1, p2, p3 = p0 + w0 * p, p1 + w1 * p, p2 + w2 * p, p3 + w3 * p
                    q0, q1, q2, q3 = q0 + w0 * q, q1 + w1 * q, q2 + w2 * q, q3 + w3 * q
            for m, p, q in ((m0 + 0, p0, q0), (m1, p1, q1), (m2, p2, q2), (m3, p3, q3)):
                store(p, out, m, whole)
                store(q, out, m, last)


@nonallocating
def ranked(values: np.ndarray, rank: int) -> float:
    """The rank-th smallest of a few values. Numba takes seconds to compile a sort."""
    best = np.inf
    for value in values:
        if value < best:
            count = 0
            for n in range(len(values)):
                count += values[n] <= value
            best = value if count >= rank else best
    return best


@nonallocating
def multiply(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """Complex rows, over the length of `out`."""
    whole = len(out) // PAIRS * PAIRS
    for n in range(0, whole, PAIRS):
        store(times(load(a, n), load(b, n)), out, n)
    for n in range(whole, len(out)):
        out[n] = a[n] * b[n]


@nonallocating
def energy(row: np.ndarray) -> float:
    """The sum of |row|^2."""
    whole, squares = len(row) // PAIRS * PAIRS, splat(0)
    for n in range(0, whole, PAIRS):
        squares += load(row, n) * load(row, n)
    total = across(squares)
    for n in range(whole, len(row)):
        total += row[n].real * row[n].real + row[n].imag * row[n].imag
    return total


@nonallocating
def inner(a: np.ndarray, b: np.ndarray) -> complex:
    """The sum of conj(a) b."""
    whole, re, im = len(a) // PAIRS * PAIRS, splat(0), splat(0)
    for n in range(0, whole, PAIRS):
        re, im = re + load(a, n) * load(b, n), im + times_j(load(a, n)) * load(b, n)
    total = complex(across(re), across(im))
    for n in range(whole, len(a)):
        total += a[n].conjugate() * b[n]
    return total
