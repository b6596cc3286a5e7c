"""Settings for a process that does nothing but receive. A library leaves these to its caller."""

import ctypes
import platform

import numba
import torch

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # from glibc's malloc.h


def tune_process(live: bool) -> int:
    """Returns how many threads to use. A live stream's radio and socket need a core too."""
    torch.set_num_threads(1)  # frames run side by side instead
    if platform.libc_ver()[0] == "glibc":
        # Keep freed buffers for the next batch, which would otherwise fault in every page anew.
        for setting in ((_TRIM_THRESHOLD, 2**28), (_MMAP_THRESHOLD, 2**25), (_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(*setting)
    return max(1, numba.config.NUMBA_DEFAULT_NUM_THREADS - live)
