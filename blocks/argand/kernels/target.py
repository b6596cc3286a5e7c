"""What the kernels need to know of the processor that they are compiled for."""

from numba.core import codegen, config

_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES

VECTOR_BYTES = 64 if "+avx512bw" in _FEATURES else 32
"""One AVX-512 or AVX2 register, or two of NEON's. Anything wider would spill registers."""
