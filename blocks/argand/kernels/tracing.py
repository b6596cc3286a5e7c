"""Turns a function on `Lanes` into a loop over arrays [frame, ..., element], compiled by Numba."""

from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic

from argand.kernels.lanes import INT, INTS, VECTOR, WIDTH, Complex, Lanes
from argand.kernels.target import kernel, source_digest

_bodies: dict[str, Callable[..., None]] = {}


class Array:
    """A float32 or complex64 array, as the present WIDTH elements of the present frame see it."""

    def __init__(
        self, context: Any, builder: Any, kind: Any, value: Any, frame: Any, at: Any
    ) -> None:
        self._context, self._builder, self._kind = context, builder, kind
        self._view, self._frame, self._at = (
            context.make_array(kind)(context, builder, value),
            frame,
            at,
        )

    def real(self, *index: int) -> Lanes:
        return Lanes(self._builder, self._builder.load(self._vector(index, 0), align=4))

    def complex(self, *index: int) -> Complex:
        halves = [self._builder.load(self._vector(index, half), align=4) for half in (0, 1)]
        parts = (
            self._builder.shuffle_vector(*halves, INTS([*range(p, 2 * WIDTH, 2)])) for p in (0, 1)
        )
        return Complex(*(Lanes(self._builder, part) for part in parts))

    def shared(self, *index: Any) -> Lanes:
        """One float, at a full index, in every lane."""
        return Lanes.everywhere(self._builder, self._builder.load(self._item(index)))

    def store(self, value: Lanes | Complex, *index: int) -> None:
        if isinstance(value, Lanes):
            halves = [value.value]
        else:
            woven = [lane // 2 + lane % 2 * WIDTH for lane in range(2 * WIDTH)]
            masks = (INTS(woven[:WIDTH]), INTS(woven[WIDTH:]))
            halves = [
                self._builder.shuffle_vector(value.re.value, value.im.value, m) for m in masks
            ]
        for half, vector in enumerate(halves):
            self._builder.store(vector, self._vector(index, half), align=4)

    def _item(self, index: tuple[Any, ...]) -> Any:
        indices = [self._at.type(i) if isinstance(i, int) else i for i in index]
        return cgutils.get_item_pointer(
            self._context, self._builder, self._kind, self._view, indices
        )

    def _vector(self, index: tuple[int, ...], half: int) -> Any:
        first = self._builder.bitcast(
            self._item((self._frame, *index, self._at)), VECTOR.as_pointer()
        )
        return self._builder.gep(first, [INT(half)])


@intrinsic(prefer_literal=True)
def _trace(_: Any, key: Any, frame: Any, at: Any, arrays: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        given = zip(arrays, cgutils.unpack_tuple(builder, values[3]), strict=True)
        _bodies[key.literal_value](
            *(Array(context, builder, *pair, *values[1:3]) for pair in given)
        )

    return types.void(key, types.intp, types.intp, arrays), emit


@cache
def compile_kernel(body: Callable[..., None], *settings: Hashable) -> Callable[..., None]:
    """Compile body(*settings, *arrays), to be called with a tuple of C-contiguous arrays.

    The first array gives the number of frames and of elements, which must be at least WIDTH.
    Nothing checks bounds.
    """
    key = f"{body.__name__}{settings}"
    _bodies[key] = lambda *arrays: body(*settings, *arrays)

    def run(arrays: tuple[np.ndarray, ...]) -> None:
        elements = arrays[0].shape[-1]
        for frame in range(len(arrays[0])):
            for tile in range(0, elements, WIDTH):
                _trace(key, frame, min(tile, elements - WIDTH), arrays)  # the last tile overlaps

    # A cache file for each variant, so that processes compiling different ones do not collide.
    run.__qualname__ = body.__name__
    return kernel(run, variant=key + source_digest(Path(body.__code__.co_filename)))
