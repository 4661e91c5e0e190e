"""The process that runs a job's command on one machine, holds it to its limits, and leaves nothing of it behind.

It stops the job when its standard input closes, so a job cannot outlive its agent, however that dies.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from oxteam.errors import size_in_words
from oxteam.team.jobs.output import OutputCapture
from oxteam.team.system import idle_detection, malloc, processes
from oxteam.team.system.limits import TIME_LIMIT_VARIABLE
from oxteam.timeouts import TIMEOUTS

_CHECK_SECONDS = 0.5
_MARK = "OXTEAM_RUNNER"


class _Ended(Exception):
    def __init__(self, exit_code: int, problem: str | None) -> None:
        self.outcome = {"exit_code": exit_code, "problem": problem}


class JobRunner:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self._machine = settings, settings["machine"]
        self._output = OutputCapture(sys.stdout.buffer)
        self._mark = uuid.uuid4().hex
        self._wake, self._stopping = threading.Event(), threading.Event()
        self._copiers: list[threading.Thread] = []
        self._deadline, self._variables = float("inf"), {_MARK: self._mark}
        if seconds := settings["seconds"]:
            self._variables[TIME_LIMIT_VARIABLE] = str(time.time() + seconds)
            self._deadline = time.monotonic() + seconds + TIMEOUTS.training_overrun * settings["ends_by_itself"]

    def run(self) -> None:
        _after(processes.take_standard_input().read, self.stop)
        try:
            self._run_command()
            outcome: dict[str, Any] = {"exit_code": 0}
        except _Ended as ended:
            outcome = ended.outcome
        finally:
            self._end_tree()
        for copier in self._copiers:
            copier.join(1)
        self._output.close()
        with suppress(OSError), Path(self._settings["outcome"]).open("r+") as file:
            file.write(json.dumps(outcome))

    def stop(self, *_: object) -> None:
        self._stopping.set()
        self._wake.set()

    def _run_command(self) -> None:
        settings = self._settings
        programs = [sysconfig.get_path("scripts"), str(Path(sys.executable).parent)]
        if settings["requirements"]:
            from oxteam.team.jobs import requirements

            def install(command: list[str]) -> None:
                self._wait({self._start(command, {}, b""): ("installing the requirements", b"")})

            programs.insert(0, str(requirements.environment_for(settings["requirements"], settings["hashes"], install)))
        path = os.pathsep.join([*programs, os.environ.get("PATH", os.defpath)])
        program, *arguments = settings["command"]
        on_windows = sys.platform == "win32"  # where every file counts as executable
        if on_windows and re.fullmatch(r"python3(\.\d+)?", program):
            program = "python"  # a python3 there only opens the Store
        if program == "oxteam" or (program.endswith(".py") and (on_windows or not os.access(program, os.X_OK))):
            program, arguments = "python", [*["-m"] * (program == "oxteam"), program, *arguments]
        found = shutil.which(program, path=path) or (program == "python" and sys.executable) or program
        running = {}
        for variables in settings["environments"]:
            rank = variables.get("RANK")
            prefix = f"[rank {rank}] ".encode() if variables.get("WORLD_SIZE", "1") != "1" else b""
            process = self._start([found, *arguments], variables | {"PATH": path}, prefix)
            running[process] = f"rank {rank}" if prefix else "it", prefix
        self._wait(running)

    def _start(self, command: list[str], variables: dict[str, str], prefix: bytes) -> subprocess.Popen[bytes]:
        inherited = {name: value for name, value in os.environ.items() if malloc.ENVIRONMENT.get(name) != value}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        try:
            process = subprocess.Popen(command, env=inherited | variables | self._variables, **pipes)  # type: ignore[call-overload]
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise _Ended(127, f"{command[0]!r} could not be started on {self._machine}: {cause}") from error
        self._copiers.append(threading.Thread(target=self._output.copy, args=(process.stdout, prefix), daemon=True))
        self._copiers[-1].start()
        _after(process.wait, self._wake.set)
        return process  # type: ignore[no-any-return]

    def _wait(self, running: dict[subprocess.Popen[bytes], tuple[str, bytes]]) -> None:
        """Until all have ended well."""
        while running:
            self._wake.wait(_CHECK_SECONDS)
            self._wake.clear()
            for process in [process for process in running if process.returncode is not None]:
                who, prefix = running.pop(process)
                if process.returncode:
                    raise _Ended(process.returncode, self._failure(who, process.returncode, prefix))
            if not running:
                return
            if self._stopping.is_set():
                raise _Ended(-signal.SIGTERM, None)
            if time.monotonic() > self._deadline:
                raise _Ended(124, f"it passed its time limit of {self._settings['seconds']:g} s")
            if (used := self._memory_used()) > (limit := self._settings["memory"]):
                over = f"{size_in_words(used)} of memory on {self._machine}, over its {size_in_words(limit)}"
                raise _Ended(137, f"it used {over}")

    def _failure(self, who: str, code: int, prefix: bytes) -> str:
        for copier in self._copiers:
            copier.join(0.05)
        how = f"exited with {code}" if code > 0 else f"was ended by a signal ({signal.strsignal(-code)})"
        last_line = self._output.last_lines.get(prefix, b"").decode(errors="replace")
        return f"{who} {how} on {self._machine}" + (f": {last_line}" if last_line else "")

    def _memory_used(self) -> int:
        def total(measure: Any) -> int:
            sizes = []
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    sizes.append(measure(process))
            return sum(sizes)

        if (resident := total(lambda process: process.memory_info().rss)) <= self._settings["memory"]:
            return resident
        # Slower, but a page that forked loaders share counts once.
        return total(_own_memory)

    def _tree(self) -> list[psutil.Process]:
        found = set(psutil.Process().children(recursive=True))
        for process in psutil.process_iter() if sys.platform != "linux" else ():  # there, orphans become our children
            with suppress(psutil.Error):
                if process.environ().get(_MARK) == self._mark:
                    found.add(process)
        return list(found)

    def _end_tree(self) -> None:
        deadline, asked = time.monotonic() + TIMEOUTS.job_stop, set()
        while (tree := self._tree()) and time.monotonic() < deadline + TIMEOUTS.job_stop:
            for process in tree:
                with suppress(psutil.Error):
                    if time.monotonic() > deadline:
                        process.kill()
                    elif process not in asked:
                        process.terminate()
            asked.update(tree)
            psutil.wait_procs(tree, 0.1)


def _own_memory(process: psutil.Process) -> int:
    try:
        return int(getattr(info := process.memory_full_info(), "pss", info.uss))
    except psutil.AccessDenied:  # macOS shows it only to root
        return int(process.memory_info().rss)


def _after(wait: Callable[[], object], then: Callable[[], None]) -> None:
    def run() -> None:
        wait()
        then()

    threading.Thread(target=run, daemon=True).start()


if __name__ == "__main__":
    processes.hold_descendants()
    idle_detection.lower_own_session()
    runner = JobRunner(json.loads(Path(sys.argv[1]).read_text()))
    for number in (signal.SIGTERM, signal.SIGINT):  # handled, and so not inherited as ignored
        signal.signal(number, runner.stop)
    runner.run()
    os._exit(0)
