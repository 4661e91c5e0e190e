"""This machine's GPU, of any make, through wgpu."""

import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oxteam.errors import missing_extra
from oxteam.kernels.call import StopFlag
from oxteam.kernels.faults import Declined
from oxteam.kernels.gpu.device import Dispatch, Status
from oxteam.kernels.gpu.engine import GpuEngine

_BEST_FIRST = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")
_lock = threading.Lock()


def open_gpu(number: int = 0) -> tuple[GpuEngine, bool]:
    """Its engine, and whether it is hardware. Raises `Declined` if there is none."""
    with _lock:
        if not (adapters := _adapters()):
            raise Declined("has no GPU with a Vulkan, Metal or DirectX 12 driver")
        adapter = adapters[min(number, len(adapters) - 1)]
        return _engine(adapter), adapter.info["adapter_type"] != "CPU"


@cache
def _engine(adapter: Any) -> GpuEngine:
    return GpuEngine(NativeGpu(adapter))


@cache
def _adapters() -> list[Any]:
    try:
        import wgpu
        from wgpu.backends.wgpu_native.extras import set_instance_extras
    except ImportError:
        raise Declined(missing_extra("webgpu")) from None
    if sys.platform == "linux" and "XDG_RUNTIME_DIR" not in os.environ:
        os.environ.setdefault("NODEVICE_SELECT", "1")  # or Mesa prints errors as it looks for a screen
    with suppress(RuntimeError):  # the user's own code has set wgpu up
        set_instance_extras(backends=["Primary"])  # OpenGL would list each GPU again
    return sorted(
        wgpu.gpu.enumerate_adapters_sync(), key=lambda adapter: _BEST_FIRST.index(adapter.info["adapter_type"])
    )


class NativeGpu:
    def __init__(self, adapter: Any) -> None:
        import wgpu

        limits = adapter.limits
        self.buffer_bytes = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 2**31) - 4
        self.storage_buffers = limits["max-storage-buffers-per-shader-stage"]
        self._error, self._lock = wgpu.GPUError, threading.Lock()
        self._pipeline = lru_cache(maxsize=128)(self._compile)
        try:
            self._device = adapter.request_device_sync()
        except RuntimeError as error:
            raise Declined(f"could not open its GPU: {error}") from error

    def upload(self, array: NDArray[Any], rows: Sequence[range]) -> Any:
        parts = [array[run.start : run.stop].reshape(-1).view(np.uint8) for run in rows]
        size = sum(part.size for part in parts)
        if len(parts) > 1 or size % 4 or not size:
            parts = [np.concatenate([*parts, np.zeros(4 - size % 4, np.uint8)])]
        try:
            with self._lock:
                return self._device.create_buffer_with_data(data=parts[0], usage="STORAGE")
        except self._error as error:
            raise Declined(f"could not hold an array: {error}") from error

    def run(self, dispatch: Dispatch, stop: StopFlag) -> bytes:
        try:
            with self._lock:
                return self._run(dispatch, stop)
        except self._error as error:
            raise Declined(f"failed: {error}") from error

    def _run(self, dispatch: Dispatch, stop: StopFlag) -> bytes:
        device, words = self._device, np.array([*dispatch.words, 0, 0, 0], np.uint32)
        pipeline, layout = self._pipeline(dispatch.shader, len(dispatch.arrays))
        out = device.create_buffer(size=max(dispatch.out_bytes, 64), usage="STORAGE|COPY_SRC|COPY_DST")
        state = device.create_buffer(size=max(dispatch.state_bytes, 4), usage="STORAGE")
        buffers = [device.create_buffer_with_data(data=words, usage="UNIFORM"), out, state, *dispatch.arrays]
        entries = [{"binding": at, "resource": {"buffer": buffer}} for at, buffer in enumerate(buffers)]
        group = device.create_bind_group(layout=layout, entries=entries)
        while True:
            encoder = device.create_command_encoder()
            encoder.clear_buffer(out, 4 * Status.PAUSED, 4)
            compute = encoder.begin_compute_pass()
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, group)
            compute.dispatch_workgroups(dispatch.groups)
            compute.end()
            device.queue.submit([encoder.finish()])
            if not dispatch.state_bytes:
                break
            status = device.queue.read_buffer(out, 0, 4 * Status.END).cast("I")
            if status[Status.FAULTS] or not status[Status.PAUSED]:
                break
            stop.check()
        return bytes(device.queue.read_buffer(out, 0, dispatch.out_bytes))

    def _compile(self, shader: str, arrays: int) -> tuple[Any, Any]:
        device, kinds = self._device, ["uniform", "storage", "storage", *["read-only-storage"] * arrays]
        entries = [{"binding": at, "visibility": "COMPUTE", "buffer": {"type": kind}} for at, kind in enumerate(kinds)]
        layout = device.create_bind_group_layout(entries=entries)
        stage = {"module": device.create_shader_module(code=shader), "entry_point": "main"}
        whole = device.create_pipeline_layout(bind_group_layouts=[layout])
        return device.create_compute_pipeline(layout=whole, compute=stage), layout
