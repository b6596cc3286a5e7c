"""Compiles traced steps for the CPU, where a site is WIDTH neighbouring positions."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic

from argand.kernels.lanes import INTS, VECTOR, WIDTH, Complex, Lanes
from argand.kernels.target import kernel, source_digest
from argand.kernels.traced.site import Array, Elements, Site

_steps: dict[str, Callable[[Site, Any], None]] = {}


def _integer(index: Any) -> Any:
    return cgutils.intp_t(index) if isinstance(index, int) else index


@dataclass
class _Elements(Elements):
    first: Any  # the first lane's element
    spreading: Any  # the order that takes a vector from there to the bins
    packing: Any  # and its inverse


class _Site(Site):
    def __init__(self, context: Any, builder: Any, frame: Any, row: Any, first: Any) -> None:
        self.context, self.builder = context, builder
        self.frame, self.row, self.first = frame, row, first

    def constant(self, number: float) -> Lanes:
        return Lanes(self.builder, None).like(number)

    def local(self, *shape: int) -> Array:
        return _Local(self, shape)

    def elements(self, element_of: Any, place_of: Any) -> Elements:
        counts, first = element_of.integers(self.row, self.first), element_of[self.row, self.first]
        order = self.builder.sub(counts, self.builder.shuffle_vector(counts, counts, INTS(None)))
        return _Elements(first, order, place_of.integers(first))

    def range(self, count: Any) -> Iterator[Any]:
        with cgutils.for_range(self.builder, _integer(count)) as loop:
            yield loop.index

    def switch(self, index: Any, cases: Iterable[int]) -> Iterator[int]:
        builder = self.builder
        after = builder.append_basic_block()
        branches = builder.switch(index, after)
        for case in cases:
            branches.add_case(_integer(case), block := builder.append_basic_block())
            builder.position_at_end(block)
            yield case
            builder.branch(after)
        builder.position_at_end(after)


class _Memory(Array):
    """A NumPy array of float32, complex64 or integers."""

    def __init__(self, site: _Site, kind: Any, value: Any) -> None:
        self._site, self._builder, self._kind = site, site.builder, kind
        self._view = site.context.make_array(kind)(site.context, site.builder, value)

    def __getitem__(self, index: Any) -> Any:
        *outer, last = index if type(index) is tuple else (index,)
        builder = self._builder
        if isinstance(last, _Elements):
            return self._load(*outer, last.first).permuted(last.spreading)
        if isinstance(last, slice):
            if self._kind.dtype == types.complex64:
                return Complex.load(builder, self._vector(*outer, self._site.first))
            return self._load(*outer, self._site.first)
        number = builder.load(self._item(*outer, last))
        if isinstance(self._kind.dtype, types.Integer):
            return self._site.context.cast(builder, number, self._kind.dtype, types.intp)
        return Lanes.everywhere(builder, number)

    def __setitem__(self, index: Any, value: Any) -> None:
        *outer, last = index
        first = self._site.first
        if isinstance(last, _Elements):
            first, value = last.first, value.permuted(last.packing)
        if isinstance(value, Complex):
            value.store(self._vector(*outer, first))
        else:
            self._builder.store(value.value, self._vector(*outer, first), align=4)

    def size(self, axis: int) -> Any:
        return self._builder.extract_value(self._view.shape, axis)

    def accumulate(self, value: Lanes, *index: Any) -> None:
        total = self._load(*index, 0) + value
        self._builder.store(total.value, self._vector(*index, 0), align=4)

    def integers(self, *index: Any) -> Any:
        """WIDTH int32 values from there on."""
        address = self._builder.bitcast(self._item(*index), INTS.as_pointer())
        return self._builder.load(address, align=4)

    def _load(self, *index: Any) -> Lanes:
        return Lanes(self._builder, self._builder.load(self._vector(*index), align=4))

    def _vector(self, *index: Any) -> Any:
        return self._builder.bitcast(self._item(*index), VECTOR.as_pointer())

    def _item(self, *index: Any) -> Any:
        assert len(index) == self._kind.ndim, "a step must give a full index"
        indices = [*map(_integer, index)]
        return cgutils.get_item_pointer(
            self._site.context, self._builder, self._kind, self._view, indices
        )


class _Local(Array):
    """On the stack, or in registers if all of its indices are constants."""

    def __init__(self, site: _Site, shape: tuple[int, ...]) -> None:
        self._builder, self._shape = site.builder, shape
        with site.builder.goto_entry_block():
            self._cells = site.builder.alloca(VECTOR, math.prod(shape))
        for index in np.ndindex(shape):
            self[*index, :] = site.constant(0)

    def __getitem__(self, index: Any) -> Lanes:
        return Lanes(self._builder, self._builder.load(self._cell(index)))

    def __setitem__(self, index: Any, value: Lanes) -> None:
        self._builder.store(value.value, self._cell(index))

    def size(self, axis: int) -> int:
        return self._shape[axis]

    def accumulate(self, value: Lanes, *index: Any) -> None:
        self[*index, :] += value

    def _cell(self, index: tuple) -> Any:
        builder, offset = self._builder, _integer(0)
        for length, position in zip(self._shape, index[:-1], strict=True):
            offset = builder.add(builder.mul(offset, _integer(length)), _integer(position))
        return builder.gep(self._cells, [offset])


def _view(site: _Site, kind: Any, value: Any) -> Any:
    """An array, or a named tuple of such things, as a step sees it."""
    if isinstance(kind, types.Array):
        return _Memory(site, kind, value)
    members = zip(kind.fields, kind, cgutils.unpack_tuple(site.builder, value), strict=True)
    return SimpleNamespace(**{name: _view(site, *member) for name, *member in members})


@intrinsic(prefer_literal=True)
def _trace(_: Any, key: Any, frame: Any, row: Any, first: Any, work: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        site = _Site(context, builder, *values[1:4])
        _steps[key.literal_value](site, _view(site, work, values[4]))

    return types.void(key, types.intp, types.intp, types.intp, work), emit


@cache
def compile_step(step: Callable[..., None], *settings: Hashable) -> Callable[..., None]:
    """Compile step(site, work, *settings), to be called as run(frames, rows, length, work).

    `work` is a named tuple of arrays. The step runs on each frame and row in those lists, at the
    positions up to `length`, which must be at least WIDTH. If it is no multiple of that, the last
    positions are done twice.
    """
    key = " ".join(getattr(part, "__name__", str(part)) for part in (step, *settings))
    _steps[key] = lambda site, work: step(site, work, *settings)

    def run(frames: np.ndarray, rows: np.ndarray, length: int, work: tuple) -> None:
        for frame in frames:
            for row in rows:
                for first in range(0, length, WIDTH):
                    _trace(key, frame, row, min(first, length - WIDTH), work)

    # A cache file for each variant, so that processes compiling different ones do not collide.
    run.__qualname__ = step.__name__
    variant = key + source_digest(Path(step.__code__.co_filename))
    return kernel(run, variant=variant, allocates=False)


ONE_ROW = np.zeros(1, np.intp)
"""The rows of a step that has none, or that loops over them itself."""
