"""The normal equations of y = H x + n, which hold all that a detector needs of y and H."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from argand.kernels.lanes import Complex, Lanes
from argand.kernels.traced.site import Array, Site


class Equations(NamedTuple):
    """The lower triangle of H^H H, and H^H y."""

    gram: list[list[Complex]]
    matched: list[Complex]

    def packed(self) -> Iterator[tuple[tuple[int, int], Lanes]]:
        """Their real numbers, with places in an array [stream, stream + 2].

        The square has real parts on and below its diagonal, and imaginary parts mirrored above.
        """
        streams = len(self.matched)
        for i, row in enumerate(self.gram):
            for j, value in enumerate(row):
                yield (i, j), value.re
                if j < i:
                    yield (j, i), value.im
            yield (i, streams), self.matched[i].re
            yield (i, streams + 1), self.matched[i].im

    def scaled(self, factor: Lanes) -> "Equations":
        """Both sides times a real number."""
        gram = [[value.scaled(factor) for value in row] for row in self.gram]
        return Equations(gram, [value.scaled(factor) for value in self.matched])

    def times(self, factors: list[Complex]) -> "Equations":
        """Those of the channel H diag(factors)."""
        gram = []
        for i, row in enumerate(self.gram):
            left = factors[i].conj()
            gram.append([left * row[j] * factors[j] for j in range(i)])
            gram[i].append(row[i].scaled(left.power()))
        matched = [factor.conj() * self.matched[i] for i, factor in enumerate(factors)]
        return Equations(gram, matched)


def unpack(site: Site, array: Array, streams: int, *outer: Any) -> Equations:
    """From array[*outer], which is laid out as `Equations.packed` says."""

    def entry(i: int, j: int) -> Complex:
        return Complex(
            array[*outer, i, j, :], array[*outer, j, i, :] if j < i else site.constant(0)
        )

    return Equations(
        [[entry(i, j) for j in range(i + 1)] for i in range(streams)],
        [Complex(*(array[*outer, i, streams + n, :] for n in (0, 1))) for i in range(streams)],
    )


class EquationSums:
    """Adds the equations up, antenna by antenna."""

    def __init__(self, site: Site, streams: int) -> None:
        self._site, self._streams = site, streams
        self._sums = site.local(streams, streams + 2)

    def add(self, y: Complex, h: list[Complex]) -> None:
        """One antenna's received value, and its channel from each stream."""
        sums = self.total()
        for i, row in enumerate(sums.gram):
            sums.matched[i] = sums.matched[i].plus_product(h[i].conj(), y)
            row[:i] = [row[j].plus_product(h[i].conj(), h[j]) for j in range(i)]
            row[i] = Complex(h[i].power(row[i].re), row[i].im)
        for place, value in sums.packed():
            self._sums[*place, :] = value

    def total(self) -> Equations:
        """Of the antennas so far."""
        return unpack(self._site, self._sums, self._streams)


class DetectorArrays(NamedTuple):
    """What a detector works on: a `Detection` and its prior, in their shapes, and the following.

    Attributes:
        equations: [frame, stream, stream + 2, element], as `Equations.packed` lays them out.
        bits, unit: [stream]; those of each one's constellation.
        llr: bits past a stream's own are not written.
    """

    equations: Any
    prior: Any
    bits: Any
    unit: Any
    weights: Any
    symbols: Any
    error_var: Any
    llr: Any
