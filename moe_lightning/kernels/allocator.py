"""Keeps the C allocator from giving a step's memory back to the system."""

import ctypes
import os
import platform

# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def keep_freed_memory() -> bool:
    """Have this process reuse the memory that it frees. Returns whether the setting took effect.

    By default glibc returns large blocks to the system at once, so each training step on a CPU pays a page
    fault for every 4 kB of its activations. With this setting the process stays at its peak size instead.
    A user who has tuned malloc through the environment keeps their own choice.
    """
    tuned = any(name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ)
    if tuned or platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    return bool(mallopt(M_MMAP_MAX, 0) and mallopt(M_TRIM_THRESHOLD, -1))
