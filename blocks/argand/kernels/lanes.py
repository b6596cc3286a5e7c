"""Arithmetic that writes machine code: plain Python on `Lanes` leaves vector instructions behind.

A kernel is a Python function that solves one small problem. It is run once, at compile time, on
values that each stand for a register of floats, one per independent problem. Its loops and lists
vanish, and what remains is straight-line code.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from argand.kernels.target import VECTOR_BYTES
from argand.phy.detection.ep import MIN_LOG_WEIGHT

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
        return self._choose(">", bound)

    def at_most(self, bound: "Lanes | float") -> "Lanes":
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

    def repeat(
        self, count: int, step: Callable[[Any, list["Lanes"]], list["Lanes"]], state: list["Lanes"]
    ) -> list["Lanes"]:
        """A real loop, state = step(index, state), where unrolling would overflow the cache."""
        builder = self.builder
        cells = [cgutils.alloca_once(builder, VECTOR) for _ in state]

        def write(values: list[Lanes]) -> None:
            for cell, value in zip(cells, values, strict=True):
                builder.store(value.value, cell)

        write(state)
        with cgutils.for_range(builder, cgutils.intp_t(count)) as loop:
            write(step(loop.index, [Lanes(builder, builder.load(cell)) for cell in cells]))
        return [Lanes(builder, builder.load(cell)) for cell in cells]

    # These take the lanes as complex numbers, with real and imaginary parts in turn.

    def times_j(self) -> "Lanes":
        order = [WIDTH + lane + 1 if lane % 2 == 0 else lane - 1 for lane in range(WIDTH)]
        return self._shuffle(order, -self)

    def times(self, other: "Lanes") -> "Lanes":
        reals, imags = (
            other._shuffle([lane & ~1 | part for lane in range(WIDTH)], other) for part in (0, 1)
        )
        return self * reals + self.times_j() * imags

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
    re: Lanes
    im: Lanes

    def conj(self) -> "Complex":
        return Complex(self.re, -self.im)

    def scaled(self, factor: Lanes | float) -> "Complex":
        return Complex(self.re * factor, self.im * factor)

    def plus_product(self, a: "Complex", b: "Complex") -> "Complex":
        """self + a b, grouped so that it becomes four fused multiply-adds."""
        return Complex(self.re + a.re * b.re - a.im * b.im, self.im + a.re * b.im + a.im * b.re)


def total(terms: Any, start: Lanes | float = 0) -> Lanes:
    """`sum`, for at least one `Lanes`."""
    return sum(terms, start)  # type: ignore[return-value]


def dot(left: list[Complex], right: list[Complex]) -> Complex:
    """The sum of products, with no conjugate."""
    zero = left[0].re.like(0)
    result = Complex(zero, zero)
    for a, b in zip(left, right, strict=True):
        result = result.plus_product(a, b)
    return result
