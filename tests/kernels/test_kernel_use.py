"""Kernels as users meet them: refusals, notebooks, the cache, Ctrl-C, awaiting, and the examples."""

import asyncio
import signal
import sys

import numpy as np
import psutil
import pytest
from commands import run, started, wait_until
from kernel_tools import EXAMPLES, endless, example, needs_webgpu
from PIL import Image
from scipy import ndimage

from oxteam import UserError, jit, kernel
from oxteam.kernels.cpu.compiled import compiled
from oxteam.kernels.distributed import devices
from oxteam.kernels.gpu import native

OUTSIDE = {
    "a[0] = 1": "cannot change an array",
    "x = [n for n in a]": "comprehension",
    "x = a[at[0] :]": "slice",
    "x = a + 1": "1 to 256 numbers, and this has 300",
    "x = a.std()": r"\.std of an array",
    "x = np.linalg.inv(a)": "cannot call np.linalg.inv",
    "x = a[:2] + a[:3]": r"shapes \(2,\) and \(3,\)",
    "x = np.zeros(at[0])": "must be constant",
    "x = np.random.rand()": "cannot call np.random.rand",
    "x = a[0.5]": "not a float",
    "x = a[0, 0]": "a has 1 axis",
    "x = 1j": "`1j`",
    "x = {1: 2}": "cannot have",
    "x = 'a' + 1": "not a str",
    "x = nowhere": "nowhere is not defined",
    "x = x + 1": "before it has a value",
    "x = subject(at, a)": "calls itself",
    "x, y = at": "unpacks a tuple of 1 into 2",
    "x = np.sqrt(1, 2)": "cannot take 2 arguments",
    "x = a[0] * 2**64 + at[0] * 2**64": "64 bits",
    "x = a if at[0] else 1": "either an array or an int",
    "print(at)": 'backend="python"',
    "import os": "`import`",
    "with a: pass": "`with`",
}


@pytest.mark.parametrize("line", OUTSIDE)
def test_what_is_outside_the_subset_is_refused_at_its_line(line, tmp_path):
    (path := tmp_path / "mine.py").write_text(f"import numpy as np\ndef subject(at, a):\n    {line}\n    return 1\n")
    exec(compile(path.read_text(), path, "exec"), scope := {})
    with pytest.raises(UserError, match=OUTSIDE[line]) as caught:
        kernel(scope["subject"]).over(2)(np.ones(300))
    assert str(caught.value).startswith(f"{path}, line 3:\n    {line}\n")
    assert "team.map" in str(caught.value)


def test_bad_calls_name_their_cause():
    @kernel
    def copy(at, a):
        if at[0] < 5:
            return a[at]

    one = kernel(lambda at, a: 1)
    calls = {
        "returns a float or None": lambda: copy.over(1)([1.0]),
        "1, 2 or 3 whole numbers": lambda: one.over((1, 1, 1, 1)),
        r"not \(2.5,\)": lambda: one.over((2.5,)),
        "one of auto, cpu": lambda: one.over(1, backend="cuda"),
        "dtype must be": lambda: one.over(1, dtype=complex),
        "must be a Team": lambda: one.over(3, 4),
        "missing a required argument: 'a'": lambda: one.over(1)(),
        "a is an array of complex128": lambda: one.over(1)(np.ones(2, complex)),
        "a cannot be read as an array": lambda: one.over(1)([[1], [1, 2]]),
        "masked": lambda: one.over(1)(np.ma.masked_equal([1, 2], 1)),
        "fit in 64 bits": lambda: one.over(1)(2**63),
        "The output would take 8,000,000.0 GB": lambda: one.over((10**5,) * 3)(1),
        "no source": lambda: kernel(eval("lambda at: 1")),
        "first argument is the cell": lambda: kernel(lambda: 1),
    }
    for words, call in calls.items():
        with pytest.raises(UserError, match=words):
            call()


def test_a_notebook_can_define_redefine_await_and_show(tmp_path):
    cells = [
        "import oxteam, sys\ndef shade(i):\n    return i / 2",
        "@oxteam.kernel\ndef ramp(at):\n    return shade(at[1])",
        "assert ramp.over((1, 3))().tolist() == [[0, 0.5, 1]]",
        "def shade(i):\n    return 1 - i / 2",
        "assert (await ramp.over((1, 3)).run_async()).tolist() == [[1, 0.5, 0]]",
        "assert 'image/png' in get_ipython().display_formatter.format(ramp.over((1, 3), image=True)())[0]",
        "assert not {'torch', 'numba', 'distributed'} & set(sys.modules)",
    ]
    script = "from IPython import InteractiveShell as S\nshell = S.instance()\n"
    script += f"for cell in {cells!r}:\n    shell.run_cell(cell, store_history=True).raise_error()"
    done = run([sys.executable, "-c", script], env={"IPYTHONDIR": str(tmp_path)})
    assert done.returncode == 0, done.stdout + done.stderr


