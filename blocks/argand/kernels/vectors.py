"""`Lanes` as a type in ordinary Numba functions, for kernels whose loops cannot be unrolled.

A vector is WIDTH floats from the last axis of a float32 array, which must be contiguous there.
Arithmetic mixes vectors and numbers. Nothing checks bounds.
"""

import ctypes
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import StarArgTuple, UniTuple
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from argand.kernels.lanes import INT, INTS, VECTOR, WIDTH, Complex, Lanes
from argand.kernels.operands import Operand
from argand.kernels.target import VECTOR_BYTES


def padded(count: Any) -> Any:
    """A count, or an array of them, rounded up to whole vectors."""
    return -(-count // WIDTH) * WIDTH


def table(values: Any, pad: bool = False) -> np.ndarray:
    """A tensor or array as float32 for a kernel; with `pad`, its rows end on whole vectors."""
    array = np.asarray(values)
    length = array.shape[-1]
    result = zeros(np.float32, *array.shape[:-1], padded(length) if pad else length)
    result[..., :length] = array
    return result


def _on_whole_vectors(make: Callable[..., np.ndarray], dtype: type, shape: tuple) -> np.ndarray:
    memory = make(math.prod(shape) * np.dtype(dtype).itemsize + 2 * VECTOR_BYTES, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))  # quicker than NumPy's way
    return np.ndarray(shape, dtype, memory, -address % VECTOR_BYTES)


def zeros(dtype: type, *shape: int) -> np.ndarray:
    """A new array that starts on a whole vector, and has one to spare after its end."""
    return _on_whole_vectors(np.zeros, dtype, shape)


def uninitialised(dtype: type, *shape: int) -> np.ndarray:
    """As `zeros`, but holding whatever the memory did."""
    return _on_whole_vectors(np.empty, dtype, shape)


def aligned(array: np.ndarray) -> np.ndarray:
    """A copy that starts on a whole vector. Loads that straddle cache lines take twice as long."""
    copy = zeros(array.dtype.type, *array.shape)
    copy[...] = array
    return copy


class _VectorType(types.Type):
    pass


