"""Workers come and go at any moment of a step, and the model is the same."""

import os
import random
import threading
from functools import cache
from pathlib import Path

import namespaces
import psutil
import pytest
import torch.nn.functional as F
from labs import Lab
from toys import assert_same, points, seeded
from workloads import Faulty, FaultySGD, Heavy, arm

import oxteam
from oxteam.team.team import handle_of
from oxteam.timeouts import TIMEOUTS

PHASES = ["compute", "exchange", "commit", "validation"]
KILL = "os.kill(os.getpid(), signal.SIGKILL)"
FREEZE = "os.kill(os.getpid(), signal.SIGSTOP)"
OUT_OF_MEMORY = "bytearray(2**50)"


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def quick_only_in(quick):
    return [quick, *slow(*(phase for phase in PHASES if phase != quick))]


def train(team, folder, callback, epochs, dataset=points, width=730, **changes):
    """One micro-batch a worker, so that every backward pass sends. Returns the model and the result."""
    model = seeded(lambda: Faulty(folder, width))
    optimizer = FaultySGD(model.parameters(), lr=0.02, momentum=0.9)
    optimizer.folder = folder
    settings = {"batch_size": 24, "slice_size": 8, "validation": points(40), "progress": False} | changes
    hooks = {"callbacks": [callback], "team": team}
    return model, oxteam.fit(
        model, dataset(72), loss=F.cross_entropy, optimizer=optimizer, epochs=epochs, **hooks, **settings
    )


@pytest.fixture
def short_silence(monkeypatch):
    """Should a busy machine make a healthy worker seem lost too, it rejoins, and the model must still be the same."""
    monkeypatch.setattr(TIMEOUTS, "executor_silence", 3)


@pytest.fixture(scope="module")
def check(team_of):
    @cache
    def undisturbed(steps, width):
        return train(team_of(1), Path("nowhere"), lambda run: None, None, width=width, max_steps=steps)

    def check(model, result, width=730):
        expected_model, expected = undisturbed(len(result.losses), width)
        assert_same(model, expected_model)
        assert_same(result.losses, expected.losses)
        assert_same(result.history, expected.history)
        assert sum(result.samples.values()) == 24 * len(result.losses)
        assert sum(result.validated.values()) == 40 * len(result.history)

    return check


class StopOnceRecovered:
    """Calls `act` after step 2, and stops the run once `workers` compute a step together after the fault."""

    def __init__(self, act, workers, has_failed):
        self.act, self.workers, self.has_failed = act, workers, has_failed
        self.before, self.failed_at = {}, None

    def __call__(self, run):
        busy = sum(samples > self.before.get(name, 0) for name, samples in run.result.samples.items())
        self.before = dict(run.result.samples)
        if run.step == 2:
            self.act()
        elif run.step > 2 and self.failed_at is None and self.has_failed():
            self.failed_at = run.step
        elif self.failed_at and run.step > self.failed_at + 1 and busy == self.workers:
            run.stop()


@pytest.fixture
def survive(team_of, check, tmp_path, capsys):
    """Trains on three workers, of which one runs `fault` in `phase`. Checks the model, and returns what was printed."""

    def survive(fault, phase, workers_after=3, **changes):
        callback = StopOnceRecovered(
            lambda: arm(tmp_path, phase, fault), workers_after, lambda: not (tmp_path / phase).exists()
        )
        model, result = train(team_of(3), tmp_path, callback, epochs=200, **changes)
        assert result.stopped_early
        check(model, result)
        return capsys.readouterr().err

    return survive


@pytest.mark.parametrize("phase", [*slow("compute", "validation"), "exchange", "commit"])
def test_a_killed_worker_rejoins(survive, phase):
    assert "stopped answering" in survive(KILL, phase)


@pytest.mark.parametrize("phase", quick_only_in("exchange"))
def test_a_frozen_worker_rejoins(short_silence, survive, phase):
    assert "no sign of life" in survive(FREEZE, phase)


