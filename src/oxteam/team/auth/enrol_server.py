"""The leader's enrolment server: the one port that a machine with no certificate may talk to.

An exchange is one line of JSON each way. Nothing that arrives here is unpickled.
"""

import asyncio
import json
import ssl
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from oxteam import tls
from oxteam.errors import UserError
from oxteam.team.auth import versions
from oxteam.team.auth.authority import TeamAuthority
from oxteam.timeouts import TIMEOUTS

if TYPE_CHECKING:  # `oxteam join` imports this module, and is spared the second that Dask takes
    from oxteam.team.cluster.scheduler import TeamScheduler

LINE_BYTES = 16_384


class NameTaken(UserError):
    pass


class EnrolServer:
    def __init__(self, authority: TeamAuthority, identity: tls.Identity, scheduler: "TeamScheduler") -> None:
        self._authority, self._identity, self._scheduler = authority, identity, scheduler
        self._versions = versions.installed()
        self.scheduler_address: str | None = None

    async def open(self, host: str, port: int) -> asyncio.Server:
        context = self._identity.context(server=True)
        context.verify_mode = ssl.CERT_OPTIONAL
        return await asyncio.start_server(
            self._serve, host, port, ssl=context, ssl_handshake_timeout=TIMEOUTS.enrolment, limit=LINE_BYTES
        )

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(Exception):  # garbage gets no answer
            async with asyncio.timeout(TIMEOUTS.enrolment):
                request = json.loads(await reader.readline())
                try:
                    answer = await self._answer(request, tls.peer_serial(writer.get_extra_info("ssl_object")))
                except UserError as refusal:
                    answer = {"refusal": str(refusal), "name_taken": isinstance(refusal, NameTaken)}
                writer.write(json.dumps(answer).encode() + b"\n")
                await writer.drain()
        writer.close()

    async def _answer(self, request: dict[str, Any], serial: str | None) -> dict[str, Any]:
        name = request["name"]
        if serial is None:
            self._authority.check_invite(secret := bytes.fromhex(request["secret"]))
        else:
            self._scheduler.revoke(revoked := self._authority.revoked())
            if serial in revoked:
                raise UserError(f"{name} was revoked from the team. It needs a new invite from the leader.")
        if problem := versions.mismatch(name, request["versions"], self._versions):
            raise UserError(problem)
        if self.scheduler_address is None:
            raise ConnectionError  # still starting

        namesakes = [worker for worker in self._scheduler.workers() if worker.machine == name]
        if (serial is None or request["to_work"]) and any(worker.serial != serial for worker in namesakes):
            raise NameTaken(f"A machine named {name} is already in the team. Choose another with --name.")
        if serial is None:
            certificate = self._authority.enrol(secret, name, request["public_key"])
            team = self._authority.read()["team"]
            return {"team": team, "authority": self._identity.authority, "certificate": certificate}
        if request["to_work"]:
            for stale in namesakes:  # Dask would refuse the returning worker until they timed out
                await self._scheduler.evict(stale)
        return {"scheduler": self.scheduler_address}
