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

from argand.kernels.lanes import INT, INTS, VECTOR, WIDTH, Complex, Lanes
from argand.kernels.operands import (
    Operand,
    integer,
    load_masked,
    opaque,
    rolled_range,
    store_masked,
)
from argand.kernels.target import VECTOR_BYTES, kernel, source_digest
from argand.kernels.traced.site import Array, Elements, Site

SHORTEST_ROW = 1 if VECTOR_BYTES == 64 else WIDTH
"""Only AVX-512 is wider than a resource block, and it masks loads and stores at no cost."""

_steps: dict[str, Callable[[Site, Any], None]] = {}


@dataclass
class _Elements(Elements):
    first: Any  # the first lane's element
    spreading: Any  # the order that takes a vector from there on to the bins
    packing: Any  # and its inverse


class _Site(Site):
    def __init__(self, context: Any, builder: Any, frame: Any, row: Any, first: Any) -> None:
        self.context, self.builder = context, builder
        self.frame, self.row, self.first = frame, row, first
        self.length: Any = None  # of the rows, if they may be shorter than a vector

    def constant(self, number: float) -> Lanes:
        return Lanes(self.builder, VECTOR([float(number)] * WIDTH))

    def local(self, *shape: int) -> Array:
        return _Local(self, shape)

    def elements(self, element_of: Any, place_of: Any) -> Elements:
        counts, first = element_of.integers(self.row, self.first), element_of[self.row, self.first]
        order = self.builder.sub(counts, self.builder.shuffle_vector(counts, counts, INTS(None)))
        return _Elements(first, order, place_of.integers(first))

    def range(self, count: Any) -> Iterator[Any]:
        with rolled_range(self.builder, count) as index:
            yield opaque(self.builder, index)

    def switch(self, index: Any, cases: Iterable[int]) -> Iterator[int]:
        builder = self.builder
        after = builder.append_basic_block()
        branches = builder.switch(index, after)
        for case in cases:
            branches.add_case(integer(case), block := builder.append_basic_block())
            builder.position_at_end(block)
            yield case
            builder.branch(after)
        builder.position_at_end(after)


class _Memory(Operand, Array):
    """A NumPy array of float32, complex64 or integers."""

    def __init__(self, site: _Site, kind: Any, value: Any) -> None:
        super().__init__(site.context, site.builder, kind, value)
        self._first = site.first

    def __getitem__(self, index: Any) -> Any:
        *outer, last = index if type(index) is tuple else (index,)
        if isinstance(last, _Elements):
            self.prefetch(*outer, last.first)
            return self.load(*outer, last.first).permuted(last.spreading)
        if isinstance(last, slice):
            self.prefetch(*outer, self._first)
            if self.kind.dtype == types.complex64:
                return Complex.load(self.builder, self.vector(*outer, self._first))
            return self.load(*outer, self._first)
        if isinstance(self.kind.dtype, types.Integer):
            number = self.builder.load(self.item(*outer, last))
            return self.context.cast(self.builder, number, self.kind.dtype, types.intp)
        return self.everywhere(*outer, last)

    def __setitem__(self, index: Any, value: Any) -> None:
        *outer, last = index
        self.prefetch(*outer, last.first if isinstance(last, _Elements) else self._first)
        if isinstance(last, _Elements):
            self.store(value.permuted(last.packing), *outer, last.first)
        elif isinstance(value, Complex):
            value.store(self.vector(*outer, self._first))
        else:
            self.store(value, *outer, self._first)

    def accumulate(self, value: Lanes, *index: Any) -> None:
        self.store(self.load(*index, 0) + value, *index, 0)

    def integers(self, *index: Any) -> Any:
        """WIDTH int32 values from there on."""
        return self.builder.load(
            self.builder.bitcast(self.item(*index), INTS.as_pointer()), align=4
        )