@pytest.mark.parametrize("phase", quick_only_in("compute"))
def test_a_worker_that_runs_out_of_memory_is_left_out(survive, phase):
    assert "out of memory" in survive(OUT_OF_MEMORY, phase, workers_after=2)


@pytest.mark.parametrize("phase", ["compute", *slow("commit", "validation")])
def test_a_worker_that_hangs_though_its_process_lives(survive, monkeypatch, phase):
    monkeypatch.setattr(TIMEOUTS, "stuck_step", 0.5)
    monkeypatch.setattr(TIMEOUTS, "stuck_answer", 1)
    assert "is stuck" in survive("import threading; threading.Event().wait()", phase)


@pytest.fixture(scope="module")
def growing_team(local_teams):
    return local_teams.start(2)


@pytest.mark.parametrize("phase", quick_only_in("exchange"))
def test_a_worker_that_arrives(growing_team, check, tmp_path, phase):
    """A worker pauses in `phase` until the scheduler lists the new one."""
    team, asked, answered = growing_team, tmp_path / "asked", tmp_path / "answered"
    os.mkfifo(asked)
    os.mkfifo(answered)
    size = len(team.workers) + 1

    def grow():
        asked.read_text()
        handle_of(team).cluster.grow_to(size)
        team.wait_for(size)
        answered.write_text("")

    def stop_once_it_has_worked(run):
        if run.step == 2:
            arm(tmp_path, phase, f"Path({str(asked)!r}).write_text(''); Path({str(answered)!r}).read_text()")
        if run.result.samples.get(f"worker-{size}"):
            run.stop()

    (grower := threading.Thread(target=grow, daemon=True)).start()
    model, result = train(team, tmp_path, stop_once_it_has_worked, epochs=200)
    grower.join()
    assert result.stopped_early
    check(model, result)


@pytest.mark.parametrize("phase", [*slow("compute"), "exchange"])
def test_gloo_survives_a_lost_worker_too(survive, phase):
    assert "stopped answering" in survive(KILL, phase, transport="gloo")


def test_local_sgd_loses_no_sample_with_a_worker(team_of, tmp_path, capsys):
    def callback(run):
        return run.step == 3 and arm(tmp_path, "exchange", KILL)

    _, result = train(team_of(3), tmp_path, callback, epochs=6, sync_every=3, compress="int4")
    assert "stopped answering" in capsys.readouterr().err
    assert sum(result.samples.values()) == 6 * 72
    assert result.history[-1]["val_loss"] < 0.7 * result.history[0]["val_loss"]


@pytest.mark.slow
def test_a_soak_of_100_faults_loses_no_step_and_leaks_nothing(team_of, check, tmp_path):
    draws, usage, state = random.Random(0), [], {"faults": 0, "before": {}, "healthy_steps": 0}
    team = team_of(3)

    def measure():
        everyone = [psutil.Process(), *psutil.Process().children(recursive=True)]
        memory = sum(process.memory_full_info().uss for process in everyone[:1] + everyone[0].children())
        return len(everyone), sum(p.num_threads() for p in everyone), sum(p.num_fds() for p in everyone), memory

    def callback(run):
        busy = sum(samples > state["before"].get(name, 0) for name, samples in run.result.samples.items())
        state["before"] = dict(run.result.samples)
        state["healthy_steps"] = (
            state["healthy_steps"] + 1 if busy == 3 and not any((tmp_path / p).exists() for p in PHASES) else 0
        )
        if state["healthy_steps"] < 3:
            return
        if state["faults"] in (20, 100):
            usage.append(measure())
        if state["faults"] == 100:
            run.stop()
        else:
            arm(tmp_path, draws.choice(PHASES), KILL)
            state.update(faults=state["faults"] + 1, healthy_steps=0)

    model, result = train(team, tmp_path, callback, epochs=10_000, width=16)
    assert state["faults"] == 100
    (processes, threads, descriptors, memory), later = usage
    assert later[0] == processes
    assert later[1] <= threads + 4 and later[2] <= descriptors + 8  # pools fill, and a call may be in flight
    assert later[3] < memory + 30e6
    check(model, result, width=16)


