"""Settings for a process that only runs one graph. A library leaves them to its caller."""

import ctypes
import platform
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # from glibc's malloc.h


def tune_process() -> None:
    """Give PyTorch one thread, and have glibc's allocator keep freed buffers."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # frames run side by side instead
    if platform.libc_ver()[0] == "glibc":
        # Keep freed buffers for the next batch, which would otherwise fault in every page anew.
        for setting in ((_TRIM_THRESHOLD, 2**28), (_MMAP_THRESHOLD, 2**25), (_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(*setting)
