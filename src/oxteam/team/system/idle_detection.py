"""Sharing a desktop with its owner: low priority, a cap on cores, and detecting the owner's own use."""

import os
import sys
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

import psutil

_NICENESS = 19
_SAMPLES = 5  # in a row that must agree, before the state changes
_BUSY, _CALM = 0.4, 0.2  # the owner's use, as a share of the cores on offer


def lower_priority() -> None:
    """For this process and all that it starts."""
    with suppress(psutil.Error, OSError):
        if sys.platform == "win32":
            psutil.Process().nice(psutil.IDLE_PRIORITY_CLASS)
        else:
            os.setpriority(os.PRIO_PROCESS, 0, _NICENESS)
        if sys.platform == "linux":
            psutil.Process().ionice(psutil.IOPRIO_CLASS_BE, 7)


def lower_own_session() -> None:
    """Linux may share cores out by session first, and a new session has the usual priority whatever its processes'."""
    if sys.platform == "linux" and os.getsid(0) == os.getpid() and (niceness := os.nice(0)) > 0:
        with suppress(OSError):
            Path("/proc/self/autogroup").write_text(str(niceness))


def pin_to_cores(cores: int) -> None:
    """A hard cap, for jobs that heed no thread count. Members that share a machine would take the same cores."""
    if sys.platform == "darwin":  # which has no affinity
        return
    with suppress(psutil.Error):
        own = psutil.Process()
        chosen = (own.cpu_affinity() or [])[-cores:]
        if sys.platform == "linux":  # there, each thread has its own
            for thread in own.threads():
                with suppress(OSError):
                    os.sched_setaffinity(thread.id, chosen)
        own.cpu_affinity(chosen)


class IdleDetector:
    """Call `measure` every `TIMEOUTS.owner_check`. The owner's programs are all that are not oxteam's."""

    def __init__(self, cores_offered: int, cores_in_all: int) -> None:
        self.owner_is_active = False
        self._offered, self._kept_back = cores_offered, max(0, cores_in_all - cores_offered)
        self._shares: deque[float] = deque(maxlen=_SAMPLES)
        self._then, self._busy_then = time.monotonic(), _busy_seconds()
        self._theirs_then: dict[psutil.Process, float] = {}

    def measure(self) -> None:
        now, busy = time.monotonic(), _busy_seconds()
        seconds, used = now - self._then, busy - self._busy_then
        # Going through every process is expensive, so it is skipped unless the machine as a whole is busy.
        theirs = _owners_seconds() if used / seconds > self._kept_back + _CALM * self._offered else {}
        grown = sum(total - self._theirs_then[each] for each, total in theirs.items() if each in self._theirs_then)
        self._then, self._busy_then, self._theirs_then = now, busy, theirs
        self.record(min(grown, used) / seconds)

    def record(self, cores_used: float) -> None:
        self._shares.append((cores_used - self._kept_back) / self._offered)
        if len(self._shares) == _SAMPLES:
            self.owner_is_active = max(self._shares) > _CALM if self.owner_is_active else min(self._shares) > _BUSY


def _busy_seconds() -> float:
    times = psutil.cpu_times()
    return float(times.user + times.system + getattr(times, "nice", 0))


def _owners_seconds() -> dict[psutil.Process, float]:
    """With their finished children's, so that a build of many short programs counts."""
    every = {process.pid: process for process in psutil.process_iter(["ppid", "cmdline", "cpu_times"])}

    def is_ours(process: psutil.Process | None, depth: int = 0) -> bool:
        if process is None or depth > 32:
            return False
        words = [Path(word).name.partition(".")[0].lower() for word in (process.info["cmdline"] or [""])[:4]]
        named = "oxteam" in words and words[0].startswith(("python", "oxteam"))
        return named or is_ours(every.get(process.info["ppid"]), depth + 1)

    found = (process for process in every.values() if process.pid and process.info["cpu_times"])
    return {process: sum(process.info["cpu_times"][:4]) for process in found if not is_ours(process)}
