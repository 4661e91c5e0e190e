"""The figures that the page shows."""

import shlex
import time
from collections.abc import Callable
from typing import Any

from oxteam.errors import UserError
from oxteam.team.auth.authority import Registry
from oxteam.team.jobs import placement
from oxteam.team.jobs.dispatcher import Dispatcher
from oxteam.team.jobs.leases import Guest
from oxteam.tls import Invite

_FINISHED_SHOWN, _QUEUED_SHOWN = 10, 50
_RENEW_SECONDS = 3600


class PageState:
    def __init__(self, registry: Registry, dispatcher: Dispatcher, browsers: Callable[[], list[Any]]) -> None:
        self._registry, self._dispatcher, self._browsers = registry, dispatcher, browsers
        self._team = registry.read()["team"]
        self._invite: tuple[Invite, float] | None = None

    def __call__(self) -> dict[str, Any]:
        dispatcher, guests = self._dispatcher, self._dispatcher.guests
        jobs = dispatcher.shown_jobs(_FINISHED_SHOWN)
        queued = sorted((job for job in jobs if job["state"] == "queued"), key=lambda job: -job["priority"])
        others = [job for job in reversed(jobs) if job["state"] != "queued"]
        running = [job for job in others if job["state"] == "running"]
        shown = [*running, *queued[:_QUEUED_SHOWN], *(job for job in others if job["state"] != "running")]
        return {
            "team": self._team,
            "now": time.time(),
            "join": f"oxteam join {self._token()}",
            "machines": self._machines(),
            "browsers": self._browsers(),
            "jobs": [job | {"command": shlex.join(job["command"])[:300]} for job in shown],
            "queued": len(queued),
            "runs": [
                *(_run(guest, True) for guest in guests.present.values() if guest.latest),
                *(_run(guest, False) for guest in reversed(guests.ended)),
            ],
        }

    def _machines(self) -> list[dict[str, Any]]:
        dispatcher, shown = self._dispatcher, []
        systems, uses = {worker.machine: worker.system for worker in dispatcher.workers()}, dispatcher.uses()
        for name, machine in sorted(dispatcher.machines.items()):
            if room := machine.room:
                busy = room.cores - placement.left_of(room, [use for use in uses if use.machine == name]).cores
                state = "silent" if not machine.is_here else "owner's" if machine.away else "busy" if busy else "idle"
                shown.append(
                    {"name": name, "system": systems.get(name, ""), "state": state, "busy": busy, **vars(room)}
                )
        return shown

    def _token(self) -> str:
        """Made only when somebody looks."""
        try:
            if self._invite and time.time() < self._invite[1] + _RENEW_SECONDS:
                self._registry.check_invite(self._invite[0].secret)
                return self._invite[0].token()
        except UserError:  # voided by a revocation
            pass
        self._invite = self._registry.invite(), time.time()
        return self._invite[0].token()


def _run(guest: Guest, is_live: bool) -> dict[str, Any]:
    assert guest.latest is not None
    return {"title": guest.title, "live": is_live, "curve": guest.curve, **guest.latest}
