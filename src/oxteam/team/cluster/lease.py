"""A training's hold on a team's workers, which keeps jobs and other trainings off their cores and GPUs."""

import asyncio
import os
import uuid
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

from oxteam.errors import UserError
from oxteam.team.net.rpc import RpcClient
from oxteam.timeouts import TIMEOUTS

JOB_VARIABLE = "OXTEAM_JOB"


class Lease:
    """Lasts as long as `keep` runs. If the leader is lost, the last grant stands."""

    def __init__(self, line: RpcClient, machine: str, on_change: Callable[[], None]) -> None:
        self._line, self._on_change = line, on_change
        self._who = {"id": uuid.uuid4().hex, "machine": machine, "job": os.environ.get(JOB_VARIABLE)}
        self._news: deque[Mapping[str, Any]] = deque(maxlen=2000)
        self._released = False
        self._asking: asyncio.Task[None] | None = None
        self.answered = False  # or found unreachable
        self.seats: dict[str, Any] | None = None  # by worker; None while the leader has said nothing

    def tell(self, step: Mapping[str, Any]) -> None:
        """For the status page. Does not block."""
        self._news.append(step)

    def release(self) -> None:
        """On the loop that runs `keep`, which then ends."""
        self._released = True
        if self._asking:
            self._asking.cancel()

    async def keep(self) -> None:
        with closing(self._line):
            while not self._released:
                self._asking = asyncio.create_task(self._ask())
                await asyncio.wait([self._asking])
            with suppress(OSError):
                await self._line.call("release", self._report())

    async def _ask(self) -> None:
        try:
            self.seats = (await self._line.call("claim", self._report())).body
        except (OSError, UserError):
            await asyncio.sleep(TIMEOUTS.retry)
        self.answered = True
        self._on_change()

    def _report(self) -> dict[str, Any]:
        return self._who | {"seats": self.seats, "steps": [self._news.popleft() for _ in range(len(self._news))]}