def test_machine_code_is_kept_on_disk_and_a_damaged_copy_is_not_run(tmp_path, monkeypatch):
    monkeypatch.setenv("OXTEAM_HOME", str(tmp_path))
    compilations, real = [], jit._machine_code
    monkeypatch.setattr(jit, "_machine_code", lambda text: compilations.append(text) or real(text))
    launch = kernel(lambda at, n: at[0] * n + 12345).over(64)
    for n, expected in (1, 1), (2, 1), (3, 2):
        assert launch(n)[1] == 12345 + n and len(compilations) == expected
        compiled.cache_clear()
        (file,) = tmp_path.glob("cache/kernels-1/*")
        if n == 2:
            file.write_bytes(file.read_bytes()[:-9] + b"damaged!!")


def test_ctrl_c_ends_a_loop_that_would_not():
    script = "from kernel_tools import *\nlaunch = endless.over(99, on_join=lambda _: print(flush=True))\nlaunch(1)"
    with started([sys.executable, "-c", script], cwd=EXAMPLES.parents[1] / "tests" / "kernels") as process:
        process.stdout.readline()
        used = psutil.Process(process.pid).cpu_times
        begun = used().user
        wait_until(lambda: used().user > begun + 0.5, process)
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate()[1]


def test_cancelling_an_awaited_call_stops_it(backend):
    async def cancel():
        begun, loop = asyncio.Event(), asyncio.get_running_loop()
        launch = endless.over(99, backend=backend, on_join=lambda _: loop.call_soon_threadsafe(begun.set))
        assert set(await launch.run_async(0)) == {0}
        begun.clear()
        task = asyncio.create_task(launch.run_async(1))
        await begun.wait()
        await asyncio.wait([task], timeout=0.2)
        assert task.cancel()

    asyncio.run(cancel())  # which waits for the call's thread
    assert set(endless.over(99, backend=backend)(-1)) == {-1}


@needs_webgpu
def test_a_gpu_and_the_cores_share_a_call_and_the_cores_take_what_it_cannot(monkeypatch):
    engine = native.open_gpu()[0]
    monkeypatch.setattr(native, "open_gpu", lambda: (engine, True))
    monkeypatch.setattr(devices, "_local_registry", lambda: devices.DeviceRegistry(None, False))
    cube, reports = kernel(lambda at, n: (n + at[0]) ** 3), []
    for n, workers in (0, {"this machine", "this machine (GPU)"}), (10_000, {"this machine"}):
        found = cube.over(1000, spread=True, on_progress=reports.append)(n)
        np.testing.assert_array_equal(found, np.arange(n, n + 1000) ** 3)
        assert set(reports[-1].cells) == workers


def test_without_wgpu_the_extra_is_named():
    script = (
        "import sys\nsys.modules['wgpu'] = None\nfrom heat import *\ndiffuse.over((1, 1, 1), None, 'webgpu')([[[1]]])"
    )
    assert "needs the extra [webgpu]" in run([sys.executable, "-c", script], cwd=EXAMPLES).stderr


def test_the_blur_and_the_edges_are_scipys():
    edges, grey = example("edges"), np.random.default_rng(0).integers(0, 256, (45, 70), np.uint8)
    blurred = ndimage.convolve(grey / 255, np.outer(edges.WEIGHTS, edges.WEIGHTS), mode="nearest")
    expected = np.hypot(*(ndimage.sobel(blurred, axis, mode="nearest") for axis in (0, 1)))
    found = edges.edges.over(grey.shape)(edges.blur.over(grey.shape, keep=True)(grey))
    np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("matmul", "e-06"),
        ("mandelbrot", "1800000"),
        pytest.param("heat", "total is still 51200", marks=pytest.mark.slow),
        pytest.param("edges", "edges.png", marks=pytest.mark.slow),
    ],
)
def test_the_examples_run(name, words, tmp_path):
    Image.radial_gradient("L").save(tmp_path / "photo.jpg")
    done = run([sys.executable, EXAMPLES / f"{name}.py", *["photo.jpg"] * (name == "edges")], cwd=tmp_path)
    assert words in done.stdout, done.stderr
