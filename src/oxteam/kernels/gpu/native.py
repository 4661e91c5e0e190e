"""This machine's GPU, of any make, through wgpu.

wgpu aborts its process when a device is lost, as after a driver's reset. So it runs in a child: see process.py.
"""

import atexit
import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oxteam.errors import missing_extra
from oxteam.kernels.call import StopFlag
from oxteam.kernels.faults import Declined
from oxteam.kernels.gpu.device import Dispatch
from oxteam.kernels.gpu.engine import GpuEngine
from oxteam.report.progress import say

_COMMAND = (sys.executable, "-P", "-m", f"{__package__}.process")
_PIPE_BYTES = 2**20  # the most that Linux allows by default
_LOST = "was lost, and stays out until Python restarts"
_lock = threading.Lock()
_opened: dict[int, tuple["NativeGpu", GpuEngine]] = {}


def open_gpu(number: int = 0) -> tuple[GpuEngine, bool]:
    """Its engine, and whether it is hardware. Raises `Declined` if there is none."""
    if find_spec("wgpu") is None:
        raise Declined(missing_extra("webgpu"))
    with _lock:
        if number not in _opened:
            _opened[number] = (gpu := NativeGpu(number)), GpuEngine(gpu)
        gpu, engine = _opened[number]
        return engine, gpu.is_hardware


@atexit.register
def close_gpus() -> None:
    with _lock:
        while _opened:
            _opened.popitem()[1][0].close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_opened.clear)


@dataclass(eq=False)
class _Buffer:
    key: int


class NativeGpu:
    """A lost one is not reopened: the same kernel might reset it again, and Windows stops after a few resets."""

    def __init__(self, number: int) -> None:
        self._lock, self._is_open = threading.RLock(), False
        self._process = subprocess.Popen(
            _COMMAND,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))},
            start_new_session=True,  # out of reach of Ctrl-C
        )
        # The garbage collector may drop a buffer in the middle of a request, so another thread frees it.
        self._unused: SimpleQueue[int | None] = SimpleQueue()
        try:
            self._widen_pipes()
            limits, self.is_hardware = self._request("open", number)
        except Declined:
            self.close()
            raise
        self._is_open = True
        self.buffer_bytes = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 2**31) - 4
        self.storage_buffers = limits["max-storage-buffers-per-shader-stage"]
        threading.Thread(target=self._free_unused, name="oxteam-gpu-buffers", daemon=True).start()

    def close(self) -> None:
        self._is_open = False
        self._unused.put(None)
        self._process.kill()
        self._process.wait()
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with suppress(OSError):
                pipe.close()

    def upload(self, array: NDArray[Any], rows: Sequence[range]) -> _Buffer:
        parts = [array[run.start : run.stop].reshape(-1).view(np.uint8) for run in rows]
        size = sum(part.size for part in parts)
        if len(parts) > 1 or size % 4 or not size:
            parts = [np.concatenate([*parts, np.zeros(4 - size % 4, np.uint8)])]
        buffer = _Buffer(self._request("upload", pickle.PickleBuffer(parts[0].data)))
        weakref.finalize(buffer, self._unused.put, buffer.key).atexit = False
        return buffer

    def run(self, dispatch: Dispatch, stop: StopFlag) -> bytes:
        with self._lock:
            result = self._request("start", replace(dispatch, arrays=[buffer.key for buffer in dispatch.arrays]))
            while result is None:
                stop.check()
                result = self._request("resume")
            return result  # type: ignore[no-any-return]

    def _request(self, method: str, *args: object) -> Any:
        assert self._process.stdin and self._process.stdout
        with self._lock:
            try:
                pickle.dump((method, args), self._process.stdin, 5)
                self._process.stdin.flush()
                reply = pickle.load(self._process.stdout)
            except (EOFError, OSError, ValueError, pickle.UnpicklingError):  # ValueError: the pipes are closed
                if self._is_open:
                    say("This machine's GPU stopped working. Kernels will do without it until Python restarts.")
                self.close()
                raise Declined("could not open its GPU" if method == "open" else _LOST) from None
        if isinstance(reply, Declined):
            raise reply
        return reply

    def _widen_pipes(self) -> None:
        """Arrays pass several times as fast."""
        if sys.platform == "linux":
            import fcntl

            for pipe in filter(None, (self._process.stdin, self._process.stdout)):
                with suppress(OSError):  # the user has many pipes already
                    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def _free_unused(self) -> None:
        for key in iter(self._unused.get, None):
            with suppress(Declined):
                self._request("free", key)
