"""What the kernels are compiled for, and how their code is kept on disk."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import codegen, config, cpu

_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_PACKAGE = Path(__file__).parent.parent
_SOURCES = hashlib.sha256(
    b"".join(
        path.read_bytes()
        for folder in ("kernels", "phy", "waveform")
        for path in sorted((_PACKAGE / folder).glob("*.py"))
    )
).digest()

VECTOR_BYTES = 64 if "+avx512bw" in _FEATURES else 32
"""One AVX-512 or AVX2 register, or two of NEON's. Anything wider would spill registers."""
# Numba's own 32 would leave half of a kernel's arrays with every AVX-512 vector across cache lines.
cpu.CPUContext.get_preferred_array_alignment = lambda context, kind: VECTOR_BYTES


def kernel(
    function: Callable[..., Any], signature: Any = None, variant: str = "", allocates: bool = True
) -> Any:
    """Compile with Numba, to release the GIL and be kept on disk.

    Numba notices changes only to a function's own file, so its name is made to follow all sources.
    Pass named tuples in as plain ones, whose types Numba tells far sooner.
    """
    function.__qualname__ += "_" + hashlib.sha256(_SOURCES + variant.encode()).hexdigest()[:12]
    options = {"error_model": "numpy", "fastmath": {"contract", "nsz"}, "_nrt": allocates}
    return numba.njit(signature, nogil=True, cache=True, **options)(function)


def lean(function: Callable[..., Any], signature: Any = None) -> Any:
    """A kernel that neither makes nor returns an array, so its slices need no atomic counting."""
    return kernel(function, signature, allocates=False)
