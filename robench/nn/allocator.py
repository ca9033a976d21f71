"""glibc's allocator settings. This imports no torch, so the command line can call it as it starts."""

import ctypes
import platform

_tuned = False


def tune_allocator() -> None:
    """Keep freed memory for reuse. Only for a process that robench owns, since it cannot be undone.

    Otherwise glibc hands each freed batch of images back to the system, and pays for fresh pages on the next.
    """
    global _tuned
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 128 << 20)
        mallopt(mmap_threshold, 32 << 20)
        _tuned = True


def release_freed_memory() -> None:
    """Between jobs, hand back what `tune_allocator` kept, so that more episodes do not grow the process."""
    if _tuned:
        ctypes.CDLL(None).malloc_trim(0)
