"""Properties and settings of the host that need no numeric library."""

import atexit
import ctypes
import gc
import os
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4


def usable_cores() -> int:
    """The number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def collect_garbage_seldom() -> None:
    """For a process of our own. The garbage collector would otherwise scan the objects of torch
    many times as it is imported, and once more at exit: a second or so in all."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def keep_freed_memory() -> None:
    """Make glibc reuse freed blocks rather than hand them back to the kernel.

    A network frees and allocates megabytes at every layer. By default each of those is a fresh
    mapping whose pages fault in one by one, which can take as long as the arithmetic.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    mallopt(_M_TOP_PAD, 64 << 20)
