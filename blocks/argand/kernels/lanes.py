"""A Numba type for sixteen floats in lockstep, so that scalar-looking code becomes vector code.

A kernel works on sixteen independent problems, one in each lane. LLVM splits the vector to fit the
machine: one AVX-512 register, two for AVX2, four for NEON. Lanes and numbers mix in arithmetic.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_model

WIDTH = 16
Lanes = Any
"""In annotations: a vector of WIDTH floats. Such values exist only inside compiled code."""

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_VECTOR, _INTS = ir.VectorType(_FLOAT, WIDTH), ir.VectorType(_INT, WIDTH)


class _LanesType(types.Type):
    pass


_lanes = _LanesType("lanes")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))

# Inlined into a kernel, a helper's sizes become constants, and its loops unroll.
helper: Callable[[Any], Any] = numba.njit(forceinline=True, error_model="numpy", _nrt=False)
kernel: Callable[[Any], Any] = numba.njit(nogil=True, cache=True, error_model="numpy", _nrt=False)


def _pick(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, _INTS(lanes))


def _widen(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == _lanes:
        return value
    scalar = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(_VECTOR(ir.Undefined), scalar, _INT(0))
    return _pick(builder, first, first, [0] * WIDTH)


def _unary(build: Callable[[Any, Any], Any]) -> Any:
    def typer(_: Any, a: Any) -> Any:
        return _lanes(a), lambda c, builder, _, v: build(builder, _widen(c, builder, v[0], a))

    return intrinsic(typer)


def _binary(build: Callable[[Any, Any, Any], Any], *operators: Any) -> Any:
    def typer(_: Any, a: Any, b: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            left, right = (
                _widen(context, builder, values[0], a),
                _widen(context, builder, values[1], b),
            )
            return build(builder, left, right)

        return _lanes(a, b), emit

    apply = intrinsic(typer)
    for symbol in operators:
        overload(symbol, jit_options={"forceinline": True})(
            lambda a, b: (lambda a, b: apply(a, b)) if _lanes in (a, b) else None
        )
    return apply


def _llvm(name: str) -> Callable[[Any, Any], Any]:
    def build(builder: Any, a: Any) -> Any:
        signature = ir.FunctionType(_VECTOR, [_VECTOR])
        function = cgutils.get_or_insert_function(
            builder.module, signature, f"llvm.{name}.v{WIDTH}f32"
        )
        return builder.call(function, [a])

    return build


def _power_of_two(builder: Any, whole: Any) -> Any:
    biased = builder.add(builder.fptosi(whole, _INTS), _INTS([127] * WIDTH))
    return builder.bitcast(builder.shl(biased, _INTS([23] * WIDTH)), _VECTOR)


_FUSE = ("contract", "nsz")
_binary(lambda ir_, a, b: ir_.fadd(a, b, flags=_FUSE), operator.add, operator.iadd)
_binary(lambda ir_, a, b: ir_.fsub(a, b, flags=_FUSE), operator.sub, operator.isub)
_binary(lambda ir_, a, b: ir_.fmul(a, b, flags=_FUSE), operator.mul, operator.imul)
_binary(lambda ir_, a, b: ir_.fdiv(a, b), operator.truediv)
maximum = _binary(lambda ir_, a, b: ir_.select(ir_.fcmp_ordered(">", a, b), a, b))
minimum = _binary(lambda ir_, a, b: ir_.select(ir_.fcmp_ordered("<", a, b), a, b))
splat = _unary(lambda _, a: a)
sqrt, absolute, floor = (_unary(_llvm(name)) for name in ("sqrt", "fabs", "floor"))
_exp2_of_whole = _unary(_power_of_two)
_LOG2_E, _LN_2 = 1 / math.log(2), math.log(2)


@helper
def exp(x: Lanes) -> Lanes:
    """e^x to 3e-6 of its value. x is held within +-40, as denormal results would be very slow."""
    x = minimum(maximum(x, -40.0), 40.0)
    whole = floor(x * _LOG2_E + 0.5)
    r = x - whole * _LN_2
    return _exp2_of_whole(whole) * (
        1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120)))))
    )


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    view = context.make_array(kind)(context, builder, array)
    first = cgutils.get_item_pointer(
        context, builder, kind, view, cgutils.unpack_tuple(builder, index)
    )
    return builder.bitcast(first, _VECTOR.as_pointer())


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """WIDTH values along the last axis from `index` on: lanes, or (re, im) of a complex array."""
    is_complex = array.dtype == types.complex64
    result = types.UniTuple(_lanes, 2) if is_complex else _lanes

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        address = _address(context, builder, array, *values)
        low = builder.load(address, align=4)
        if not is_complex:
            return low
        high = builder.load(builder.gep(address, [_INT(1)]), align=4)
        parts = [_pick(builder, low, high, list(range(part, 2 * WIDTH, 2))) for part in (0, 1)]
        return context.make_tuple(builder, result, parts)

    return result(array, types.UniTuple(types.intp, array.ndim)), emit


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """The reverse of `load`."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        address, halves = _address(context, builder, array, *values[:2]), [values[2]]
        if array.dtype == types.complex64:
            re, im = cgutils.unpack_tuple(builder, values[2])
            woven = [lane // 2 + lane % 2 * WIDTH for lane in range(2 * WIDTH)]
            halves = [_pick(builder, re, im, half) for half in (woven[:WIDTH], woven[WIDTH:])]
        for place, half in enumerate(halves):
            builder.store(half, builder.gep(address, [_INT(place)]), align=4)

    return types.void(array, types.UniTuple(types.intp, array.ndim), value), emit


@intrinsic(prefer_literal=True)
def local(_: Any, count: Any) -> Any:
    """Uninitialised stack room for a constant number of lanes values, indexed like a list."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        room = cgutils.alloca_once(builder, ir.ArrayType(_VECTOR, count.literal_value))
        return builder.bitcast(room, _VECTOR.as_pointer())

    return types.CPointer(_lanes)(count), emit
