"""What the kernels are compiled for, and how their code is kept on disk."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import codegen, config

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


def kernel(function: Callable[..., Any], signature: Any = None, variant: str = "") -> Any:
    """Compile with Numba, to release the GIL and be kept on disk.

    Numba notices changes only to a function's own file, so its name is made to follow all sources.
    """
    function.__qualname__ += "_" + hashlib.sha256(_SOURCES + variant.encode()).hexdigest()[:12]
    options = {"error_model": "numpy", "fastmath": {"contract", "nsz"}}
    return numba.njit(signature, nogil=True, cache=True, **options)(function)
