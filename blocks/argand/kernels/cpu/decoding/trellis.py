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
RUN_BITS = 8
"""Passes take whole runs of so many bits. After each, the metrics are brought back near zero."""


class _Trellis:
    """Emits the steps of one pass, whose metrics start from `edge` [state] and end there."""

    def __init__(self, builder: Any, steps: Any, edge: Any) -> None:
        self.builder, self._steps, self._edge = builder, steps, edge

    @contextmanager
    def runs(self, count: Any) -> Iterator[Any]:
        """A loop over so many runs, in whose body `halves` may be replaced."""
        builder = self.builder
        cells = [cgutils.alloca_once_value(builder, half) for half in self.load(self._edge, 0)]
        with cgutils.for_range(builder, count) as loop:
            self.halves = [builder.load(cell) for cell in cells]
            yield loop.index
            base = self.pick(self.halves[0], self.halves[0], [0] * _HALF)
            for half, cell in zip(self.halves, cells, strict=True):
                builder.store(builder.sub(half, base), cell)
        self.store([builder.load(cell) for cell in cells], self._edge, 0)

    def branch(self, bit: Any) -> Any:
        """As `convolutional._branches`, for one bit."""
        builder, terms = self.builder, []
        for output, sent in enumerate(OUTPUTS):
            step = builder.load(self.item(self._steps, bit, 2, output))
            first = builder.insert_element(_METRICS(None), step, _INT(0))
            signs = _METRICS((1 - 2 * sent).tolist())
            terms.append(builder.mul(self.pick(first, first, [0] * _HALF), signs))
        return builder.add(*terms)

    def advance(self, bit: Any) -> list[Any]:
        """Take the metrics past a bit. Returns which even and odd states came from the upper half."""
        builder, branch = self.builder, self.branch(bit)
        lower, upper = self.halves
        to_even = builder.add(lower, branch), builder.sub(upper, branch)
        to_odd = builder.sub(lower, branch), builder.add(upper, branch)
        even, odd = self.best(*to_even), self.best(*to_odd)
        woven = np.arange(STATES).reshape(2, -1).T.reshape(2, -1)
        self.halves = [self.pick(even, odd, order) for order in woven]
        return [builder.icmp_signed("<", *pair) for pair in (to_even, to_odd)]

    def retreat(self, bit: Any) -> tuple[Sequence[Any], Sequence[Any]]:
        """Take backward metrics to before a bit.

        Returns the metrics of the lower states' two branches, and of the upper states'. In each
        pair, the branch that sends OUTPUTS comes first.
        """
        builder, branch = self.builder, self.branch(bit)
        even, odd = (self.pick(*self.halves, range(first, STATES, 2)) for first in (0, 1))  # type: ignore[call-arg]
        lower = builder.add(even, branch), builder.sub(odd, branch)
        upper = builder.add(odd, branch), builder.sub(even, branch)
        self.halves = [self.best(*lower), self.best(*upper)]
        return lower, upper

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


def _bits(builder: Any, run: Any) -> list[Any]:
    first = builder.mul(run, run.type(RUN_BITS))
    return [builder.add(first, run.type(n)) for n in range(RUN_BITS)]


@intrinsic
def choose_paths(_: Any, steps: Any, edge: Any, choices: Any) -> Any:
    """Go forward, and fill choices [bit, (even, odd)] uint32 with the masks of `advance`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        trellis, runs, choices = _open(context, builder, signature, values)
        with trellis.runs(runs) as run:
            for bit in _bits(builder, run):
                for parity, mask in enumerate(trellis.advance(bit)):
                    builder.store(
                        builder.bitcast(mask, _INT), trellis.item(choices, bit, 2, parity)
                    )

    return types.void(steps, edge, choices), emit


@intrinsic
def keep_metrics(_: Any, steps: Any, edge: Any, metrics: Any) -> Any:
    """Go forward, and fill metrics [bit, state] with those before each bit."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        trellis, runs, metrics = _open(context, builder, signature, values)
        with trellis.runs(runs) as run:
            for bit in _bits(builder, run):
                trellis.store(trellis.halves, metrics, bit)
                trellis.advance(bit)

    return types.void(steps, edge, metrics), emit


def _by_output() -> np.ndarray:
    """[2, 32]: an order for all 64 branches, in which each run of 8 sends the same A and B."""
    labels = 2 * OUTPUTS[0] + OUTPUTS[1]
    return np.stack(
        [np.argsort(labels, kind="stable"), _HALF + np.argsort(3 - labels, kind="stable")]
    )


@intrinsic
def weigh_outputs(_: Any, steps: Any, edge: Any, metrics: Any, best: Any) -> Any:
    """Go backward, and fill best [bit, 2 A + B] with the metric of the best path that sends them."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        trellis, runs, metrics, best = _open(context, builder, signature, values)
        with trellis.runs(runs) as done:
            run = builder.sub(builder.sub(runs, runs.type(1)), done)
            for bit in reversed(_bits(builder, run)):
                before = trellis.load(metrics, bit)
                paths = [
                    trellis.best(builder.add(before[0], lower), builder.add(before[1], upper))
                    for lower, upper in zip(*trellis.retreat(bit), strict=True)
                ]
                left = trellis.best(*(trellis.pick(*paths, order) for order in _by_output()))  # type: ignore[call-arg]
                while (count := left.type.count) > 4:
                    left = trellis.best(
                        *(trellis.pick(left, left, range(n, count, 2)) for n in (0, 1))
                    )
                at = builder.bitcast(trellis.item(best, bit, 4, 0), left.type.as_pointer())
                builder.store(left, at, align=2)

    return types.void(steps, edge, metrics, best), emit
