"""A machine's side of the queue: it asks the leader what should run here, and starts and stops tasks to match.

The answer is always the whole list, so a lost message or a restart of the leader changes nothing.
"""

import asyncio
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from oxteam import storage
from oxteam.errors import UserError
from oxteam.team.auth.credentials import Membership
from oxteam.team.jobs.records import Resources
from oxteam.team.jobs.task import AgentContext, Task, keep_results
from oxteam.team.net.routing import RoutedSecurity
from oxteam.timeouts import TIMEOUTS


class Agent:
    def __init__(
        self, membership: Membership, security: RoutedSecurity, capacity: Resources, is_away: Callable[[], bool]
    ) -> None:
        folder = storage.private_folder(storage.cache_folder() / "jobs") / f"{membership.pin[:16]}-{membership.name}"
        _clear(folder)  # what a killed agent left
        self._connected, connect = asyncio.Event(), partial(security.rpc_client, retrying=True)
        self._ports: dict[str, bool] = {}
        self._context = AgentContext(membership.team, membership.name, "", capacity, folder, connect)
        self._is_away = is_away
        self._tasks: dict[str, Task] = {}

    def connect(self, own_host: str, is_open: bool, leader_is_open: bool) -> None:
        """A machine is open if any of its ports can be reached, as the ranks of a script need."""
        self._context.host, self._ports = own_host, {"is_open": is_open, "leader_is_open": leader_is_open}
        self._connected.set()

    async def run(self) -> None:
        await self._connected.wait()
        context = self._context
        rpc, known = context.connect(), None
        about = {"machine": context.machine, "agent": uuid.uuid4().hex, "capacity": asdict(context.capacity)}
        while True:
            if context.fault:
                context.check_disk()
            with suppress(UserError):
                now = self._ports | {"away": self._is_away(), "fault": context.fault, "known": known}
                known = (await rpc.call("assignments", about | now)).body
                await self._reconcile(known)
                continue
            await asyncio.sleep(TIMEOUTS.long_poll)

    def end_all(self) -> None:
        """Returns once no process of any job is left."""
        for task in self._tasks.values():
            task.stop()
        for task in self._tasks.values():
            task.wait_for_processes()
        _clear(self._context.folder)

    async def _reconcile(self, assignments: dict[str, Any]) -> None:
        # A task is kept until the leader no longer names it: else it would be started again.
        for key in self._tasks.keys() - assignments.keys():
            await self._tasks[key].abandon()
            del self._tasks[key]
        for key, assignment in assignments.items():
            if key not in self._tasks:
                self._tasks[key] = Task(self._context, assignment)
            self._tasks[key].follow(assignment)


def _clear(folder: Path) -> None:
    for each in folder.glob("*"):
        keep_results(each)
    shutil.rmtree(folder, ignore_errors=True)
