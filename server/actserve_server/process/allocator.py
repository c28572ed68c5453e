"""Makes glibc give back what large requests and dropped versions leave. With another C library, it does nothing."""

import ctypes

from actserve_server.settings import MIB

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def return_large_blocks() -> None:
    """Left alone, glibc keeps freed blocks of up to 32 MiB, each for the thread that had it."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 4 * MIB)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 8 * MIB)


def trim() -> None:
    """For the small blocks, which it keeps until it is asked."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
