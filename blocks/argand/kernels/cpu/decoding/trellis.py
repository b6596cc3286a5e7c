"""The passes over the convolutional code's trellis, as machine code.

The 64 path metrics are two vectors of 32 16-bit integers: the lower states and the upper. LLVM
splits those for processors with narrower registers. `steps` are [bit, (A, B)] int16.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from argand.fec.convolutional import OUTPUTS, STATES

_HALF = STATES // 2
_SHORT, _INT = ir.IntType(16), ir.IntType(32)
_METRICS = ir.VectorType(_SHORT, _HALF)
_LABELS = [2, 1] @ OUTPUTS[:, :_HALF, 0]  # 2 A + B, from each lower state by a zero
RUN_BITS = _HALF // 4
"""Passes take whole runs of so many bits. After each, the metrics are brought back near zero."""


class _Trellis:
    """Emits the steps of one pass, whose metrics start from `edge` [state] and end there."""

    def __init__(self, builder: Any, steps: Any, edge: Any) -> None:
        self.builder, self._steps, self._edge = builder, steps, edge

    @contextmanager
    def runs(self, count: Any, backwards: bool) -> Iterator[Any]:
        """A loop over so many runs, in whose body `halves` may be replaced."""
        builder = self.builder
        cells = [cgutils.alloca_once_value(builder, half) for half in self.load(self._edge, 0)]
        with cgutils.for_range(builder, count) as loop:
            self.halves = [builder.load(cell) for cell in cells]
            yield (
                builder.sub(builder.sub(count, count.type(1)), loop.index)
                if backwards
                else loop.index
            )
            base = self.pick(self.halves[0], self.halves[0], [0] * _HALF)
            for half, cell in zip(self.halves, cells, strict=True):
                builder.store(builder.sub(half, base), cell)
        self.store([builder.load(cell) for cell in cells], self._edge, 0)

    def branches(self, run: Any) -> list[tuple[Any, Any]]:
        """Each bit of a run, with the metric of the branch from each lower state by a zero.

        The branch by a one has its negative, and so has that from the upper state by a zero.
        """
        builder, pairs = self.builder, ir.VectorType(_SHORT, 2 * RUN_BITS)
        at = builder.bitcast(self.item(self._steps, run, pairs.count, 0), pairs.as_pointer())
        steps, (bit, label) = builder.load(at, align=2), np.divmod(np.arange(_HALF), 4)
        a, b = (
            builder.mul(self.pick(steps, steps, 2 * bit + n), _METRICS((1 - 2 * sent).tolist()))
            for n, sent in enumerate(np.divmod(label, 2))
        )
        by_label, first = builder.add(a, b), builder.mul(run, run.type(RUN_BITS))
        return [
            (builder.add(first, run.type(n)), self.pick(by_label, by_label, 4 * n + _LABELS))
            for n in range(RUN_BITS)
        ]

    def advance(self, branch: Any) -> None:
        """Take forward metrics past a bit."""
        builder, (lower, upper) = self.builder, self.halves
        even = self.best(builder.add(lower, branch), builder.sub(upper, branch))
        odd = self.best(builder.sub(lower, branch), builder.add(upper, branch))
        woven = np.arange(STATES).reshape(2, -1).T.reshape(2, -1)
        self.halves = [self.pick(even, odd, order) for order in woven]

    def retreat(self, branch: Any) -> list[tuple[Any, Any]]:
        """Take backward metrics to before a bit. Returns each half's paths by a zero and a one."""
        builder, (lower, upper) = self.builder, self.halves
        even, odd = (self.pick(lower, upper, range(first, STATES, 2)) for first in (0, 1))
        paths = [
            (builder.add(even, branch), builder.sub(odd, branch)),
            (builder.sub(even, branch), builder.add(odd, branch)),
        ]
        self.halves = [self.best(*pair) for pair in paths]
        return paths

    def best(self, a: Any, b: Any) -> Any:
        signature, name = ir.FunctionType(a.type, [a.type] * 2), f"llvm.smax.v{a.type.count}i16"
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, [a, b])

    def pick(self, a: Any, b: Any, order: Any) -> Any:
        lanes = [*map(int, order)]
        return self.builder.shuffle_vector(a, b, ir.VectorType(_INT, len(lanes))(lanes))

    def item(self, array: Any, row: Any, row_length: int, column: int) -> Any:
        number = ir.IntType(64)
        first = self.builder.mul(number(row) if isinstance(row, int) else row, number(row_length))
        return self.builder.gep(array, [self.builder.add(first, number(column))])

    def load(self, array: Any, row: Any) -> list[Any]:
        return [self.builder.load(at, align=2) for at in self._places(array, row)]

    def store(self, halves: Sequence[Any], array: Any, row: Any) -> None:
        for half, at in zip(halves, self._places(array, row), strict=True):
            self.builder.store(half, at, align=2)

    def _places(self, array: Any, row: Any) -> Iterator[Any]:
        for first in (0, _HALF):
            yield self.builder.bitcast(self.item(array, row, STATES, first), _METRICS.as_pointer())