_vector = _VectorType("vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, VECTOR))


def _lanes(context: Any, builder: Any, kind: Any, value: Any) -> Lanes:
    if kind == _vector:
        return Lanes(builder, value)
    return Lanes.everywhere(builder, context.cast(builder, value, kind, types.float32))


def _teach(name: Any, function: Callable[..., Lanes], arity: int) -> None:
    """Make Numba apply `function` where it meets `name` with a vector among the arguments."""

    def typer(*kinds: Any) -> Any:
        return _vector if _vector in kinds else None

    type_callable(name)(lambda _: (lambda a: typer(a)) if arity == 1 else lambda a, b: typer(a, b))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = zip(signature.args, values, strict=True)
        return function(*(_lanes(context, builder, *pair) for pair in given)).value

    lower_builtin(name, *[_vector] * arity)(emit)
    if arity == 2:
        lower_builtin(name, _vector, types.Number)(emit)
        lower_builtin(name, types.Number, _vector)(emit)


for _name in ("add", "sub", "mul", "truediv"):
    for _prefix in ("", "i"):
        _teach(getattr(operator, _prefix + _name), getattr(operator, _name), 2)
_teach(operator.neg, operator.neg, 1)
at_least, at_most = Lanes.at_least, Lanes.at_most
exp, log, sqrt, times, times_j = Lanes.exp, Lanes.log, Lanes.sqrt, Lanes.times, Lanes.times_j
for _method in (at_least, at_most, exp, log, sqrt, times, times_j):
    _teach(_method, _method, _method.__code__.co_argcount)


def _address(context: Any, builder: Any, kind: Any, array: Any, kinds: Any, index: Any) -> Any:
    """Indices that are left off the end are zero."""
    given = zip(cgutils.unpack_tuple(builder, index), kinds, strict=True)
    indices = [context.cast(builder, value, index_kind, types.intp) for value, index_kind in given]
    return Operand(context, builder, kind, array).vector(
        *indices, *[0] * (kind.ndim - len(indices))
    )


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """A number in every lane."""
    return _vector(number), lambda c, b, _, values: _lanes(c, b, number, values[0]).value


@intrinsic
def rotate(_: Any, value: Any, re: Any, im: Any) -> Any:
    """A vector of complex numbers times the one number re + j im."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = zip(signature.args, values, strict=True)
        return Lanes.rotated(*(_lanes(context, builder, *pair) for pair in given)).value

    return _vector(value, re, im), emit


@intrinsic
def weave(_: Any, first: Any, second: Any) -> Any:
    """The complex numbers of both vectors in turn, as two vectors."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        halves = Lanes(builder, values[0]).weave(Lanes(builder, values[1]))
        return cgutils.pack_array(builder, [half.value for half in halves])

    return UniTuple(_vector, 2)(first, second), emit


@intrinsic
def load_parts(_: Any, array: Any, *index: Any) -> Any:
    """The real and the imaginary parts of WIDTH numbers of a complex64 array."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        parts = Complex.load(
            builder, _address(context, builder, array, values[0], index, values[1])
        )
        return cgutils.pack_array(builder, [parts.re.value, parts.im.value])

    return UniTuple(_vector, 2)(array, StarArgTuple.from_types(index)), emit


@intrinsic
def store_parts(_: Any, re: Any, im: Any, array: Any, *index: Any) -> Any:
    """The reverse of `load_parts`."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        address = _address(context, builder, array, values[2], index, values[3])
        Complex(Lanes(builder, values[0]), Lanes(builder, values[1])).store(address)

    return types.void(re, im, array, StarArgTuple.from_types(index)), emit


@intrinsic
def load(_: Any, array: Any, *index: Any) -> Any:
    """From a complex64 array, WIDTH / 2 numbers, with their real and imaginary parts in turn."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, array, values[0], index, values[1]), align=4)

    return _vector(array, StarArgTuple.from_types(index)), emit


@intrinsic
def store(_: Any, value: Any, array: Any, *index: Any) -> Any:
    """The reverse of `load`."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        builder.store(
            values[0], _address(context, builder, array, values[1], index, values[2]), align=4
        )

    return types.void(value, array, StarArgTuple.from_types(index)), emit


@intrinsic(prefer_literal=True)
def load_every(_: Any, step: Any, array: Any, *index: Any) -> Any:
    """As `load` from a complex64 array, but of every step-th number. `step` is a constant."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        wanted = [n * step.literal_value for n in range(WIDTH // 2)]
        span = ir.VectorType(ir.DoubleType(), wanted[-1] + 1)
        first = _address(context, builder, array, values[1], index, values[2])
        numbers = builder.load(builder.bitcast(first, span.as_pointer()), align=4)
        mask = ir.VectorType(INT, len(wanted))(wanted)
        return builder.bitcast(builder.shuffle_vector(numbers, numbers, mask), VECTOR)

    return _vector(step, array, StarArgTuple.from_types(index)), emit


def _swapped(lanes: Lanes, builder: Any, apart: int) -> Lanes:
    swap = INTS([lane ^ apart for lane in range(WIDTH)])
    return Lanes(builder, builder.shuffle_vector(lanes.value, lanes.value, swap))


@intrinsic(prefer_literal=True)
def swapped(_: Any, value: Any, apart: Any) -> Any:
    """A vector in which lanes that are `apart` have changed places. That is a power of two."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _swapped(Lanes(builder, values[0]), builder, apart.literal_value).value

    return _vector(value, apart), emit


@intrinsic
def across(_: Any, value: Any) -> Any:
    """The sum of a vector's lanes."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        lanes, half = Lanes(builder, values[0]), WIDTH // 2
        while half:
            lanes += _swapped(lanes, builder, half)
            half //= 2
        return builder.extract_element(lanes.value, INT(0))

    return types.float32(value), emit