@pytest.fixture(scope="module")
def no_relay(tmp_path_factory):
    """While this file exists, the leader connects nobody. Beside it lies the code that sees to that."""
    switch = tmp_path_factory.mktemp("relay") / "off"
    switch.with_name("sitecustomize.py").write_text(
        "import os\n"
        "from oxteam.team.net.relay import Relay, UserError\n"
        "async def call(*both, usual=Relay._call):\n"
        f"    if os.path.exists({str(switch)!r}):\n"
        "        raise UserError\n"
        "    await usual(*both)\n"
        "Relay._call = call\n"
    )
    return switch


@pytest.fixture(scope="module")
def wired_lab(tmp_path_factory, no_relay):
    """Three members and their leader, each behind a cable that can be pulled."""
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    with namespaces.Switch() as switch, Lab(tmp_path_factory.mktemp("wired"), switch.plug_in_this_process()) as lab:
        lab.lead("--no-work", env={"PYTHONPATH": str(no_relay.parent)})
        cables = {name: switch.add_machine(name) for name in "abc"}
        for name, machine in cables.items():
            lab.join(name, prefix=machine.prefix)
        with oxteam.Team.connect(lab.invite) as team:
            yield team, cables


@pytest.mark.slow
@pytest.mark.parametrize("phase", PHASES)
def test_a_pulled_cable_and_its_return(short_silence, wired_lab, check, tmp_path, capsys, phase):
    team, cables = wired_lab
    team.wait_for(3)

    def plug_back_in():
        if "no sign of life" not in capsys.readouterr().err:
            return False
        for machine in cables.values():
            machine.run("ip", "link", "set", "eth0", "up")
        return True

    callback = StopOnceRecovered(lambda: arm(tmp_path, phase, "os.system('ip link set eth0 down')"), 3, plug_back_in)
    model, result = train(team, tmp_path, callback, epochs=200, dataset=lambda rows: Heavy(rows, 0.02))
    assert result.stopped_early
    check(model, result)


@pytest.mark.slow
@pytest.mark.parametrize(
    "unreachable, is_relayed, workers",
    [("b", True, 3), ("b", False, 3), ("bc", False, 2)],
    ids=["relayed", "one other", "all others"],
)
def test_a_machine_that_cannot_reach_others_gets_nobody_evicted(
    wired_lab, check, tmp_path, capsys, no_relay, unreachable, is_relayed, workers
):
    team, cables = wired_lab
    team.wait_for(3)

    def rules(verb):
        for name in unreachable:
            cables["a"].run("ip", "rule", verb, "to", cables[name].address, "prohibit")

    def block():
        is_relayed or no_relay.touch()
        rules("add")
        for name in unreachable:  # or they would take half a minute to time out
            cables["a"].run("ss", "--kill", "dst", cables[name].address)

    said = []

    def is_named():
        said.append(capsys.readouterr().err)
        return "".join(said).count("cannot reach each other") == (0 if is_relayed else len(unreachable))

    try:
        callback = StopOnceRecovered(block, workers, is_named)
        model, result = train(team, tmp_path, callback, epochs=200, dataset=lambda rows: Heavy(rows, 0.02), loaders=0)
    finally:
        rules("delete")
        no_relay.unlink(missing_ok=True)
    check(model, result)
    said = "".join(said) + capsys.readouterr().err
    assert result.stopped_early and "stopped answering" not in said
    assert ("a and b cannot reach each other" in said) != is_relayed
    assert [name for name in "abc" if f"{name} is left out" in said] == ["a"] * (3 - workers)
