"""How soon a job starts on an idle team, and what an idle member costs. Run nothing else."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from statistics import median

import psutil

OXTEAM = [sys.executable, "-m", "oxteam"]
IDLE_SECONDS = 30


def processor_seconds(process):
    root = psutil.Process(process.pid)
    return sum(sum(each.cpu_times()[:2]) for each in (root, *root.children(recursive=True)))


def main():
    with ExitStack() as stack:
        homes, work = (stack.enter_context(tempfile.TemporaryDirectory()) for _ in range(2))

        def start(home, *words):
            environment, pipes = os.environ | {"OXTEAM_HOME": f"{homes}/{home}"}, subprocess.PIPE
            process = subprocess.Popen(
                [*OXTEAM, *words], env=environment, cwd=work, stdout=pipes, stderr=pipes, text=True
            )
            stack.enter_context(process)
            stack.callback(process.terminate)
            return process

        leader = start("leader", "lead", "--host", "127.0.0.1", "--port", "0", "--no-work")
        member = start("member", "join", leader.stdout.readline().split()[-1])
        member.stderr.readline()

        delays = []
        for _ in range(7):
            typed = time.time()
            job = start("leader", "submit", "--", "date", "+%s.%N").communicate()[0].strip()
            delays.append(float(start("leader", "logs", job, "--follow").communicate()[0]) - typed)
        print(f"from `oxteam submit` to the job's start: {median(delays):.2f} s, of {[round(d, 2) for d in delays]}")

        before = [processor_seconds(each) for each in (member, leader)]
        time.sleep(IDLE_SECONDS)
        for name, process, then in zip(("member", "leader"), (member, leader), before, strict=True):
            print(f"an idle {name}: {(processor_seconds(process) - then) / IDLE_SECONDS:.1%} of a core")


if __name__ == "__main__":
    main()
