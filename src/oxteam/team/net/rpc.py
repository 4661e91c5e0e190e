"""Calls from a member to the leader's services, over the scheduler's port.

Bodies travel as JSON, which carries any file name or argument unchanged. Bytes travel beside them.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from distributed.comm import Comm
from distributed.core import send_recv

from oxteam.errors import UserError
from oxteam.team.net.dask_tls import TeamSecurity
from oxteam.timeouts import TIMEOUTS


@dataclass
class RpcMessage:
    body: Any = None
    pieces: Sequence[bytes] = ()
    comm: Comm | None = field(default=None, repr=False)  # on the leader: the caller's connection


Service = Callable[[RpcMessage], Awaitable[RpcMessage | None]]


class Refusal(UserError):
    """The leader's, as opposed to a problem on this machine."""


class LongPoll:
    """Holds calls on the leader's event loop until there is news for them."""

    def __init__(self) -> None:
        self._changed = asyncio.Event()

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def answer(self, read: Callable[[], Any], known: Any, seconds: float | None = None) -> RpcMessage:
        """With `read()`, once that differs from `known`. Without news it still answers, to show that it lives."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds or TIMEOUTS.long_poll):
                while json.loads(json.dumps(read())) == known:
                    await self._changed.wait()
        return RpcMessage(read())


def handler_for(services: Mapping[str, Service]) -> Callable[..., Awaitable[dict[str, Any]]]:
    async def handle(comm: Comm, verb: str, body: str, pieces: Sequence[bytes]) -> dict[str, Any]:
        try:
            answer = await services[verb](RpcMessage(json.loads(body), pieces, comm)) or RpcMessage()
        except UserError as error:
            return {"refusal": json.dumps(str(error))}
        return {"body": json.dumps(answer.body), "pieces": answer.pieces}

    return handle


class RpcClient:
    """One call at a time. It dials when it has to. OSError: the leader is lost."""

    def __init__(self, scheduler: str, security: TeamSecurity, retrying: bool = False) -> None:
        """A `retrying` client repeats a call until the leader is back, so its calls must be idempotent."""
        self._scheduler, self._security, self._retrying = scheduler, security, retrying
        self._comm: Comm | None = None

    async def call(self, verb: str, body: Any = None, pieces: Sequence[bytes] = (), bulky: bool = False) -> RpcMessage:
        seconds = TIMEOUTS.bulk_call if bulky or pieces else TIMEOUTS.long_poll + TIMEOUTS.connect
        while self._retrying:
            with suppress(OSError):
                return await self._try(verb, body, pieces, seconds)
            await asyncio.sleep(TIMEOUTS.retry / 2)
        return await self._try(verb, body, pieces, seconds)

    def close(self) -> None:
        comm, self._comm = self._comm, None
        if comm is not None:
            comm.abort()

    async def _try(self, verb: str, body: Any, pieces: Sequence[bytes], seconds: float) -> RpcMessage:
        try:
            if self._comm is None:
                self._comm = await self._security.connect(self._scheduler)
            async with asyncio.timeout(seconds):
                answer = await send_recv(self._comm, op="oxteam", verb=verb, body=json.dumps(body), pieces=pieces)
            if answer is None:
                raise ConnectionAbortedError("the scheduler is closing")
        except BaseException:
            self.close()
            raise
        if "refusal" in answer:
            raise Refusal(json.loads(answer["refusal"]))
        return RpcMessage(json.loads(answer["body"]), answer["pieces"])