class _ShortRows(_Memory):
    """Lanes past the end of a row load zeros, and store nothing."""

    def __init__(self, site: _Site, kind: Any, value: Any) -> None:
        super().__init__(site, kind, value)
        self._is_complex = kind.dtype == types.complex64
        self._length = site.builder.trunc(site.length, INT)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not tuple or not isinstance(index[-1], slice):
            return super().__getitem__(index)
        halves = [load_masked(self.builder, *half) for half in self._halves(index)]
        return Complex.unwoven(*halves) if self._is_complex else halves[0]

    def __setitem__(self, index: Any, value: Any) -> None:
        halves = value.woven() if self._is_complex else [value]
        for half, place in zip(halves, self._halves(index), strict=True):
            store_masked(half, *place)

    def _halves(self, index: tuple) -> Iterator[tuple[Any, Any]]:
        """The address of each vector of the site's values, and which lanes are in the row."""
        builder, parts = self.builder, 1 + self._is_complex
        address = self.vector(*index[:-1], self._first)
        length = builder.insert_element(INTS(None), self._length, INT(0))
        length = builder.shuffle_vector(length, length, INTS(None))
        for half in range(parts):
            positions = INTS([(half * WIDTH + lane) // parts for lane in range(WIDTH)])
            yield builder.gep(address, [INT(half)]), builder.icmp_signed("<", positions, length)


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
        builder, offset = self._builder, integer(0)
        for length, position in zip(self._shape, index[:-1], strict=True):
            offset = builder.add(builder.mul(offset, integer(length)), integer(position))
        return builder.gep(self._cells, [offset])


def _view(site: _Site, kind: Any, value: Any) -> Any:
    """An array, or a named tuple of such things, as a step sees it."""
    if isinstance(kind, types.Array):
        return (_Memory if site.length is None else _ShortRows)(site, kind, value)
    members = zip(kind.fields, kind, cgutils.unpack_tuple(site.builder, value), strict=True)
    return SimpleNamespace(**{name: _view(site, *member) for name, *member in members})


@intrinsic(prefer_literal=True)
def _trace(_: Any, key: Any, frame: Any, row: Any, first: Any, work: Any, length: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        site = _Site(context, builder, values[1], values[2], opaque(builder, values[3]))
        if length != types.none and SHORTEST_ROW < WIDTH:
            site.length = values[5]
        _steps[key.literal_value](site, _view(site, work, values[4]))

    return types.void(key, types.intp, types.intp, types.intp, work, length), emit


@cache
def compile_step(step: Callable[..., None], *settings: Hashable) -> Callable[..., None]:
    """Compile step(site, work, *settings), to be called as run(spans, rows, work).

    `work` is a named tuple of arrays, and `spans` is [span, (frame, begin, end)]. The step runs on
    each span and row, at the positions from `begin` up to `end`, which must be at least WIDTH. If
    they are no whole number of vectors, the last vector overlaps the one before.
    """
    key = _register(step, settings)

    def run(spans: np.ndarray, rows: np.ndarray, work: tuple) -> None:
        for span in range(len(spans)):
            frame, begin, end = spans[span, 0], spans[span, 1], spans[span, 2]
            for row in rows:
                for first in range(begin, end, WIDTH):
                    _trace(key, frame, row, min(first, end - WIDTH), work, None)

    return _compiled(run, step, key)


def compile_everywhere(step: Callable[..., None], *settings: Hashable) -> Callable[..., None]:
    """As `compile_step`, to be called as run(work, (frames, rows, positions)), by kernels too.

    There must be at least SHORTEST_ROW positions.
    """
    key = _register(step, settings)

    def run(work: tuple, sites: tuple[int, int, int]) -> None:
        frames, rows, end = sites
        for frame in range(frames):
            for row in range(rows):
                for first in range(0, end, WIDTH):
                    _trace(key, frame, row, max(0, min(first, end - WIDTH)), work, end)

    return _compiled(run, step, key)


def _register(step: Callable[..., None], settings: tuple[Hashable, ...]) -> str:
    key = " ".join(getattr(part, "__name__", str(part)) for part in (step, *settings))
    _steps[key] = lambda site, work: step(site, work, *settings)
    return key


def _compiled(run: Callable[..., None], step: Callable[..., None], key: str) -> Any:
    run.__name__ = run.__qualname__ = step.__name__
    variant = key + source_digest(Path(step.__code__.co_filename))
    return kernel(run, variant=variant, allocates=False)


def whole_spans(frames: np.ndarray, length: int) -> np.ndarray:
    """The spans that cover these frames."""
    spans = np.zeros((len(frames), 3), np.intp)
    spans[:, 0], spans[:, 2] = frames, length
    return spans


def marked_spans(frames: np.ndarray, marks: np.ndarray, length: int) -> np.ndarray:
    """The spans that cover the vectors for which marks [frame, vector] is true."""
    place, edges = np.nonzero(np.diff(marks, prepend=False, append=False))
    edges = np.minimum(WIDTH * edges, length)
    return np.column_stack([frames[place[::2]], edges.reshape(-1, 2)])


ONE_ROW = np.zeros(1, np.intp)
"""The rows of a step that has none, or that loops over them itself."""
