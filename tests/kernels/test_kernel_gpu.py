"""What is peculiar to GPUs: lost devices, watchdogs and flushed subnormal floats."""

import sys

import numpy as np
import pytest
from kernel_tools import churn, churned, needs_webgpu

from oxteam import UserError
from oxteam.kernels.distributed import devices
from oxteam.kernels.gpu import budget, engine, native

pytestmark = needs_webgpu
SEEDS = np.arange(301) * 7

# wgpu's own reaction to a lost device, which is to abort, follows in the second dispatch.
LOSES_ITS_DEVICE = """
from oxteam.kernels.gpu import process

class Server(process.WgpuServer):
    started = 0

    def start(self, dispatch):
        self.started += 1
        return super().start(dispatch)

    def resume(self):
        if self.started == 2:
            submit = self._device.queue.submit
            self._device.queue.submit = lambda commands: (self._device.destroy(), submit(commands))
        return super().resume()

process.WgpuServer = Server
process.main()
"""


def use_as_hardware(gpu_engine, monkeypatch):
    """So that backend="auto" takes even a software GPU."""
    registry = devices.DeviceRegistry(None, False)
    monkeypatch.setattr(native, "open_gpu", lambda: (gpu_engine, True))
    monkeypatch.setattr(devices, "_local_registry", lambda: registry)


def test_the_cpus_take_over_from_a_lost_gpu(monkeypatch, capsys):
    monkeypatch.setattr(native, "_COMMAND", (sys.executable, "-c", LOSES_ITS_DEVICE))
    gpu, reports = native.NativeGpu(0), []
    use_as_hardware(engine.GpuEngine(gpu), monkeypatch)
    try:
        for _ in range(2):
            found = churn.over((301, 37), spread=True, on_progress=reports.append)(SEEDS, 100)
            np.testing.assert_array_equal(found, churned(SEEDS, 37, 100))
            assert list(reports[-1].cells) == ["this machine"]
        assert capsys.readouterr().err.count("GPU stopped working") == 1
        with pytest.raises(UserError, match=r"No GPU can compute churn: this machine \(GPU\) was lost"):
            churn.over((301, 37), backend="webgpu")(SEEDS, 100)
    finally:
        gpu.close()


@pytest.mark.parametrize("round_seconds", [0, 1000])
def test_a_round_holds_bounded_work_until_the_gpu_proves_fast(webgpu, monkeypatch, round_seconds):
    work, run = [], webgpu.gpu.run

    def counted(dispatch, stop):
        if dispatch.title:
            work.append(dispatch.words[wgsl.Word.CELLS] * dispatch.words[wgsl.Word.MAX_ITERATIONS])
        return run(dispatch, stop)

    monkeypatch.setattr(webgpu.gpu, "run", counted)
    monkeypatch.setattr(budget, "_FIRST_STATEMENTS", 2**21)
    monkeypatch.setattr(budget, "_ROUND_SECONDS", round_seconds)
    use_as_hardware(engine.GpuEngine(webgpu.gpu), monkeypatch)
    found = churn.over((2, 700), backend="webgpu")(SEEDS, 1500)
    np.testing.assert_array_equal(found, churned(SEEDS[:2], 700, 1500))
    assert work[0] < 2**21 / 10  # the kernel has over ten statements
    assert max(work) > 700 * 1500 if round_seconds else max(work) < 2**21 / 10
