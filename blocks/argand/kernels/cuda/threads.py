"""Traces the CPU's detector kernels for CUDA, where a lane is one float in one thread.

The trace is kept as Python statements, which Numba compiles and its CUDA simulator can run.
"""

import math
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import numpy as np

from argand.kernels.lanes import EXP_LIMIT, Complex, Lanes

_OPERATORS = {"fadd": "+", "fsub": "-", "fmul": "*", "fdiv": "/"}


class _Program:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.depth = 2

    def write(self, statement: str) -> None:
        self.lines.append("    " * self.depth + statement)

    def value(self, expression: str) -> "Scalar":
        name = f"v{len(self.lines)}"
        self.write(f"{name} = {expression}")
        return Scalar(self, name)


class Scalar(Lanes):
    """`builder` is the program, and `value` a variable in it."""

    def like(self, number: Lanes | float) -> Lanes:
        return number if isinstance(number, Lanes) else Scalar(self.builder, f"float32({number})")

    def __neg__(self) -> Lanes:
        return self.builder.value(f"-{self.value}")

    def exp(self) -> Lanes:
        return self.at_least(-EXP_LIMIT).at_most(EXP_LIMIT)._call("exp")

    def log(self) -> Lanes:
        return self._call("log")

    def repeat(
        self, count: int, step: Callable[[Any, list[Lanes]], list[Lanes]], state: list[Lanes]
    ) -> list[Lanes]:
        program = self.builder
        cells = [program.value(own.value) for own in state]
        program.write(f"for index in range({count}):")
        program.depth += 1
        # Through copies, as one cell's new value may be another's old one.
        for cell, new in zip(
            cells, [program.value(v.value) for v in step("index", cells)], strict=True
        ):
            program.write(f"{cell.value} = {new.value}")
        program.depth -= 1
        return cells

    def _apply(self, instruction: str, other: Lanes | float) -> Lanes:
        return self.builder.value(
            f"{self.value} {_OPERATORS[instruction]} {self.like(other).value}"
        )

    def _choose(self, comparison: str, other: Lanes | float) -> Lanes:
        choose = "max" if comparison == ">" else "min"
        return self.builder.value(f"{choose}({self.value}, {self.like(other).value})")

    def _call(self, name: str) -> Lanes:
        return self.builder.value(f"float32(math.{name}({self.value}))")


class _Array:
    """Stands in for `argand.kernels.tracing.Array`."""

    def __init__(self, program: _Program, name: str) -> None:
        self._program, self._name = program, name

    def real(self, *index: int) -> Lanes:
        return self._program.value(self._item("frame", *index, "at"))

    def complex(self, *index: int) -> Complex:
        both = self.real(*index).value
        return Complex(self._program.value(f"{both}.real"), self._program.value(f"{both}.imag"))

    def shared(self, *index: Any) -> Lanes:
        return self._program.value(self._item(*index))

    def store(self, value: Lanes | Complex, *index: int) -> None:
        text = (
            value.value
            if isinstance(value, Lanes)
            else f"complex({value.re.value}, {value.im.value})"
        )
        self._program.write(f"{self._item('frame', *index, 'at')} = {text}")

    def _item(self, *index: Any) -> str:
        return f"{self._name}[{', '.join(map(str, index))}]"


@cache
def trace(body: Callable[..., None], arrays: int, *settings: Hashable) -> Callable[..., None]:
    """body(*settings, *arrays) as a function for `cuda.jit`, with a thread for each element."""
    from numba import cuda

    program, names = _Program(), [f"a{n}" for n in range(arrays)]
    body(*settings, *(_Array(program, name) for name in names))
    head = [
        f"def {body.__name__}({', '.join(names)}):",
        "    at, frame = cuda.grid(2)",
        "    if at < a0.shape[2]:",
    ]
    scope: dict[str, Any] = {
        "cuda": cuda,
        "math": math,
        "float32": np.float32,
        "__name__": __name__,
    }
    exec("\n".join(head + program.lines), scope)
    return scope[body.__name__]
