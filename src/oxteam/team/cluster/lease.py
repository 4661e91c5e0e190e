"""A training's lease on a team's workers, which keeps jobs and other trainings off their cores and GPUs."""

import asyncio
import os
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from oxteam.errors import UserError
from oxteam.team.net.rpc import RpcClient
from oxteam.timeouts import TIMEOUTS

JOB_VARIABLE = "OXTEAM_JOB"


def own_job() -> int | None:
    """The job that this process is part of."""
    return int(job) if (job := os.environ.get(JOB_VARIABLE, "")).isdecimal() else None


class Lease:
    """Lasts as long as `renew_until_released` runs. If the leader is lost, the last grants stay in force."""

    def __init__(self, rpc: RpcClient, on_change: Callable[[], None]) -> None:
        self._rpc, self._on_change = rpc, on_change
        self._lessee = {"id": uuid.uuid4().hex, "job": own_job()}
        self._released = False
        self._renewal: asyncio.Task[None] | None = None
        self.answered = False  # the leader has answered, or was found unreachable
        self.grants: dict[str, Any] | None = None  # by worker; None until the leader has answered

    def release(self) -> None:
        """On the loop that runs `renew_until_released`, which then ends."""
        self._released = True
        if self._renewal:
            self._renewal.cancel()

    async def renew_until_released(self) -> None:
        with closing(self._rpc):
            while not self._released:
                self._renewal = asyncio.create_task(self._renew())
                await asyncio.wait([self._renewal])
            with suppress(OSError):
                await self._rpc.call("release", self._report())

    async def _renew(self) -> None:
        try:
            self.grants = (await self._rpc.call("lease", self._report())).body
        except (OSError, UserError):
            await asyncio.sleep(TIMEOUTS.retry)
        self.answered = True
        self._on_change()

    def _report(self) -> dict[str, Any]:
        return self._lessee | {"grants": self.grants}