def _open(context: Any, builder: Any, signature: Any, values: Any) -> tuple[Any, ...]:
    """A pass's `_Trellis`, its number of runs, and the addresses of its other arrays."""
    arrays = [
        context.make_array(kind)(context, builder, value)
        for kind, value in zip(signature.args, values, strict=True)
    ]
    steps, edge, *rest = (array.data for array in arrays)
    bits = builder.extract_value(arrays[0].shape, 0)
    return _Trellis(builder, steps, edge), builder.udiv(bits, bits.type(RUN_BITS)), *rest


@intrinsic
def choose_paths(_: Any, steps: Any, edge: Any, choices: Any) -> Any:
    """Go backward. In choices [bit, half] uint32, mark the states that go on best by a one."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        trellis, runs, choices = _open(context, builder, signature, values)
        with trellis.runs(runs, backwards=True) as run:
            for bit, branch in reversed(trellis.branches(run)):
                for half, paths in enumerate(trellis.retreat(branch)):
                    mask = builder.bitcast(builder.icmp_signed("<", *paths), _INT)
                    builder.store(mask, trellis.item(choices, bit, 2, half))

    return types.void(steps, edge, choices), emit


@intrinsic
def keep_metrics(_: Any, steps: Any, edge: Any, metrics: Any) -> Any:
    """Go forward, and fill metrics [bit, state] with those before each bit."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        trellis, runs, metrics = _open(context, builder, signature, values)
        with trellis.runs(runs, backwards=False) as run:
            for bit, branch in trellis.branches(run):
                trellis.store(trellis.halves, metrics, bit)
                trellis.advance(branch)

    return types.void(steps, edge, metrics), emit


@intrinsic
def weigh_outputs(_: Any, steps: Any, edge: Any, metrics: Any, best: Any) -> Any:
    """Go backward. Fill best [bit, 2 A + B] with the metric of the best path that sends those."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        trellis, runs, metrics, best = _open(context, builder, signature, values)
        with trellis.runs(runs, backwards=True) as run:
            for bit, branch in reversed(trellis.branches(run)):
                halves = zip(trellis.load(metrics, bit), trellis.retreat(branch), strict=True)
                lower, upper = (
                    [builder.add(before, path) for path in pair] for before, pair in halves
                )
                plain, flipped = trellis.best(lower[0], upper[1]), trellis.best(lower[1], upper[0])
                left = trellis.best(
                    trellis.pick(plain, plain, np.argsort(_LABELS, kind="stable")),
                    trellis.pick(flipped, flipped, np.argsort(3 - _LABELS, kind="stable")),
                )
                while (count := left.type.count) > 4:
                    even, odd = (trellis.pick(left, left, range(n, count, 2)) for n in (0, 1))
                    left = trellis.best(even, odd)
                at = builder.bitcast(trellis.item(best, bit, 4, 0), left.type.as_pointer())
                builder.store(left, at, align=2)

    return types.void(steps, edge, metrics, best), emit
