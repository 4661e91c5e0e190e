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
from oxteam.team.jobs.records import JobSpec, LaunchMode, Resources
from oxteam.team.net.rpc import RpcClient
from oxteam.team.transfer.blob_store import BlobCache

_SEND_SECONDS = 0.2
_OUTPUT_AT_ONCE = 1 << 20


@dataclass
class AgentContext:
    team: str
    machine: str
    host: str
    capacity: Resources
    folder: Path
    connect: Callable[[], RpcClient]


class Task:
    def __init__(self, context: AgentContext, assignment: Mapping[str, Any]) -> None:
        self._context, self._spec = context, JobSpec.from_json(assignment["spec"])
        self._ids = {key: assignment[key] for key in ("job", "attempt", "node")}
        self._resources = Resources.from_json(assignment["resources"])
        self._folder = context.folder / f"{assignment['job']}.{assignment['attempt']}"
        self._work = self._folder / "work"
        self._rpc = context.connect()
        self._rendezvous: asyncio.Future[list[Any]] = asyncio.Future()
        self._runner: subprocess.Popen[bytes] | None = None
        self._preparing = asyncio.create_task(self._prepare())
        self._running = asyncio.create_task(self._run())

    def follow(self, assignment: Mapping[str, Any]) -> None:
        if assignment["stop"]:
            self.stop()
        elif assignment["rendezvous"] and not self._rendezvous.done():
            self._rendezvous.set_result(assignment["rendezvous"])

    def stop(self) -> None:
        self._preparing.cancel()
        if self._runner and self._runner.stdin:
            with suppress(OSError):
                self._runner.stdin.close()

    def wait_for_processes(self) -> None:
        if self._runner:
            self._runner.wait()

    async def abandon(self) -> None:
        self.stop()
        self._running.cancel()
        await asyncio.to_thread(self.wait_for_processes)
        threading.Thread(target=shutil.rmtree, args=(self._folder, True), daemon=True).start()

    async def _prepare(self) -> working_dir.Stamps:
        """Returns the files as they stand before the job. No await may follow the runner's start."""
        listing = await file_transfer.read_listing(self._rpc, self._spec.files)
        with storage.writing(self._work):
            self._work.mkdir(parents=True, exist_ok=True)
        await file_transfer.download(self._rpc, listing["files"], self._work, BlobCache(), listing["folders"])
        before, rendezvous = await asyncio.to_thread(working_dir.stamps, self._work), None
        if self._spec.launch is LaunchMode.ranks:
            with socket.create_server((self._context.host, 0)) as listener:  # until every machine has its files
                await self._rpc.call("report", self._ids | {"rendezvous": listener.getsockname()})
                rendezvous = await self._rendezvous
        self._start_runner(rendezvous, listing["files"])
        return before

    def _start_runner(self, rendezvous: list[Any] | None, files: Mapping[str, Any]) -> None:
        context, spec, share = self._context, self._spec, self._resources
        common = env_vars.for_job(self._ids["job"], context.team, share)
        ranks = env_vars.for_ranks(self._ids, spec.request, share, context.host, rendezvous) if rendezvous else [{}]
        settings = {
            "command": spec.command,
            "environments": [common | rank for rank in ranks],
            "seconds": spec.request.seconds,
            "memory": spec.request.memory or context.capacity.memory,
            "requirements": spec.requirements,
            "hashes": {name: file["pieces"] for name, file in files.items()} if spec.requirements else {},
            "machine": context.machine,
            "outcome": str(self._folder / "outcome.json"),
        }
        (self._folder / "settings.json").write_text(json.dumps(settings))
        self._runner = subprocess.Popen(
            [sys.executable, "-P", "-m", "oxteam.team.jobs.runner", self._folder / "settings.json"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=self._work,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    async def _run(self) -> None:
        with closing(self._rpc):
            last: dict[str, Any] = {"written": []}
            try:
                await asyncio.wait([self._preparing])
                if not self._preparing.cancelled():
                    before = self._preparing.result()
                    await self._relay_output()
                    await self._report(self._outcome())
                    tree = await asyncio.to_thread(working_dir.written_since, self._work, before)
                    last["written"] = await file_transfer.upload(self._rpc, tree) if tree.files else []
            except Exception as error:
                self.stop()
                cause = error if isinstance(error, UserError) else repr(error)
                last["problem"] = f"on {self._context.machine}: {cause}"
            await self._report(last)

    async def _relay_output(self) -> None:
        """Until the runner ends. It caps the output, so all of it can wait here for a leader that is away."""
        unsent, start, ended = bytearray(), 0, Future[None]()

        def read() -> None:
            assert self._runner is not None and self._runner.stdout is not None
            with self._runner.stdout as output:
                while chunk := os.read(output.fileno(), 65536):
                    unsent.extend(chunk)
            self._runner.wait()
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
                await self._rpc.call("report", self._ids | {"start": start}, [text])
            del unsent[: len(text)]
            start += len(text)
            await asyncio.wait([waited], timeout=0 if len(unsent) > _OUTPUT_AT_ONCE else _SEND_SECONDS)

    def _outcome(self) -> dict[str, Any]:
        assert self._runner is not None
        self.stop()
        with suppress(OSError, ValueError):
            return dict(json.loads((self._folder / "outcome.json").read_text()))
        if sys.platform != "win32":
            with suppress(OSError):
                os.killpg(self._runner.pid, signal.SIGKILL)
        return {"exit_code": 1, "problem": f"it was killed on {self._context.machine}"}

    async def _report(self, report: dict[str, Any]) -> None:
        while True:
            with suppress(UserError):
                await self._rpc.call("report", self._ids | report)
                return
            await asyncio.sleep(5)
