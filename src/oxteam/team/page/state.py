"""The figures that the page shows."""

import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from oxteam.errors import UserError
from oxteam.report.run_status import RunState
from oxteam.team import INVITE_HOURS
from oxteam.team.auth.authority import TeamAuthority
from oxteam.team.jobs import placement
from oxteam.team.jobs.dispatcher import Dispatcher
from oxteam.team.page.history import History
from oxteam.tls import Invite

_QUEUED_SHOWN = 50
_LONGEST_COMMAND = 2000
_RENEW_SECONDS = 3600


class PageState:
    def __init__(
        self, authority: TeamAuthority, dispatcher: Dispatcher, history: History, browsers: Callable[[], list[Any]]
    ) -> None:
        self._authority, self._dispatcher, self._history, self._browsers = authority, dispatcher, history, browsers
        self._team = authority.read()["team"]
        self._invite: tuple[Invite, float] | None = None

    def __call__(self) -> dict[str, Any]:
        lifecycle, here = self._dispatcher.lifecycle, self.machines()
        queued = [job for job in lifecycle.unfinished.values() if job.state == "queued"]
        queued.sort(key=lambda job: (-job.spec.priority, job.id))
        jobs = map(self._dispatcher.shown, [*lifecycle.running()[::-1], *queued[:_QUEUED_SHOWN], *lifecycle.last_ended])
        gone = {name: each | {"state": "gone"} for name, each in self._history.machines.items() if name not in here}
        token, made = self._token()
        return {
            "team": self._team,
            "now": time.time(),
            "join": f"oxteam join {token}",
            "setup": self._authority.setup_line(token),
            "expires": made + 3600 * INVITE_HOURS,
            "machines": [*here.values(), *(gone[name] for name in sorted(gone))],
            "browsers": self._browsers(),
            "jobs": [job | {"command": _shortened(shlex.join(job["command"]))} for job in jobs],
            "queued": len(queued),
            "runs": sorted(map(self._run, self._history.runs.values()), key=_place_of_run),
        }

    def machines(self) -> dict[str, dict[str, Any]]:
        """Those that answer."""
        dispatcher, shown = self._dispatcher, {}
        systems, uses = {worker.machine: worker.system for worker in dispatcher.workers()}, dispatcher.uses()
        for name, machine in sorted(dispatcher.machines.items()):
            if (capacity := machine.capacity) and machine.is_here:
                busy = capacity.cores - placement.free_on(name, capacity, uses).cores
                state = "owner's" if machine.away else "busy" if busy else "idle"
                about = {"name": name, "system": systems.get(name, ""), "state": state, "fault": machine.fault}
                shown[name] = about | {"busy": busy, **vars(capacity)}
        return shown

    def log(self, job: int) -> Iterator[bytes]:
        store, after = self._dispatcher.lifecycle.store, 0
        self._dispatcher.lifecycle.job(job)
        while (more := store.output(job, after))[0] != after:
            after = more[0]
            yield more[1]

    def _run(self, run: dict[str, Any]) -> dict[str, Any]:
        """A job knows better why its training was cut off."""
        with suppress(UserError):
            if run.get("is_cut_off") and run["job"] and (reason := self._dispatcher.lifecycle.job(run["job"]).reason):
                return run | {"outcome": f"Job {run['job']}: {reason}."}
        return run

    def _token(self) -> tuple[str, float]:
        """An invite and when it was made, which is only when somebody opens the page."""
        if self._invite and time.time() < self._invite[1] + _RENEW_SECONDS:
            with suppress(UserError):  # a revocation may have voided it
                self._authority.check_invite(self._invite[0].secret)
                return self._authority.invite_with(self._invite[0].secret).token(), self._invite[1]
        try:
            self._invite = self._authority.invite(), time.time()
        except UserError:  # a full disk, which is when the page is most needed
            return "", 0.0
        return self._invite[0].token(), self._invite[1]


def _place_of_run(run: dict[str, Any]) -> tuple[bool, float]:
    """Those under way, the oldest first; then the others, the last to end first."""
    is_over = RunState(run["state"]).is_final
    return is_over, -run["heard"] if is_over else run["started"]


def _shortened(command: str) -> str:
    return command if len(command) <= _LONGEST_COMMAND else f"{command[:_LONGEST_COMMAND]}…"
