"""Small dense linear algebra for the other kernels."""

from functools import partial
from typing import Any

import numpy as np
from numba import float32, intp
from numba.core import cgutils, types
from numba.extending import intrinsic

from argand.kernels.lanes import VECTOR, WIDTH, Lanes
from argand.kernels.operands import Operand, rolled_range
from argand.kernels.target import nonallocating
from argand.kernels.vectors import across, load, splat, store, times, times_j

PAIRS = WIDTH // 2  # complex numbers in a vector
_ROWS = 4


def as_real(matrix: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """[..., k, n] complex -> [..., part, rows, part, columns], so that [re, im] @ it is [re, im].

    It is padded with zeros.
    """
    *outer, k, n = matrix.shape
    result = np.zeros((*outer, 2, rows, 2, columns), np.float32)
    result[..., 0, :k, 0, :n] = result[..., 1, :k, 1, :n] = matrix.real
    result[..., 0, :k, 1, :n], result[..., 1, :k, 0, :n] = matrix.imag, -matrix.imag
    return result


@intrinsic(prefer_literal=True)
def _tile(_: Any, vectors: Any, out: Any, a: Any, b: Any, step: Any, m: Any, n: Any) -> Any:
    """Fill _ROWS rows by so many vectors of `convolve`'s output, from row m and column n on.

    Its sums just fit AVX2's registers. Left to order and unroll the loop, LLVM would spill them.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        out, a, b = (Operand(context, builder, signature.args[i], values[i]) for i in (1, 2, 3))
        step, m, n = values[4:]
        number = m.type
        last = builder.sub(out.size(0), number(1))
        rows = [builder.add(m, number(row)) for row in range(_ROWS)]
        rows = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in rows]
        offsets = [number(WIDTH * vector) for vector in range(vectors.literal_value)]
        sums = [[cgutils.alloca_once_value(builder, VECTOR(None)) for _ in offsets] for _ in rows]
        with cgutils.for_range(builder, a.size(0)) as taps:
            first = builder.add(n, builder.mul(taps.index, step))
            with rolled_range(builder, a.size(2)) as k:
                inputs = [b.load(k, builder.add(first, offset)) for offset in offsets]
                for row, cells in zip(rows, sums, strict=True):
                    weight = a.everywhere(taps.index, row, k)
                    for cell, value in zip(cells, inputs, strict=True):
                        total = Lanes(builder, builder.load(cell)) + weight * value
                        builder.store(total.value, cell)
        for row, cells in zip(rows, sums, strict=True):
            for cell, offset in zip(cells, offsets, strict=True):
                out.store(Lanes(builder, builder.load(cell)), row, builder.add(n, offset))

    return types.void(vectors, out, a, b, types.intp, types.intp, types.intp), emit


@partial(nonallocating, signature=(float32[:, :], float32[:, :, :], float32[:, :], intp))
def convolve(out: np.ndarray, a: np.ndarray, b: np.ndarray, step: int) -> None:
    """out[m, n] = the sum over t and k of a[t, m, k] b[k, n + t step]; with one t, a product.

    The rows of `out` and `b` are contiguous, and those of `out` whole vectors.
    """
    rows, columns = out.shape
    n = 0
    while n + WIDTH <= columns:
        left = (columns - n) // WIDTH
        vectors = 2 if left == 4 else min(left, 3)  # one alone has too few sums to hide latency
        for m in range(0, rows, _ROWS):
            if vectors == 3:
                _tile(3, out, a, b, step, m, n)
            elif vectors == 2:
                _tile(2, out, a, b, step, m, n)
            else:
                _tile(1, out, a, b, step, m, n)
        n += vectors * WIDTH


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
    whole, squares, others = len(row) // WIDTH * WIDTH, splat(0), splat(0)
    for n in range(0, whole, WIDTH):  # two sums, so that neither waits for the other
        squares += load(row, n) * load(row, n)
        others += load(row, n + PAIRS) * load(row, n + PAIRS)
    total = across(squares + others)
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
