"""A member's calls to the scheduler and to workers."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from distributed.comm import Comm
from distributed.core import send_recv

from oxteam.team.cluster.scheduler import WorkerInfo
from oxteam.team.net.dask_tls import TeamSecurity
from oxteam.timeouts import TIMEOUTS


@asynccontextmanager
async def _connected(address: str, security: TeamSecurity) -> AsyncIterator[Comm]:
    comm = await security.connect(address)
    try:
        yield comm
    finally:
        comm.abort()


async def call(address: str, security: TeamSecurity, op: str, **arguments: Any) -> Any:
    async with _connected(address, security) as comm:
        return await send_recv(comm, op=op, **arguments)


async def follow_workers(scheduler: str, security: TeamSecurity) -> AsyncGenerator[list[WorkerInfo], None]:
    """Yield the workers at each change and every few seconds, applying revocations. OSError: the leader is lost."""
    async with _connected(scheduler, security) as comm:
        version = -1
        while True:
            async with asyncio.timeout(TIMEOUTS.long_poll + TIMEOUTS.connect):
                answer = await send_recv(comm, op="oxteam_workers", known=version)
            version = answer["version"]
            security.guard.revoke(answer["revoked"])
            yield [WorkerInfo(**worker) for worker in answer["workers"]]
