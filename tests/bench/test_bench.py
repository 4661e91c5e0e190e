"""`oxteam bench`: its counts and its costs. Its timings are checked only for consistency."""

import copy
import itertools
import json
import subprocess
import sys
from contextlib import nullcontext
from importlib.util import find_spec

import psutil
import pytest
import torch
from matplotlib.text import Text
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

from oxteam import UserError, cli
from oxteam.bench import charts, config, device, disturbance, energy, tables
from oxteam.bench.config import BenchConfig, Size
from oxteam.bench.cost import EpochPricing, PerMachine
from oxteam.bench.operators import Profile
from oxteam.bench.roofline import Roofline
from oxteam.bench.timing import timed
from oxteam.bench.torch_backend import TorchBackend

CPU, TINY = torch.device("cpu"), Size(20, 40, 2, 32)


def bench(*words):
    return CliRunner().invoke(cli.app, ["bench", *map(str, words)], catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def saved(team_of, tmp_path_factory):
    out = tmp_path_factory.mktemp("bench")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cli.bench, "open_team", lambda *choices: nullcontext(team_of(2)))
        patch.setitem(config.SIZES, "small", TINY)
        flags = "--size", "small", "--seconds", 0, "--workload", "graph", "--price", 7.2, "--watts", 50, "--json"
        printed = json.loads(bench("--out", out, *flags))
    assert printed == json.loads((out / "bench.json").read_text())
    return out, printed


def test_every_worker_is_measured_and_then_the_team(saved):
    out, results = saved
    assert [(each["worker"], each["device"], each["threads"]) for each in results["devices"]] == [
        ("worker-1", "cpu", 1),
        ("worker-2", "cpu", 1),
    ]
    (graph,), (team,) = results["devices"][0]["workloads"], results["together"]
    step = graph["step_seconds"]
    assert 0 < step["min"] <= step["p10"] <= step["median"] <= step["p90"] <= step["max"]
    assert graph["utilisation"] == pytest.approx(graph["flops"] / step["median"] / results["devices"][0]["peak_flops"])
    assert [kind for kind, seconds in graph["kinds"].items() if seconds > 0] == list(graph["kinds"])
    assert graph["epoch"]["seconds"] == pytest.approx(1000 * step["median"])
    assert graph["epoch"]["price"] == pytest.approx(2 * step["median"])
    assert team["shares"].keys() == {"worker-1", "worker-2"}
    assert team["epoch"]["price"] == pytest.approx(2 / team["samples_per_second"])  # one machine, paid for once
    page = (out / "report.html").read_text()
    assert page.count("Roofline of the graph network") == 2 and "(estimate)" in page and "JAX<" not in page


def test_saved_results_side_by_side(saved, tmp_path):
    out, results = saved
    slower = copy.deepcopy(results) | {"together": []}
    slower["devices"] = [slower["devices"][0] | {"machine": "<b>old</b>"}]
    slower["devices"][0]["workloads"][0]["samples_per_second"] = results["together"][0]["samples_per_second"] / 4
    (old := tmp_path / "old.json").write_text(json.dumps(slower))
    team, _, alone = json.loads(bench("compare", out, old, "--json", "--out", tmp_path / "both.html"))["entrants"]
    assert team["peak_flops"] == sum(each["peak_flops"] for each in results["devices"])
    assert (team["speed"], alone["speed"]) == (1, 0.25)
    assert "&lt;b&gt;old" in (tmp_path / "both.html").read_text()
    for change, complaint in [
        ({"size": {}}, "different work"),
        ({"version": 9}, "Upgrade"),
        ({"devices": 1}, "damaged"),
    ]:
        old.write_text(json.dumps(slower | change))
        with pytest.raises(UserError, match=complaint):
            bench("compare", out, old)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ((), "already holds bench.json"),
        (("--framework", "flax"), "one or more of torch,jax"),
        (("--price", "cheap"), "--price takes a number"),
        (("--watts", "a=-1"), "--watts takes a number"),
    ],
)
def test_mistakes(saved, flags, complaint):
    with pytest.raises(UserError, match=complaint):
        bench("--out", saved[0], *flags)


