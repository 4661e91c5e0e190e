"""Kernels on two machines of one core each, a gigabit link apart. Needs root and iproute2. Run nothing else.

This process leads, calls and works. Busy loops on a machine's core slow it: one to a half, two to a third.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from time import perf_counter

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "kernels"))

import namespaces
import numpy as np
import psutil
from heat import diffuse
from mandelbrot import escape_time
from matmul import matmul
from slowdown import CORES, busy_loops, pin

import oxteam

ROUNDS = 3


@contextmanager
def two_machines():
    with tempfile.TemporaryDirectory() as homes, namespaces.Switch() as switch, ExitStack() as held:
        os.environ["OXTEAM_HOME"] = f"{homes}/here"
        pin(os.getpid(), CORES[0])
        team = held.enter_context(oxteam.Team.lead(host=switch.plug_in_this_process(), port=0, name="here", threads=1))
        remote, cable = switch.add_machine("remote"), f"ox{os.getpid()}"
        remote.limit("1gbit")
        namespaces.limit(cable, "1gbit")
        join = [sys.executable, "-m", "oxteam", "join", team.invite(), "--name=remote", "--threads=1", "--dedicated"]
        command, home = [*remote.prefix, "taskset", "-c", str(CORES[1]), *join], {"OXTEAM_HOME": f"{homes}/remote"}
        process = held.enter_context(subprocess.Popen(command, env=os.environ | home, start_new_session=True))
        held.callback(process.terminate)
        team.wait_for(2)
        yield team, cable


def seconds_of(work):
    started = perf_counter()
    work()
    return perf_counter() - started


def traffic(team, cable):
    def megabytes():
        counters = psutil.net_io_counters(pernic=True)[cable]
        return np.array([counters.bytes_sent, counters.bytes_recv]) / 1e6

    a, b = np.random.default_rng(0).random((2, 1000, 1000), np.float32)
    with busy_loops(CORES[0], 1):
        for call in "first", "second", "third":
            reports, before = [], megabytes()
            c = matmul.over((1000, 1000), team, spread=True, on_progress=reports.append)(a, b)
            (sent, received), share = megabytes() - before, reports[-1].cells["remote"] / c.size
            np.testing.assert_allclose(c, a @ b, rtol=1e-4)
            print(f"product, {call} call: {share:.0%} remote; {sent:.2f} MB out, {received:.2f} MB back")


def unequal(team, slow_core):
    def draw(team=None):
        return escape_time.over((1200, 1500), team, "cpu", np.int32)(2.4 / 1200, 15_000)

    def alone_on(core):
        pin(os.getpid(), core)
        seconds = seconds_of(draw)
        pin(os.getpid(), CORES[0])
        return seconds

    draw(team)
    with busy_loops(slow_core, 2):
        rounds = [(alone_on(CORES[0]), alone_on(CORES[1]), seconds_of(lambda: draw(team))) for _ in range(ROUNDS)]
    for here, remote, both in rounds:
        share = (1 / both) / (1 / here + 1 / remote)
        print(
            f"Mandelbrot: here {here:.2f} s, remote {remote:.2f} s, both {both:.2f} s: {share:.0%} of the summed speeds"
        )


def stencil(team):
    def run(team):
        step, heat = diffuse.over((256,) * 3, team, keep=True), np.ones((256,) * 3, np.float32)
        for _ in range(400):
            heat = step(heat)
        heat.numpy()

    rounds = [(seconds_of(lambda: run(None)), seconds_of(lambda: run(team))) for _ in range(ROUNDS)]
    alone, both = map(median, zip(*rounds, strict=True))
    print(
        f"heat, 400 steps of 256 cubed, fetched at the end: alone {alone:.2f} s, both {both:.2f} s: {alone / both:.2f}x"
    )


if __name__ == "__main__":
    if reason := namespaces.unavailable():
        sys.exit(reason)
    with two_machines() as (team, cable):
        parts = {
            "traffic": lambda: traffic(team, cable),
            "unequal": lambda: [unequal(team, core) for core in (CORES[1], CORES[0])],
            "stencil": lambda: stencil(team),
        }
        for name in sys.argv[1:] or parts:
            parts[name]()
