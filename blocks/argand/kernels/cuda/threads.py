"""Traces steps for CUDA, where a site is one position in one thread.

The trace is kept as Python statements, which Numba compiles and its CUDA simulator can run.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from argand.kernels.lanes import EXP_LIMIT, Complex, Lanes
from argand.kernels.traced.site import Array, Elements, Site

_OPERATORS = {"fadd": "+", "fsub": "-", "fmul": "*", "fdiv": "/"}
Kinds = tuple[tuple[str, str], ...]
"""For each array: its dotted name in the step's `work`, and NumPy's letter for its kind."""


class Scalar(Lanes):
    """`builder` is the thread, and `value` a variable in it."""

    def like(self, number: Lanes | float) -> Lanes:
        return number if isinstance(number, Lanes) else self.builder.constant(number)

    def __neg__(self) -> Lanes:
        return self.builder.scalar(f"-{self.value}")

    def exp(self) -> Lanes:
        return self.at_least(-EXP_LIMIT).at_most(EXP_LIMIT)._call("exp")

    def log(self) -> Lanes:
        return self._call("log")

    def _apply(self, instruction: str, other: Lanes | float) -> Lanes:
        return self.builder.scalar(
            f"{self.value} {_OPERATORS[instruction]} {self.like(other).value}"
        )

    def _choose(self, comparison: str, other: Lanes | float) -> Lanes:
        choose = "max" if comparison == ">" else "min"
        return self.builder.scalar(f"{choose}({self.value}, {self.like(other).value})")

    def _call(self, name: str) -> Lanes:
        return self.builder.scalar(f"float32(math.{name}({self.value}))")


@dataclass
class _Elements(Elements):
    element: str
    is_data: str


class _Thread(Site):
    frame, row = "frame", "row"

    def __init__(self) -> None:
        self.declarations: list[str] = []
        self.lines: list[str] = []
        self._depth = 0

    def write(self, statement: str) -> None:
        self.lines.append("    " * self._depth + statement)

    def variable(self, expression: str) -> str:
        name = f"v{len(self.lines)}"
        self.write(f"{name} = {expression}")
        return name

    def scalar(self, expression: str) -> Scalar:
        return Scalar(self, self.variable(expression))

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.write(f"{head}:")
        self._depth += 1
        yield
        self._depth -= 1

    def constant(self, number: float) -> Lanes:
        return Scalar(self, f"float32({float(number)})")

    def local(self, *shape: int) -> Array:
        name = f"local{len(self.declarations)}"
        self.declarations.append(f"{name} = cuda.local.array({(*shape, 1)}, float32)")
        array = _Array(self, name, "f", position="0")
        for index in np.ndindex(shape):
            array[*index, :] = self.constant(0)
        return array

    def elements(self, element_of: Any, place_of: Any) -> Elements:
        element = element_of[self.row, "at"]
        place = f"row * {element_of.size(1)} + at"
        return _Elements(element, self.variable(f"{place_of[element]} == {place}"))

    def range(self, count: Any) -> Iterator[Any]:
        index = f"i{len(self.lines)}"
        with self.block(f"for {index} in range({count})"):
            yield index

    def switch(self, index: Any, cases: Iterable[int]) -> Iterator[int]:
        for number, case in enumerate(cases):
            with self.block(f"{'elif' if number else 'if'} {index} == {case}"):
                yield case


class _Array(Array):
    def __init__(self, thread: _Thread, name: str, kind: str, position: str = "at") -> None:
        self._thread, self._name, self._kind, self._position = thread, name, kind, position

    def __getitem__(self, index: Any) -> Any:
        name = self._thread.variable(self._item(index if type(index) is tuple else (index,)))
        if self._kind == "c":
            return Complex(*(self._thread.scalar(f"{name}.{part}") for part in ("real", "imag")))
        return Scalar(self._thread, name) if self._kind == "f" else name

    def __setitem__(self, index: Any, value: Any) -> None:
        is_real = isinstance(value, Lanes)
        text = value.value if is_real else f"complex({value.re.value}, {value.im.value})"
        guard = f"if {index[-1].is_data}: " if isinstance(index[-1], _Elements) else ""
        self._thread.write(f"{guard}{self._item(index)} = {text}")

    def size(self, axis: int) -> str:
        return f"{self._name}.shape[{axis}]"

    def accumulate(self, value: Lanes, *index: Any) -> None:
        place = ", ".join(map(str, (*index, f"at % {self.size(len(index))}")))
        self._thread.write(f"cuda.atomic.add({self._name}, ({place}), {value.value})")

    def _item(self, index: tuple) -> str:
        *outer, last = index
        if isinstance(last, slice | _Elements):
            last = last.element if isinstance(last, _Elements) else self._position
        return f"{self._name}[{', '.join(map(str, (*outer, last)))}]"


@cache
def trace(step: Callable[..., None], kinds: Kinds, *settings: Hashable) -> Callable[..., None]:
    """step(site, work, *settings) as a function for `cuda.jit`.

    It takes the lists of frames and rows, the length and then the arrays, and is launched on a
    grid of threads [position, row, frame].
    """
    from numba import cuda

    thread, work = _Thread(), SimpleNamespace()
    names = [path.replace(".", "_") + "_" for path, _ in kinds]
    for name, (path, kind) in zip(names, kinds, strict=True):
        *parents, field = path.split(".")
        holder = work
        for parent in parents:
            holder = vars(holder).setdefault(parent, SimpleNamespace())
        setattr(holder, field, _Array(thread, name, kind))
    with thread.block("if at < length"):
        thread.write("frame, row = frames[frame_place], rows[row_place]")
        step(thread, work, *settings)
    body = ["at, row_place, frame_place = cuda.grid(3)", *thread.declarations, *thread.lines]
    head = f"def {step.__name__}(frames, rows, length, {', '.join(names)}):"
    scope: dict[str, Any] = {
        "cuda": cuda,
        "math": math,
        "float32": np.float32,
        "__name__": __name__,
    }
    exec("\n    ".join([head, *body]), scope)
    return scope[step.__name__]
