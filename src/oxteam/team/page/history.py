"""The trainings and the machines that the leader has seen. They outlive its restart."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from distributed.comm import Comm

from oxteam import storage
from oxteam.errors import UserError
from oxteam.report.progress import say
from oxteam.report.run_status import RunState
from oxteam.team.net.rpc import RpcMessage
from oxteam.timeouts import TIMEOUTS

HISTORY_VERSION = 1
_RUNS_KEPT, _MACHINE_DAYS = 30, 30
_SAVE_SECONDS = 60  # unless a run or a machine comes or goes


class History:
    """Lives on the leader's event loop. A run is as its driver last described it, with the time of that as `heard`."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "history.json"
        self.runs: dict[str, dict[str, Any]] = {}
        self.machines: dict[str, dict[str, Any]] = {}
        self._comms: dict[str, Comm | None] = {}
        self._opened = time.time()
        if self._path.exists():
            try:
                stored = storage.read_json(self._path, HISTORY_VERSION)
                self.runs, self.machines = stored["runs"], stored["machines"]
            except (storage.Damaged, KeyError):  # no reason to keep a team from working
                storage.replace(self._path, aside := self._path.with_suffix(".damaged"))
                say(f"{self._path} is damaged, and is now {aside.name}. The status page starts with no history.")

    async def record_run(self, call: RpcMessage) -> None:
        started = self.runs.get(call.body["id"], {}).get("started", time.time() - call.body["seconds"])
        self.runs[call.body["id"]] = call.body | {"started": started, "heard": time.time()}
        self._comms[call.body["id"]] = call.comm

    async def keep(self, present: Callable[[], Mapping[str, dict[str, Any]]]) -> None:
        """For ever. `present` describes the machines that answer."""
        saved, saved_at = None, 0.0
        while True:
            await asyncio.sleep(TIMEOUTS.queue_tick)
            now, here = time.time(), present()
            self._update(now, here)
            outline = [*here], {name: run["state"] for name, run in self.runs.items()}
            if outline != saved or (now > saved_at + _SAVE_SECONDS and here):
                with suppress(UserError):  # a full disk, so it is tried again
                    await asyncio.to_thread(self._write, dict(self.runs), dict(self.machines))
                    saved, saved_at = outline, now

    def save(self) -> None:
        with suppress(UserError):
            self._write(self.runs, self.machines)

    def _update(self, now: float, here: Mapping[str, dict[str, Any]]) -> None:
        seen = self.machines | {name: machine | {"seen": now} for name, machine in here.items()}
        self.machines = {name: each for name, each in seen.items() if each["seen"] > now - _MACHINE_DAYS * 86_400}
        for name, run in self.runs.items():
            is_cut_off = (comm := self._comms.get(name)) is not None and comm.closed()
            is_silent = now > max(run["heard"], self._opened) + TIMEOUTS.lease_silence
            if not RunState(run["state"]).is_final and (is_cut_off or is_silent):  # its next report would undo this
                outcome = f"Its program was killed, or {run['machine']} lost contact with the leader."
                self.runs[name] = run | {"state": RunState.stopped, "outcome": outcome, "is_cut_off": True}
        ended = sorted((run["heard"], name) for name, run in self.runs.items() if RunState(run["state"]).is_final)
        for _, name in ended[:-_RUNS_KEPT]:
            del self.runs[name]
            self._comms.pop(name, None)

    def _write(self, runs: Mapping[str, Any], machines: Mapping[str, Any]) -> None:
        storage.write_json(self._path, {"version": HISTORY_VERSION, "runs": runs, "machines": machines}, private=True)