OWN = """
import torch
from layers import Wide

def make():
    return Wide(), {"x": torch.ones(6, 8), "label": torch.zeros(6, dtype=torch.long)}, torch.nn.functional.cross_entropy

def backwards():
    return make()[::-1]

def frozen():
    return Wide().requires_grad_(False), *make()[1:]
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "layers", raising=False)
    layers = "import torch\nclass Wide(torch.nn.Linear):\n    def __init__(self):\n        super().__init__(8, 5)\n"
    (tmp_path / "layers.py").write_text(layers)
    (tmp_path / "mine.py").write_text(OWN)
    return tmp_path / "mine.py"


def test_a_users_own_model_gets_the_whole_study(own, saved, team_of, tmp_path, monkeypatch):
    monkeypatch.setattr(cli.bench, "open_team", lambda *choices: nullcontext(team_of(2)))
    monkeypatch.setitem(config.SIZES, "small", TINY)
    flags = "--size", "small", "--seconds", 0, "--epoch-samples", 600, "--json"
    results = json.loads(bench("--workload", f"{own}:make", "--out", tmp_path / "own", *flags))
    assert results["own_models"] == {"mine.py:make": {"samples": 6, "parameters": 45}}
    assert len(results["devices"]) == 2
    for each in results["devices"]:
        (step,) = each["workloads"]
        assert step["flops"] == 2 * (2 * 6 * 8 * 5)  # forwards, and the weights' gradient
        assert step["epoch"]["seconds"] == pytest.approx(100 * step["step_seconds"]["median"])
    assert [team["name"] for team in results["together"]] == ["mine.py:make"]
    assert "Roofline of the mine.py:make" in (tmp_path / "own" / "report.html").read_text()
    entrants = json.loads(bench("compare", tmp_path / "own", saved[0], "--json"))["entrants"]
    assert [each["workload"] for each in entrants] == ["graph"] * 2 + ["mine.py:make"] * 2
    results["own_models"]["mine.py:make"]["parameters"] += 1
    (tmp_path / "other.json").write_text(json.dumps(results))
    with pytest.raises(UserError, match="different work"):
        bench("compare", tmp_path / "own", tmp_path / "other.json")


@pytest.mark.parametrize(
    ("ending", "complaint"),
    [
        (":absent", "no function called absent"),
        (":backwards", "must return"),
        (":frozen", "trainable"),
        ("", "FILE.py"),
    ],
)
def test_mistakes_in_a_users_own_model(own, ending, complaint, tmp_path):
    with pytest.raises(UserError, match=complaint):
        bench("--workload", f"{own}{ending}", "--out", tmp_path / "out")


def test_a_measurement_beside_busy_programs_is_repeated_and_then_marked(monkeypatch):
    monkeypatch.setattr(psutil, "cpu_count", lambda: 1)  # so that one busy program crowds any machine
    said, threads = [], 1
    with subprocess.Popen(
        [sys.executable, "-c", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE
    ) as busy:
        try:
            busy.stdout.readline()
            _, doubt = disturbance.undisturbed(lambda: timed(list, 0.6), threads, said.append)
        finally:
            busy.kill()
    assert "other programs kept" in doubt and len(said) == 2


@pytest.mark.parametrize("low_peaks", [1, 9])
def test_an_impossible_share_of_the_peak_is_measured_again_or_marked(low_peaks, monkeypatch):
    peaks = iter([1e3] * low_peaks + [1e15])
    monkeypatch.setattr(Roofline, "measure", lambda *_: Roofline(peak := next(peaks), {"torch": peak}, 1e9))
    monkeypatch.setattr(Roofline, "has_risen", lambda *_: False)
    monkeypatch.setattr(disturbance, "_others_seconds", float)
    monkeypatch.setattr(device, "_time_half_precision", lambda *given: None)
    asked = BenchConfig(TINY, workloads=("graph",), seconds=0)
    measured = device.measure(*device.find("cpu", 0, False, asked, print), asked, print, print)
    results = {"devices": [measured | {"worker": "ann", "machine": "ann"}]}
    (shown,) = (dict(zip(tables.steps(results).header, row, strict=True)) for row in tables.steps(results).rows)
    assert (shown["of peak"], shown.get("trust")) == (("0%", None) if low_peaks == 1 else ("?", "in doubt"))
    assert bool(tables.doubts(results)) == (low_peaks > 1)


def test_the_rooflines_names_touch_neither_its_axes_nor_each_other(monkeypatch):
    operators = [
        {
            "name": f"operator_{n}",
            "kind": "the rest",
            "operations": 10 ** (n % 4),
            "bytes": 100,
            "seconds": 0.01 + n / 1e4,
        }
        for n in range(25)
    ]
    workload = {"name": "cnn", "framework": "torch", "operators": operators, "step_seconds": {"median": 0.3}}
    monkeypatch.setattr(charts, "as_data_uri", lambda figure: figure)
    (figure := charts.roofline({"peak_flops": 1e11, "bandwidth": 1e10}, workload)).draw_without_rendering()
    boxes = [Text.get_window_extent(name) for name in figure.axes[0].texts]
    assert len(boxes) > 10 and all(box.x0 > figure.axes[0].bbox.x1 and box.x1 <= figure.bbox.x1 for box in boxes)
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_jax_uninstalled_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(UserError, match=r"extra \[jax\]"):
        bench("--framework", "torch,jax")


@pytest.mark.parametrize("name", ["graph", "plain", pytest.param("cnn", marks=pytest.mark.slow)])
def test_profiled_flops_are_torchs(name):
    step = TorchBackend(CPU).step(name, TINY, half=False)
    step.profile.time_a_step()
    with FlopCounterMode(display=False) as counter:
        step.run()
    assert sum(operator["flops"] for operator in step.profile.finish()[0]) == counter.get_total_flops() > 0


def test_kinds_traffic_memory_and_the_roofline_of_a_worked_example():
    table, weight, index = torch.ones(100, 8), torch.ones(16, 4), torch.arange(10)

    def step():
        rows = table.index_select(0, index)
        torch.zeros(3, 4).index_add_(0, index % 3, torch.cat([rows, rows], 1) @ weight)

    (profile := Profile(step, CPU)).time_a_step()
    operators, peak = profile.finish()
    found = {each["name"]: (each["kind"], each["operations"], each["bytes"]) for each in operators}
    assert found["index_select"] == ("gather", 80, 2 * 320 + 80)
    assert found["cat"] == ("concatenation", 160, 2 * 640)
    assert found["mm"] == ("matrix product", 2 * 10 * 16 * 4, 640 + 256 + 160)
    assert found["index_add"] == ("segment sum", 40, 2 * 48 + 80 + 160)
    assert peak == (3200 + 256 + 80) + 320 + 48 + 80 + 640 + 160
    assert Roofline(100, {}, 10).limit([{"operations": 300, "bytes": 10}, {"operations": 1, "bytes": 50}]) == 3 + 5


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("jax"), reason="needs the extra [jax]")
def test_jax_is_timed_on_the_cpu_alone_and_what_cannot_fit_is_left_out(monkeypatch):
    asked, notes = BenchConfig(TINY, ("jax",), seconds=0), []
    (found,) = device.find("cpu", 0, False, asked, notes.append)
    monkeypatch.setattr("oxteam.bench.roofline._LONGEST_VECTOR", 1000)
    monkeypatch.setattr(device, "_time_half_precision", lambda *given: None)  # each program takes seconds to compile
    (graph,) = device.measure(found, asked, print, notes.append)["workloads"]
    assert (graph["framework"], graph["operators"], graph["step_seconds"]["steps"], notes) == ("jax", [], 5, [])
    assert graph["peak_memory"] > 3 * 4 * 132_289
    assert not device.measure(found, BenchConfig(Size(10**8, 10**9, 1, 1), seconds=0), print, notes.append)["workloads"]
    assert "was left out" in notes[0]


def test_rapl_counts_packages_and_memory_once_and_survives_a_wrap(tmp_path, monkeypatch):
    def write(joules):
        for zone, name in {"0": "package-0", "0:0": "core", "0:1": "dram", "1": "psys"}.items():
            (folder := tmp_path / f"intel-rapl:{zone}").mkdir(exist_ok=True)
            for file, text in {"name": name, "energy_uj": joules * 10**6, "max_energy_range_uj": 10**8}.items():
                (folder / file).write_text(f"{text}\n")

    monkeypatch.setattr(energy, "POWERCAP", tmp_path)
    monkeypatch.setattr(energy, "perf_counter", iter([0, 4, 4, 5]).__next__)
    assert not energy.of_processors().source
    write(90)
    with (meter := energy.of_processors()).running():
        write(20)
    assert (meter.source, meter.take_watts()) == ("RAPL", pytest.approx(2 * 30 / 4))
    with meter.running():
        pass
    assert meter.take_watts() is None


def test_nvml_is_read_in_millijoules_and_its_absence_is_no_error(monkeypatch):
    import pynvml

    assert energy.of_nvidia_card("no-such-card").take_watts() is None
    cards = {"GPU-7": iter([0, 1000, 601_000])}
    for name, stand_in in {
        "Init": list,
        "DeviceGetHandleByUUID": cards.get,
        "DeviceGetTotalEnergyConsumption": next,
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", stand_in)
    monkeypatch.setattr(energy, "perf_counter", iter([0, 2]).__next__)
    with (meter := energy.of_nvidia_card("7")).running():
        pass
    assert (meter.source, meter.take_watts()) == ("NVML", 300)


def test_an_epochs_price_and_energy():
    pricing = EpochPricing(
        {"graphs": 3600}, PerMachine.parse("--price", ["1", "b=5"]), PerMachine.parse("--watts", ["a=100"])
    )
    work = {"name": "graph", "samples_per_second": 2}
    assert list(pricing.of_epoch(work, ["a"], None).values()) == [1800, 0.5, 180_000, "estimate"]
    assert list(pricing.of_epoch(work, ["a"], {"watts": 10, "source": "RAPL"}).values()) == [1800, 0.5, 18_000, "RAPL"]
    assert list(pricing.of_epoch(work, ["a", "b"], None).values()) == [1800, 3, None, None]
    with pytest.raises(UserError, match="--price names b, but the machines are a"):
        pricing.prices.check(["a"])
