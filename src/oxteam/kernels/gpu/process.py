"""The child process that uses wgpu. It reads pickled requests from standard input, and ends when that closes."""

import itertools
import os
import pickle
import signal
import struct
import sys
from functools import lru_cache
from typing import Any

from oxteam.kernels.faults import Declined
from oxteam.kernels.gpu.device import Dispatch, Status

_BEST_FIRST = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")


class WgpuServer:
    """Each public method is a request."""

    def __init__(self) -> None:
        self._arrays: dict[int, Any] = {}
        self._keys = itertools.count()
        self._pipeline = lru_cache(maxsize=128)(self._compile)

    def open(self, number: int) -> tuple[dict[str, int], bool]:
        """Returns that GPU's limits, and whether it is hardware."""
        import wgpu
        from wgpu.backends.wgpu_native.extras import set_instance_extras

        if sys.platform == "linux" and "XDG_RUNTIME_DIR" not in os.environ:
            os.environ.setdefault("NODEVICE_SELECT", "1")  # or Mesa prints errors as it looks for a screen
        set_instance_extras(backends=["Primary"])  # OpenGL would list each GPU again
        adapters = sorted(wgpu.gpu.enumerate_adapters_sync(), key=lambda a: _BEST_FIRST.index(a.info["adapter_type"]))
        if not adapters:
            raise Declined("has no GPU with a Vulkan, Metal or DirectX 12 driver")
        adapter = adapters[min(number, len(adapters) - 1)]
        self._device = adapter.request_device_sync()
        return dict(adapter.limits), adapter.info["adapter_type"] != "CPU"

    def upload(self, content: bytes) -> int:
        buffer = self._device.create_buffer_with_data(data=content, usage="STORAGE")
        self._arrays[key := next(self._keys)] = buffer
        return key

    def free(self, key: int) -> None:
        self._arrays.pop(key).destroy()

    def start(self, dispatch: Dispatch) -> pickle.PickleBuffer | None:
        """Run its first round. Returns binding 1, or None if it must be resumed."""
        device, words = self._device, struct.pack(f"<{len(dispatch.words)}I12x", *dispatch.words)
        pipeline, layout = self._pipeline(dispatch.shader, len(dispatch.arrays))
        out = device.create_buffer(size=max(dispatch.out_bytes, 64), usage="STORAGE|COPY_SRC|COPY_DST")
        state = device.create_buffer(size=max(dispatch.state_bytes, 4), usage="STORAGE")
        buffers = [device.create_buffer_with_data(data=words, usage="UNIFORM"), out, state]
        buffers += [self._arrays[key] for key in dispatch.arrays]
        entries = [{"binding": at, "resource": {"buffer": buffer}} for at, buffer in enumerate(buffers)]
        self._running: Any = dispatch, pipeline, device.create_bind_group(layout=layout, entries=entries), out
        return self.resume()

    def resume(self) -> pickle.PickleBuffer | None:
        device, (dispatch, pipeline, group, out) = self._device, self._running
        encoder = device.create_command_encoder()
        encoder.clear_buffer(out, 4 * Status.PAUSED, 4)
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, group)
        compute.dispatch_workgroups(dispatch.groups)
        compute.end()
        device.queue.submit([encoder.finish()])
        if dispatch.state_bytes:
            status = device.queue.read_buffer(out, 0, 4 * Status.END).cast("I")
            if status[Status.PAUSED] and not status[Status.FAULTS] and status[Status.ROUNDS] != dispatch.max_rounds:
                return None
        self._running = None
        return pickle.PickleBuffer(device.queue.read_buffer(out, 0, dispatch.out_bytes))

    def _compile(self, shader: str, arrays: int) -> tuple[Any, Any]:
        device, kinds = self._device, ["uniform", "storage", "storage", *["read-only-storage"] * arrays]
        entries = [{"binding": at, "visibility": "COMPUTE", "buffer": {"type": kind}} for at, kind in enumerate(kinds)]
        layout = device.create_bind_group_layout(entries=entries)
        stage = {"module": device.create_shader_module(code=shader), "entry_point": "main"}
        whole = device.create_pipeline_layout(bind_group_layouts=[layout])
        return device.create_compute_pipeline(layout=whole, compute=stage), layout


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Windows, Ctrl-C reaches every process of the console
    server, replies = WgpuServer(), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing that a GPU's driver prints is taken for a reply
    try:
        while True:
            method, args = pickle.load(sys.stdin.buffer)
            try:
                reply = getattr(server, method)(*args)
            except Exception as error:
                reply = error if isinstance(error, Declined) else Declined(f"failed: {error}")
            pickle.dump(reply, replies, 5)
            replies.flush()
    except (EOFError, OSError, pickle.UnpicklingError):
        os._exit(0)  # at once, as wgpu's own clean-up waits for the GPU


if __name__ == "__main__":
    main()
