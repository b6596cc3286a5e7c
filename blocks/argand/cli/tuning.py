"""Settings for a process that does nothing but receive. A library must leave these to its caller."""

import ctypes
import gc
import platform

import numba
import torch

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # from glibc's malloc.h


def tune_process() -> int:
    """Returns how many cores the process may use."""
    torch.set_num_threads(1)  # frames run side by side instead
    gc.freeze()  # a full collection over PyTorch's modules would stall a stream for 0.1 s
    if platform.libc_ver()[0] == "glibc":
        # Keep freed buffers for the next batch, which would otherwise fault in every page anew.
        for setting in ((_TRIM_THRESHOLD, 2**28), (_MMAP_THRESHOLD, 2**25), (_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(*setting)
    return numba.config.NUMBA_DEFAULT_NUM_THREADS
