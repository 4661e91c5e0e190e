"""How executors' memory is allocated under glibc. Elsewhere, these settings do nothing."""

import ctypes
import platform
import sys

_M_MMAP_THRESHOLD, _M_MMAP_MAX = -3, -4

# glibc hands large blocks back to the system, and faulting them in again each step costs 6% of the time.
ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
if sys.platform == "linux":
    ENVIRONMENT["THP_MEM_ALLOC_ENABLE"] = "1"  # torch then asks for huge pages, which fault far more cheaply

# Kept blocks fragment the heap by over half of a slice's activations. Past this many bytes, that outweighs the 6%.
LARGE_ACTIVATIONS = 500_000_000


def hand_back_large_blocks() -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
