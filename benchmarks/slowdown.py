"""Pinning workers to cores, and making one of them slow."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import psutil

CORES = sorted(os.sched_getaffinity(0))


def pin(pid, core):
    for thread in psutil.Process(pid).threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, {core})


@contextmanager
def busy_loops(core, count):
    """A process that shares `core` with `count` loops runs at 1 / (count + 1) of its speed."""
    with ExitStack() as stack:
        for _ in range(count):
            # A session each: Linux may share a core out by session first, and by process second.
            loop = subprocess.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True)
            stack.callback(loop.wait)
            stack.callback(loop.kill)
            pin(loop.pid, core)
        yield
