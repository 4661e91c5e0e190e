"""The figures that the page shows."""

import shlex
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from oxteam.errors import UserError
from oxteam.team.auth.authority import TeamAuthority
from oxteam.team.jobs import placement
from oxteam.team.jobs.dispatcher import Dispatcher
from oxteam.team.jobs.leases import Lessee
from oxteam.tls import Invite

_FINISHED_SHOWN, _QUEUED_SHOWN = 10, 50
_RENEW_SECONDS = 3600


class PageState:
    def __init__(self, authority: TeamAuthority, dispatcher: Dispatcher, browsers: Callable[[], list[Any]]) -> None:
        self._authority, self._dispatcher, self._browsers = authority, dispatcher, browsers
        self._team = authority.read()["team"]
        self._invite: tuple[Invite, float] | None = None

    def __call__(self) -> dict[str, Any]:
        dispatcher, leases = self._dispatcher, self._dispatcher.leases
        jobs = dispatcher.shown_jobs(_FINISHED_SHOWN)
        queued = sorted((job for job in jobs if job["state"] == "queued"), key=lambda job: -job["priority"])
        running = [job for job in reversed(jobs) if job["state"] == "running"]
        finished = [job for job in reversed(jobs) if job["state"] not in ("queued", "running")]
        shown = [*running, *queued[:_QUEUED_SHOWN], *finished]
        return {
            "team": self._team,
            "now": time.time(),
            "join": f"oxteam join {self._token()}",
            "machines": self._machines(),
            "browsers": self._browsers(),
            "jobs": [job | {"command": shlex.join(job["command"])[:300]} for job in shown],
            "queued": len(queued),
            "runs": [
                *(_run(lessee, True) for lessee in leases.active.values() if lessee.latest),
                *(_run(lessee, False) for lessee in reversed(leases.ended)),
            ],
        }

    def _machines(self) -> list[dict[str, Any]]:
        dispatcher, shown = self._dispatcher, []
        systems, uses = {worker.machine: worker.system for worker in dispatcher.workers()}, dispatcher.uses()
        for name, machine in sorted(dispatcher.machines.items()):
            if capacity := machine.capacity:
                busy = capacity.cores - placement.free_on(name, capacity, uses).cores
                state = "silent" if not machine.is_here else "owner's" if machine.away else "busy" if busy else "idle"
                system = systems.get(name, "")
                shown.append({"name": name, "system": system, "state": state, "busy": busy, **vars(capacity)})
        return shown

    def _token(self) -> str:
        """An invite, which is made only when somebody opens the page."""
        if self._invite and time.time() < self._invite[1] + _RENEW_SECONDS:
            with suppress(UserError):  # a revocation may have voided it
                self._authority.check_invite(self._invite[0].secret)
                return self._authority.invite_with(self._invite[0].secret).token()
        self._invite = self._authority.invite(), time.time()
        return self._invite[0].token()


def _run(lessee: Lessee, is_live: bool) -> dict[str, Any]:
    assert lessee.latest is not None
    return {"title": lessee.title, "live": is_live, "curve": lessee.curve, **lessee.latest}
