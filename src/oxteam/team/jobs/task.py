"""One machine's part of one attempt at a job: fetch its files, run it, send its output and what it wrote."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oxteam import storage
from oxteam.errors import UserError
from oxteam.team.jobs import env_vars, file_transfer, working_dir
from oxteam.team.jobs.records import Launch, Room, Spec
from oxteam.team.net.rpc import RpcClient
from oxteam.team.transfer.blob_store import BlobCache

_SEND_SECONDS = 0.2
_OUTPUT_AT_ONCE = 1 << 20


@dataclass
class Site:
    team: str
    machine: str
    host: str
    room: Room
    folder: Path
    dial: Callable[[], RpcClient]


class Task:
    def __init__(self, site: Site, assignment: Mapping[str, Any]) -> None:
        self._site, self._spec = site, Spec.from_json(assignment["spec"])
        self._which = {key: assignment[key] for key in ("job", "attempt", "node")}
        self._room = Room.from_json(assignment["room"])
        self._folder = site.folder / f"{assignment['job']}.{assignment['attempt']}"
        self._work = self._folder / "work"
        self._line = site.dial()
        self._meeting: asyncio.Future[list[Any]] = asyncio.Future()
        self._keeper: subprocess.Popen[bytes] | None = None
        self._preparing = asyncio.create_task(self._prepare())
        self._running = asyncio.create_task(self._run())

    def follow(self, assignment: Mapping[str, Any]) -> None:
        if assignment["stop"]:
            self.stop()
        elif assignment["meeting"] and not self._meeting.done():
            self._meeting.set_result(assignment["meeting"])

    def stop(self) -> None:
        self._preparing.cancel()
        if self._keeper and self._keeper.stdin:
            with suppress(OSError):
                self._keeper.stdin.close()

    def wait_for_processes(self) -> None:
        if self._keeper:
            self._keeper.wait()

    async def abandon(self) -> None:
        self.stop()
        self._running.cancel()
        await asyncio.to_thread(self.wait_for_processes)
        threading.Thread(target=shutil.rmtree, args=(self._folder, True), daemon=True).start()

    async def _prepare(self) -> dict[Path, tuple[int, int]]:
        """Returns the files as they stand before the job. The keeper is started last, with no pause after it."""
        listing = await file_transfer.read_listing(self._line, self._spec.files)
        with storage.writing(self._work):
            for name in ("", *listing["folders"]):
                (self._work / name).mkdir(parents=True, exist_ok=True)
        await file_transfer.download(self._line, listing["files"], self._work, BlobCache())
        before, meeting = await asyncio.to_thread(working_dir.stamps, self._work), None
        if self._spec.launch is Launch.ranks:
            with socket.create_server((self._site.host, 0)) as held:  # until every machine has its files
                await self._line.call("report", self._which | {"meeting": held.getsockname()})
                meeting = await self._meeting
        self._start_keeper(meeting, listing["files"])
        return before

    def _start_keeper(self, meeting: list[Any] | None, files: Mapping[str, Any]) -> None:
        site, spec = self._site, self._spec
        shared = env_vars.for_job(self._which["job"], site.team, self._room)
        ranks = env_vars.for_ranks(self._which, spec.ask, self._room, site.host, meeting) if meeting else [{}]
        orders = {
            "command": spec.command,
            "environments": [shared | rank for rank in ranks],
            "seconds": spec.ask.seconds,
            "memory": spec.ask.memory or site.room.memory,
            "requirements": spec.requirements,
            "hashes": {name: file["pieces"] for name, file in files.items()} if spec.requirements else {},
            "machine": site.machine,
            "outcome": str(self._folder / "outcome.json"),
        }
        (self._folder / "orders.json").write_text(json.dumps(orders))
        self._keeper = subprocess.Popen(
            [sys.executable, "-P", "-m", "oxteam.team.jobs.runner", self._folder / "orders.json"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=self._work,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    async def _run(self) -> None:
        with closing(self._line):
            last: dict[str, Any] = {"written": []}
            try:
                await asyncio.wait([self._preparing])
                if not self._preparing.cancelled():
                    before = self._preparing.result()
                    await self._relay_output()
                    await self._report(self._outcome())
                    tree = await asyncio.to_thread(working_dir.written_since, self._work, before)
                    last["written"] = await file_transfer.upload(self._line, tree) if tree.files else []
            except Exception as error:
                self.stop()
                last["problem"] = f"on {self._site.machine}: {error if isinstance(error, UserError) else repr(error)}"
            await self._report(last)

    async def _relay_output(self) -> None:
        """Until the keeper ends. It caps the output, so all of it can wait here for a leader that is away."""
        unsent, start, ended = bytearray(), 0, Future[None]()

        def read() -> None:
            assert self._keeper is not None and self._keeper.stdout is not None
            with self._keeper.stdout as output:
                while chunk := os.read(output.fileno(), 65536):
                    unsent.extend(chunk)
            self._keeper.wait()
            ended.set_result(None)

        threading.Thread(target=read, daemon=True).start()
        waited = asyncio.wrap_future(ended)
        while not ended.done() or unsent:
            if not unsent:
                await asyncio.wait([waited], timeout=_SEND_SECONDS)
                continue
            text = bytes(unsent[:_OUTPUT_AT_ONCE])
            text = text[: text.rfind(b"\n") + 1] or text  # other machines' lines must not land inside one
            with suppress(UserError):  # the leader's disk is full, which need not end the job
                await self._line.call("report", self._which | {"start": start}, [text])
            del unsent[: len(text)]
            start += len(text)
            await asyncio.wait([waited], timeout=0 if len(unsent) > _OUTPUT_AT_ONCE else _SEND_SECONDS)

    def _outcome(self) -> dict[str, Any]:
        assert self._keeper is not None
        self.stop()
        with suppress(OSError, ValueError):
            return dict(json.loads((self._folder / "outcome.json").read_text()))
        if sys.platform != "win32":
            with suppress(OSError):
                os.killpg(self._keeper.pid, signal.SIGKILL)
        return {"exit_code": 1, "problem": f"it was killed on {self._site.machine}"}

    async def _report(self, news: dict[str, Any]) -> None:
        while True:
            with suppress(UserError):
                await self._line.call("report", self._which | news)
                return
            await asyncio.sleep(5)
