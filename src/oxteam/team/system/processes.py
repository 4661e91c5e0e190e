"""What processes and waits need, in order to behave on Windows as they do elsewhere."""

import ctypes
import io
import os
import struct
import sys
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")

WAKE_SECONDS = 0.25  # Ctrl-C cannot interrupt a wait on Windows, so a long one is made of short ones

_PR_SET_CHILD_SUBREAPER = 36
_EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE = 9, 0x2000
_LIMITS = struct.Struct("<16xI124x")  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which only LimitFlags is set


def result_of(future: Future[T]) -> T:
    """`future.result()`, which Ctrl-C can interrupt. The future's own waits may then leave its lock held."""
    done: SimpleQueue[Future[T]] = SimpleQueue()
    future.add_done_callback(done.put)
    while True:
        with suppress(Empty):
            done.get(timeout=WAKE_SECONDS)
            break
    return future.result()


def take_standard_input() -> io.FileIO:
    """Returns the pipe, and leaves the null device in its place. Call it before a thread waits on the pipe.

    On Windows, a waiting read blocks every other use of that pipe. Starting a child, or loading a library such as
    NumPy's, looks at standard input and would hang (python/cpython#78961).
    """
    pipe, null = io.FileIO(os.dup(0)), os.open(os.devnull, os.O_RDONLY)
    os.dup2(null, 0)
    os.close(null)
    return pipe


def hold_descendants() -> None:
    """On Linux, orphans become this process's children. On Windows, they all end with it, even if it is killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    elif sys.platform == "win32":
        kernel, this_process = ctypes.WinDLL("kernel32"), ctypes.c_void_p(-1)
        kernel.CreateJobObjectW.restype = ctypes.c_void_p
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))  # its only handle, which closes at this one's end
        kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, _LIMITS.pack(_KILL_ON_JOB_CLOSE), _LIMITS.size)
        kernel.AssignProcessToJobObject(job, this_process)
