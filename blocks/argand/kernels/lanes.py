"""Arithmetic that writes machine code: plain Python on `Lanes` leaves vector instructions behind.

A kernel is a Python function that solves one small problem. It is run once, at compile time, on
values that each stand for a register of floats, one per independent problem. Its loops and lists
vanish, and what remains is straight-line code.
"""

import math
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from argand.kernels.target import PERMUTE, VECTOR_BYTES
from argand.phy.detection.soft_bits import MIN_LOG_WEIGHT

WIDTH = VECTOR_BYTES // 4
INT = ir.IntType(32)
VECTOR, INTS = ir.VectorType(ir.FloatType(), WIDTH), ir.VectorType(INT, WIDTH)
EXP_LIMIT = -MIN_LOG_WEIGHT
_FUSE = ("contract", "nsz")


@dataclass(frozen=True, eq=False)
class Lanes:
    """WIDTH floats. Plain numbers mix in, and adding 0 or multiplying by 1 costs nothing."""

    builder: Any
    value: Any

    def __add__(self, other: "Lanes | float") -> "Lanes":
        return self if other == 0 else self._apply("fadd", other)

    def __sub__(self, other: "Lanes | float") -> "Lanes":
        return self if other == 0 else self._apply("fsub", other)

    def __mul__(self, other: "Lanes | float") -> "Lanes":
        return self if other == 1 else self._apply("fmul", other)

    def __truediv__(self, other: "Lanes | float") -> "Lanes":
        return self._apply("fdiv", other) if isinstance(other, Lanes) else self * (1 / other)

    def __rsub__(self, other: float) -> "Lanes":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Lanes":
        return self.like(other) / self

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Lanes":
        return Lanes(self.builder, self.builder.fneg(self.value, flags=_FUSE))

    def __abs__(self) -> "Lanes":
        return self._call("fabs")

    @classmethod
    def everywhere(cls, builder: Any, number: Any) -> "Lanes":
        """One LLVM float in every lane."""
        first = builder.insert_element(VECTOR(None), number, INT(0))
        return cls(builder, builder.shuffle_vector(first, first, INTS(None)))

    def like(self, number: "Lanes | float") -> "Lanes":
        """A number in every lane."""
        if isinstance(number, Lanes):
            return number
        return Lanes(self.builder, VECTOR([float(number)] * WIDTH))

    def at_least(self, bound: "Lanes | float") -> "Lanes":
        """The greater of the two. NaN gives the bound."""
        return self._choose(">", bound)

    def at_most(self, bound: "Lanes | float") -> "Lanes":
        """The lesser of the two. NaN gives the bound."""
        return self._choose("<", bound)

    def sqrt(self) -> "Lanes":
        return self._call("sqrt")

    def exp(self) -> "Lanes":
        """e^x to 4e-6 of its value. x is held within EXP_LIMIT, as denormals are very slow."""
        x = self.at_least(-EXP_LIMIT).at_most(EXP_LIMIT)
        whole = (x * (1 / math.log(2)))._call("rint")
        rest, series = x - whole * math.log(2), self.like(1 / 120)
        for order in (4, 3, 2, 1, 0):
            series = series * rest + 1 / math.factorial(order)
        builder = self.builder
        exponent = builder.shl(builder.fptosi(whole.value, INTS), INTS([23] * WIDTH))
        scaled = builder.add(builder.bitcast(series.value, INTS), exponent)
        return Lanes(builder, builder.bitcast(scaled, VECTOR))

    def log(self) -> "Lanes":
        """The natural logarithm to 3e-6, of a positive normal number."""
        builder = self.builder
        bits = builder.bitcast(self.value, INTS)
        # Take out the power of two that leaves a number between 0.71 and 1.41.
        whole = builder.ashr(builder.sub(bits, INTS([0x3F3504F3] * WIDTH)), INTS([23] * WIDTH))
        bits = builder.sub(bits, builder.shl(whole, INTS([23] * WIDTH)))
        rest = Lanes(builder, builder.bitcast(bits, VECTOR))
        ratio = (rest - 1) / (rest + 1)
        series = ratio * (2 + ratio * ratio * (2 / 3 + ratio * ratio * (2 / 5)))
        return series + Lanes(builder, builder.sitofp(whole, VECTOR)) * math.log(2)

    def permuted(self, order: Any) -> "Lanes":
        """Lane n becomes lane order[n] % WIDTH, for integers that are known only at run time."""
        builder, result = self.builder, VECTOR(None)
        if PERMUTE:
            signature = ir.FunctionType(VECTOR, [VECTOR, INTS])
            function = cgutils.get_or_insert_function(builder.module, signature, PERMUTE)
            return Lanes(builder, builder.call(function, [self.value, order]))
        order = builder.and_(order, INTS([WIDTH - 1] * WIDTH))
        for lane in map(INT, range(WIDTH)):
            picked = builder.extract_element(self.value, builder.extract_element(order, lane))
            result = builder.insert_element(result, picked, lane)
        return Lanes(builder, result)

    # These take the lanes as complex numbers, with real and imaginary parts in turn.

    def times_j(self) -> "Lanes":
        """Its signs are a factor, so that they fuse with an addition that follows."""
        return self._swapped() * Lanes(self.builder, VECTOR([-1.0, 1.0] * (WIDTH // 2)))

    def times(self, other: "Lanes") -> "Lanes":
        """The complex product."""
        reals, imags = (
            other._shuffle([lane & ~1 | part for lane in range(WIDTH)], other) for part in (0, 1)
        )
        return self.rotated(reals, imags)

    def rotated(self, re: "Lanes", im: "Lanes") -> "Lanes":
        """Times re + j im, each of which fills both lanes of a number."""
        plain, crossed = self * re, self._swapped() * im
        order = [lane + lane % 2 * WIDTH for lane in range(WIDTH)]
        return (plain - crossed)._shuffle(order, plain + crossed)  # one instruction on x86

    def _swapped(self) -> "Lanes":
        return self._shuffle([lane ^ 1 for lane in range(WIDTH)], self)

    def weave(self, other: "Lanes") -> list["Lanes"]:
        """The numbers of both, in turn."""
        order = [n // 4 * 2 + n % 2 + n // 2 % 2 * WIDTH for n in range(2 * WIDTH)]
        return [self._shuffle(half, other) for half in (order[:WIDTH], order[WIDTH:])]

    def _shuffle(self, order: list[int], other: "Lanes") -> "Lanes":
        return Lanes(
            self.builder, self.builder.shuffle_vector(self.value, other.value, INTS(order))
        )

    def _apply(self, instruction: str, other: "Lanes | float") -> "Lanes":
        emit = getattr(self.builder, instruction)
        return Lanes(self.builder, emit(self.value, self.like(other).value, flags=_FUSE))

    def _choose(self, comparison: str, other: "Lanes | float") -> "Lanes":
        bound = self.like(other).value
        keep = self.builder.fcmp_ordered(comparison, self.value, bound)
        return Lanes(self.builder, self.builder.select(keep, self.value, bound))

    def _call(self, name: str) -> "Lanes":
        signature, full_name = ir.FunctionType(VECTOR, [VECTOR]), f"llvm.{name}.v{WIDTH}f32"
        function = cgutils.get_or_insert_function(self.builder.module, signature, full_name)
        return Lanes(self.builder, self.builder.call(function, [self.value]))


@dataclass(frozen=True)
class Complex:
    """A complex number in each lane."""

    re: Lanes
    im: Lanes

    @classmethod
    def load(cls, builder: Any, address: Any) -> "Complex":
        """From two vectors in memory that hold real and imaginary parts in turn."""
        halves = (builder.load(builder.gep(address, [INT(half)]), align=4) for half in (0, 1))
        return cls.unwoven(*(Lanes(builder, half) for half in halves))

    def store(self, address: Any) -> None:
        """The reverse of `load`."""
        builder = self.re.builder
        for half, vector in enumerate(self.woven()):
            builder.store(vector.value, builder.gep(address, [INT(half)]), align=4)

    @classmethod
    def unwoven(cls, first: Lanes, second: Lanes) -> "Complex":
        """From two vectors that hold real and imaginary parts in turn."""
        return cls(*(first._shuffle([*range(part, 2 * WIDTH, 2)], second) for part in (0, 1)))

    def woven(self) -> list[Lanes]:
        """The reverse of `unwoven`."""
        order = [lane // 2 + lane % 2 * WIDTH for lane in range(2 * WIDTH)]
        return [self.re._shuffle(half, self.im) for half in (order[:WIDTH], order[WIDTH:])]

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.re + other.re, self.im + other.im)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.re - other.re, self.im - other.im)

    def __neg__(self) -> "Complex":
        return Complex(-self.re, -self.im)

    def __mul__(self, other: "Complex") -> "Complex":
        re = self.re * other.re - self.im * other.im
        return Complex(re, self.re * other.im + self.im * other.re)

    def conj(self) -> "Complex":
        return Complex(self.re, -self.im)

    def power(self, start: Lanes | float = 0) -> Lanes:
        """start + |self|^2"""
        return start + self.re * self.re + self.im * self.im

    def scaled(self, factor: Lanes | float) -> "Complex":
        """Times a real number."""
        return Complex(self.re * factor, self.im * factor)

    def plus_product(self, a: "Complex", b: "Complex") -> "Complex":
        """self + a b, grouped so that it becomes four fused multiply-adds."""
        return Complex(self.re + a.re * b.re - a.im * b.im, self.im + a.re * b.im + a.im * b.re)


def total(terms: Any, start: Lanes | float = 0) -> Lanes:
    """`sum`, for at least one `Lanes`."""
    return sum(terms, start)  # type: ignore[return-value]


def dot(left: list[Complex], right: list[Complex]) -> Complex:
    """The sum of products, with no conjugate."""
    result = left[0] * right[0]
    for a, b in zip(left[1:], right[1:], strict=True):
        result = result.plus_product(a, b)
    return result


def blend(values: list[Complex], weights: list[Lanes]) -> Complex:
    """The sum of the values times real weights."""
    terms = [value.scaled(weight) for value, weight in zip(values, weights, strict=True)]
    return sum(terms[1:], terms[0])
