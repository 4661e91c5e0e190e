"""What is peculiar to GPUs: lost devices, watchdogs and flushed subnormal floats."""

import math
import sys

import numpy as np
import pytest
from kernel_tools import churn, churned, needs_webgpu

from oxteam import UserError, kernel
from oxteam.kernels.distributed import devices
from oxteam.kernels.gpu import budget, engine, native, wgsl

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


def assert_right_or_refused(function, *arguments):
    """Which operations flush differs from one GPU to another."""
    try:
        found = function.over(64, backend="webgpu")(*arguments)
    except UserError as error:
        assert "takes floats below 1.2e-38 for zero" in str(error) and 'backend="cpu"' in str(error)
    else:
        np.testing.assert_allclose(found, function.over(64, backend="cpu", precision=32)(*arguments), rtol=2e-4)


@kernel
def magnified(at, case, small, large):
    """In each case a subnormal float is scaled back into the normal range."""
    x, r = small[at], large[at]
    if case < 4:
        return (
            2e30 * (r * r) ** -1.5 * r
            if case == 0
            else math.sqrt(x * x)
            if case == 1
            else x / r / r * 1e30
            if case == 2
            else math.exp(math.log(x) * 2) * 1e30
        )
    if case == 4:
        return (x * 4e-18 - x * 3.5e-18) * 1e30
    if case == 5:
        return ((r * r) ** -1.5 - (r * r * 2) ** -1.5) * 1e30
    return small[-1] * 1e30 if case == 6 else 1.0 if x * x > 0 else 0.0


@pytest.mark.parametrize("case", range(8))
def test_an_underflow_that_matters_is_never_silent(webgpu, monkeypatch, case):
    use_as_hardware(webgpu, monkeypatch)
    arguments = case, np.float32([1e-20] * 64 + [1e-40]), np.full(64, 1e10 if case == 2 else 6e12, np.float32)
    expected = magnified.over(64, backend="cpu")(*arguments)
    assert expected.min() > 1e-21
    np.testing.assert_allclose(magnified.over(64, spread=True)(*arguments), expected, rtol=2e-4)
    assert_right_or_refused(magnified, *arguments)


def test_subnormal_arguments_and_constants_and_a_loop_that_waits_for_zero_are_noticed():
    @kernel
    def halvings(at, x):
        count = 0
        while x > 0:
            x, count = x * 0.5, count + 1
        return count

    scaled = kernel(lambda at, x: x * 1e30)
    constant = kernel(lambda at, x: x * 1e-40)
    for function, x in (halvings, 1.0), (scaled, 1e-40), (constant, 1e30):
        assert_right_or_refused(function, x)


def test_an_underflow_that_does_not_matter_stays_on_the_gpu():
    @kernel
    def density(at, points, weight):
        total = 0.0
        for point in points:
            total += weight * math.exp(-((at[0] - point) ** 2))
        return total

    points = np.linspace(0, 30, 500, dtype=np.float32)
    found = density.over(64, backend="webgpu")(points, 50.0)
    np.testing.assert_allclose(found, density.over(64, backend="cpu")(points, 50.0), rtol=2e-4, atol=1e-32)


def test_division_by_the_largest_floats():
    x, y = np.float32([[1e38, 3e38, 1e10], [2e38, 3.3e38, 1e38]])
    found = kernel(lambda at, x, y: x[at] / y[at]).over(3, backend="webgpu")(x, y)
    np.testing.assert_allclose(found, x / y, rtol=1e-6)


def test_functions_of_large_arguments_are_right_or_refused():
    @kernel
    def hyperbolic(at, x, y):
        return math.sinh(-x), math.cosh(x), math.asinh(y), math.acosh(y), math.asinh(1 / x**4)

    found = hyperbolic.over(1, backend="webgpu")(89.0, 3e38)
    np.testing.assert_allclose(found[0], hyperbolic((0,), 89.0, 3e38), rtol=2e-4)
    periodic = kernel(lambda at, x, y: (math.sin(x), y % 0.75)).over(1, backend="webgpu")
    np.testing.assert_allclose(periodic(9e4, 1e6), [[math.sin(9e4), 0.25]], atol=2e-4)
    for arguments in (1e10, 1.0), (1.0, 1e10):
        with pytest.raises(UserError, match="cannot take the sine of an angle over 100,000, or the remainder"):
            periodic(*arguments)
