"""Running compiled code on torch's own threads.

A pool of Numba's would spin against torch's, ignore `torch.set_num_threads`, and end a forked child.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_int64, c_void_p
from pathlib import Path

import torch

_Kernel = ctypes.CFUNCTYPE(None, c_int64, c_int64, c_void_p)


def _find_parallel_for() -> Callable[..., int] | None:
    """It is part of torch's stable C interface, from 2.10 on."""
    for name in ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll"):
        with suppress(OSError, AttributeError):
            function = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / name)).torch_parallel_for
            function.argtypes = c_int64, c_int64, c_int64, c_void_p, c_void_p
            return function
    return None


_parallel_for = _find_parallel_for()


def _stay_serial() -> None:
    """OpenMP's threads do not survive a fork, and a child that asks for them waits for ever.

    A fork server, from which workers start, only imports. It has no such threads, so its children may have their own.
    """
    global _parallel_for
    forker = sys._getframe().f_back
    if forker is None or forker.f_globals.get("__name__") != "multiprocessing.forkserver":
        _parallel_for = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stay_serial)


def are_available() -> bool:
    return _parallel_for is not None


def spread(kernel: int, length: int, grain: int, task: "ctypes.Array[c_int64]") -> None:
    """Call the C function at `kernel` as `(begin, end, task)`, on parts of `range(length)` of `grain` or more."""
    if _parallel_for is None:
        _Kernel(kernel)(0, length, task)
    elif _parallel_for(0, length, grain, kernel, task):
        raise RuntimeError("torch could not start its threads")
