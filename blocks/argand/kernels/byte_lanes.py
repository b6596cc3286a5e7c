"""A register of 8-bit integers in lockstep, traced as `argand.kernels.lanes` traces floats."""

from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from argand.kernels.target import VECTOR_BYTES

WIDTH = VECTOR_BYTES
VECTOR = ir.VectorType(ir.IntType(8), WIDTH)


@dataclass(frozen=True, eq=False)
class Bytes:
    """`+` and `-` are signed and saturate. The named methods treat their values as unsigned."""

    builder: Any
    value: Any

    @classmethod
    def load(cls, builder: Any, address: Any) -> "Bytes":
        return cls(builder, builder.load(builder.bitcast(address, VECTOR.as_pointer()), align=1))

    def store(self, address: Any) -> None:
        self.builder.store(self.value, self.builder.bitcast(address, VECTOR.as_pointer()), align=1)

    def like(self, number: "Bytes | int") -> "Bytes":
        return (
            number if isinstance(number, Bytes) else Bytes(self.builder, VECTOR([number] * WIDTH))
        )

    def __add__(self, other: "Bytes | int") -> "Bytes":
        return self._call("sadd.sat", other)

    def __sub__(self, other: "Bytes | int") -> "Bytes":
        return self._call("ssub.sat", other)

    def __xor__(self, other: "Bytes") -> "Bytes":
        return Bytes(self.builder, self.builder.xor(self.value, other.value))

    def __rshift__(self, places: int) -> "Bytes":
        return Bytes(self.builder, self.builder.lshr(self.value, self.like(places).value))

    def __abs__(self) -> "Bytes":
        signature = ir.FunctionType(VECTOR, [VECTOR, ir.IntType(1)])
        name = f"llvm.abs.v{WIDTH}i8"
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return Bytes(self.builder, self.builder.call(function, [self.value, cgutils.false_bit]))

    def min(self, other: "Bytes | int") -> "Bytes":
        return self._call("umin", other)

    def max(self, other: "Bytes | int") -> "Bytes":
        return self._call("umax", other)

    def plus(self, other: "Bytes | int") -> "Bytes":
        """The sum, held at 255."""
        return self._call("uadd.sat", other)

    def wrapping_add(self, other: "Bytes | int") -> "Bytes":
        """For a sum that cannot overflow: more of a processor's ports can do this one."""
        return Bytes(self.builder, self.builder.add(self.value, self.like(other).value))

    def wrapping_sub(self, other: "Bytes | int") -> "Bytes":
        """The same, for a difference."""
        return Bytes(self.builder, self.builder.sub(self.value, self.like(other).value))

    def mean(self, other: "Bytes") -> "Bytes":
        """Rounded up."""
        builder, wide = self.builder, ir.VectorType(ir.IntType(16), WIDTH)
        total = builder.add(builder.zext(self.value, wide), builder.zext(other.value, wide))
        half = builder.lshr(builder.add(total, wide([1] * WIDTH)), wide([1] * WIDTH))
        return Bytes(builder, builder.trunc(half, VECTOR))

    def excess_over(self, other: "Bytes | int") -> "Bytes":
        """The difference, or zero if that is negative."""
        return self._call("usub.sat", other)

    def negated_where(self, sign: "Bytes") -> "Bytes":
        negative = self.builder.icmp_signed("<", sign.value, VECTOR(None))
        return Bytes(
            self.builder, self.builder.select(negative, self.builder.neg(self.value), self.value)
        )

    def where_equal(self, other: "Bytes", then: "Bytes", otherwise: "Bytes") -> "Bytes":
        equal = self.builder.icmp_unsigned("==", self.value, other.value)
        return Bytes(self.builder, self.builder.select(equal, then.value, otherwise.value))

    def sign_bits(self) -> Any:
        """A 64-bit integer whose low bits mark the negative lanes."""
        negative = self.builder.icmp_signed("<", self.value, VECTOR(None))
        return self.builder.zext(self.builder.bitcast(negative, ir.IntType(WIDTH)), ir.IntType(64))

    def _call(self, name: str, other: "Bytes | int") -> "Bytes":
        signature, full_name = ir.FunctionType(VECTOR, [VECTOR] * 2), f"llvm.{name}.v{WIDTH}i8"
        function = cgutils.get_or_insert_function(self.builder.module, signature, full_name)
        return Bytes(
            self.builder, self.builder.call(function, [self.value, self.like(other).value])
        )
