"""Two machines on one, the second at a third of the speed and without the data. Needs root; run nothing else."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from statistics import median

import namespaces
from contenders import Task, logged_steps, train_command, weeds
from slowdown import CORES, busy_loops

OXTEAM = [sys.executable, "-m", "oxteam"]
HERE = Path(__file__).parent
TASK = Task(steps=8, warm_up=3)
UNEQUAL_TASKS = replace(TASK, steps=13), replace(TASK, steps=4, warm_up=1)


class Lab(ExitStack):
    def __init__(self, rate, slowness=3):
        super().__init__()
        switch = self.enter_context(namespaces.Switch())
        self.scratch = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.machines = [switch.add_machine(name) for name in ("fast", "slow")]
        self.limit(rate)
        invite, one_worker = self.scratch / "invite", ["--threads", "1", "--device", "cpu", "--name"]
        lead = [*OXTEAM, "lead", "--host", self.machines[0].address, "--invite-file", invite, *one_worker, "fast"]
        self.enter_context(self.start(0, lead)).stdout.readline()
        no_data = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs none "{weeds()}" && exec "$@"', "sh"]
        join = self.start(
            1, [*no_data, *OXTEAM, "join", invite, "--dedicated", *one_worker, "slow"], stderr=subprocess.PIPE
        )
        self.enter_context(join).stderr.readline()
        self.enter_context(busy_loops(CORES[1], slowness - 1))

    def limit(self, rate):
        for machine in self.machines:
            machine.limit(rate)

    @contextmanager
    def start(self, at, command, **options):
        environment = os.environ | {"OXTEAM_HOME": str(self.scratch / f"home{at}"), "GLOO_SOCKET_IFNAME": "eth0"}
        placed = [*self.machines[at].prefix, "taskset", "-c", str(CORES[at]), *command]
        with subprocess.Popen(
            placed, env=environment, stdout=subprocess.PIPE, start_new_session=True, **options
        ) as started:
            try:
                yield started
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(started.pid, signal.SIGKILL)

    def output(self, command):
        with self.start(0, command) as process:
            printed = process.communicate()[0]
        return printed if not process.returncode else sys.exit(process.returncode)

    def team(self, *flags, task=TASK):
        with tempfile.TemporaryDirectory() as scratch:
            self.output([*train_command(task, scratch), *flags])
            return task.speed([line["time"] for line in logged_steps(scratch)])

    def averaging(self):
        """Two whole epochs, of which the second is timed."""
        with tempfile.TemporaryDirectory() as scratch:
            self.output([*train_command(replace(TASK, steps=22), scratch), "--sync-every", "auto"])
            lines = logged_steps(scratch)
        return sum(sum(line["samples"].values()) for line in lines[11:]) / (lines[-1]["time"] - lines[10]["time"])

    def alone(self, tasks=UNEQUAL_TASKS):
        """Both at once, each by itself, as the two cores slow each other on some processors."""
        with ExitStack() as stack:
            folders = [stack.enter_context(tempfile.TemporaryDirectory()) for _ in tasks]
            commands = [[*train_command(*each), "--processes", "1"] for each in zip(tasks, folders, strict=True)]
            for process in [stack.enter_context(self.start(*each)) for each in enumerate(commands)]:
                process.wait()
            times = ([line["time"] for line in logged_steps(folder)] for folder in folders)
            return [task.speed(each) for task, each in zip(tasks, times, strict=True)]

    def forecast(self):
        return json.loads(self.output([*OXTEAM, "plan", *TASK.flags(), "--json"]))["samples_per_second"]

    def peer(self, name, python):
        first = self.machines[0].address
        with ExitStack() as stack:
            meeting = Path(stack.enter_context(tempfile.TemporaryDirectory()), "meeting")
            ranks = []
            for rank, machine in enumerate(self.machines):
                script = (
                    [HERE / "stock_ddp.py"]
                    if name == "DDP"
                    else [HERE / "elastic_peers.py", name, first, machine.address]
                )
                flags = ["--data", weeds(), *TASK.flags(), "--steps", str(TASK.steps), "--rank", str(rank)]
                rendezvous = meeting.as_uri() if name == "DDP" else meeting
                command = ["timeout", "400", python, *script, *flags, "--rendezvous", rendezvous]
                ranks.append(stack.enter_context(self.start(rank, command)))
            printed = [json.loads(rank.stdout.readline()) for rank in ranks[: 2 if name == "hivemind" else 1]]
        if name != "hivemind":
            return TASK.speed(printed[0])
        # Every slice counts, even those beyond the batch size.
        timed = TASK.warm_up, printed[0][-1][1]
        start, end = (next(at for at, step in printed[0] if step >= each) for each in timed)
        return 32 * sum(start < at <= end for ends in printed for at, _ in ends) / (end - start)

    def accuracy(self, *flags, epochs=6):
        folds = [word for part in ("val", "test") for word in (f"--{part}", weeds() / "fold0" / f"{part}.csv")]
        with tempfile.TemporaryDirectory() as run:
            train = [*OXTEAM, "train", weeds() / "images", "--labels", weeds() / "fold0" / "train.csv", *folds]
            self.output([*train, *TASK.flags(), "--epochs", str(epochs), "--out", run, *flags])
            return json.loads(Path(run, "result.json").read_text())["test"]["accuracy"]


def fetch_weights():
    """First, as the lab has no route out."""
    import timm

    timm.create_model(TASK.model, pretrained=True)
    os.environ["HF_HUB_OFFLINE"] = "1"


def one_round(lab, rate, peers_python, is_first):
    """Speeds and ratios. What is compared runs back to back, as a machine's speed may wander."""
    yield "`oxteam plan`'s forecast", (forecast := lab.forecast())
    yield "oxteam", (team := lab.team())
    fast, slow = lab.alone()
    yield "the fast machine alone", fast
    yield "the slow machine alone", slow
    yield "forecast / oxteam", forecast / team
    if rate == "100mbit":
        yield "oxteam / the fast machine", team / fast
        yield "oxteam `--sync-every auto`", (averaging := lab.averaging())
        yield "`--sync-every auto` / the sum of both", averaging / (fast + slow)
        if is_first:
            yield "oxteam `--compress int4`", lab.team("--compress", "int4")
        return
    yield "oxteam / the sum of both", team / (fast + slow)
    yield "stock DDP", (ddp := lab.peer("DDP", sys.executable))
    yield "oxteam / stock DDP", team / ddp
    for name in ("torchft", "hivemind") if peers_python and is_first else ():
        yield name, lab.peer(name, peers_python)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rate", choices=["1gbit", "100mbit"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", metavar="PYTHON", help="one that has torchft and hivemind")
    parser.add_argument("--accuracy", action="store_true", help="train with and without --sync-every auto instead")
    args = parser.parse_args()
    if reason := namespaces.unavailable():
        sys.exit(reason)

    speeds = {}
    with Lab(args.rate) as lab:
        if args.accuracy:
            fetch_weights()
            for every in ("auto", "1"):
                print(f"--sync-every {every}: test accuracy {lab.accuracy('--sync-every', every):.4f}", flush=True)
            return
        for number in range(args.rounds):
            for name, speed in one_round(lab, args.rate, args.peers, not number):
                speeds.setdefault(name, []).append(speed)
                print(f"-- {name}: {speed:.3g}", file=sys.stderr)
    print(f"| {args.rate} | images/s or ratio, median (range) |\n|---|---|")
    for name, each in speeds.items():
        print(f"| {name} | {median(each):.3g} ({min(each):.3g} to {max(each):.3g}) |")


if __name__ == "__main__":
    main()
