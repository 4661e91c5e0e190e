"""The leader's enrolment server: the one service that a machine with no certificate may talk to.

An exchange is one line of JSON each way. Nothing that arrives here is unpickled.
"""

import asyncio
import json
import socket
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
        self._context = identity.context(server=True)
        self._context.verify_mode = ssl.CERT_OPTIONAL

    async def accept(self, connection: socket.socket) -> None:
        protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader(LINE_BYTES), self._serve)
        await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, connection, ssl=self._context)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(Exception):  # garbage gets no answer
            async with asyncio.timeout(TIMEOUTS.enrolment):
                request = json.loads(await reader.readline())
                try:
                    answer = await self._answer(request, tls.peer_serial(writer.get_extra_info("ssl_object")))
                except UserError as refusal:
                    answer = {"refusal": str(refusal), "name_taken": isinstance(refusal, NameTaken)}
                answer["host"] = writer.get_extra_info("peername")[0]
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
            team = self._authority.invite_with(secret).token() if serial is None else self._authority.read()["team"]
            raise UserError(f"{problem}\nOr let uv set it up, with this one line:\n{self._authority.setup_line(team)}")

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
        return {}
