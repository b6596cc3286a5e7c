"""Running a traced step on tensors of its caller's."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch

from argand.kernels.cuda.driver import Gpu
from argand.kernels.cuda.language import Kernel
from argand.kernels.cuda.memory import Binding, Program, borrow
from argand.kernels.cuda.sites import sites
from argand.kernels.cuda.slots import Schema, Step, given

_TYPES = {torch.cfloat: np.complex64, torch.float: np.float32, torch.int: np.int32}
_COUNTS = "frames", "rows", "positions"
_THREADS = 128  # some steps need many registers


def _axes(name: str, count: int) -> list[str]:
    return [f"{name}_{axis}" for axis in range(count)]


@cache
def step_program(
    step: Callable[..., None], arrays: tuple[tuple[str, torch.dtype, int], ...], *settings: Hashable
) -> tuple[Any, Program]:
    """For arrays of these names, types and numbers of axes. Each axis has a size of its own."""
    slots = {name: given(_TYPES[kind], " ".join(_axes(name, axes))) for name, kind, axes in arrays}
    schema = type(step.__name__, (Schema,), slots | {"counts": _COUNTS})

    def kernel(k: Kernel, w: Any) -> None:
        for site, work in sites(k, w, w.size.frames, w.size.rows, w.size.positions):
            step(site, work, *settings)

    kernel.__name__ = step.__name__
    return schema, Program(schema, [Step(kernel, (), _THREADS)])


@lru_cache(1024)
def _binding(schema: Any, counts: tuple[int, ...], shapes: tuple[torch.Size, ...]) -> Binding:
    sizes = dict(zip(_COUNTS, counts, strict=True))
    for slot, shape in zip(schema.slots().values(), shapes, strict=True):
        sizes |= zip(slot.axes, shape, strict=True)
    return Binding(schema, [], **sizes)


def launch(
    gpu: Gpu, step: Callable[..., None], work: Any, sites: Sequence[int], *settings: int
) -> None:
    """Run a step on a named tuple of tensors, at so many frames, rows and positions.

    Those that it writes must be contiguous.
    """
    tensors = {name: each.contiguous() for name, each in work._asdict().items()}
    arrays = tuple((name, each.dtype, each.ndim) for name, each in tensors.items())
    schema, program = step_program(step, arrays, *settings)
    binding = _binding(schema, tuple(sites), tuple(each.shape for each in work))
    arena = borrow(gpu, binding, **tensors)
    arena.replay(program)
    arena.give_back()
