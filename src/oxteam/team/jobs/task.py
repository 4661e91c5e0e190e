"""One machine's part of one attempt at a job: fetch its files, run it, send its output and what it wrote."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from oxteam import storage
from oxteam.errors import UserError
from oxteam.team.jobs import env_vars, file_transfer, working_dir
from oxteam.team.jobs.records import JobSpec, LaunchMode, Resources
from oxteam.team.net.rpc import Refusal, RpcClient
from oxteam.team.transfer.blob_store import BlobCache
from oxteam.timeouts import TIMEOUTS

_SEND_SECONDS = 0.2
_OUTPUT_AT_ONCE = 1 << 20
_LEAST_ROOM = 1 << 20
_OUTCOME_BYTES = 4096


@dataclass
class AgentContext:
    team: str
    machine: str
    host: str
    capacity: Resources
    folder: Path
    connect: Callable[[], RpcClient]
    fault: str | None = None  # why this machine can start no job

    def check_disk(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.folder) as file:
                file.write(bytes(_LEAST_ROOM))
            self.fault = None
        except OSError as error:
            self.fault = f"{self.machine} takes no jobs, as it cannot write to {self.folder.parent}: {error.strerror}"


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
        self._is_cancelled = False
        self._preparing = asyncio.create_task(self._prepare())
        self._running = asyncio.create_task(self._run())

    def follow(self, assignment: Mapping[str, Any]) -> None:
        self._is_cancelled = assignment["cancelled"]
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
        (self._folder / "outcome.json").write_bytes(b" " * _OUTCOME_BYTES)  # now, as the job may fill the disk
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
            await asyncio.wait([self._preparing])
            if self._preparing.cancelled():
                await self._report({"written": []})
            elif error := self._preparing.exception():
                await self._report({"written": []} | self._why_not_started(error))
            else:
                await self._relay_output()
                await self._report(self._outcome())
                await self._report(await self._send_files(self._preparing.result()))

    def _why_not_started(self, error: BaseException) -> dict[str, Any]:
        """The job goes elsewhere if this machine is at fault, as when its disk is full."""
        context = self._context
        shutil.rmtree(self._folder, ignore_errors=True)
        if cause := next((each for each in (error, error.__cause__) if isinstance(each, OSError)), None):
            context.check_disk()
            reason = f"{context.machine} could not start it: {cause.strerror or cause}"
            return {"declined": reason, "machine": context.machine, "fault": context.fault}
        return {"problem": f"on {context.machine}: {error if isinstance(error, UserError) else repr(error)}"}

    async def _send_files(self, before: working_dir.Stamps) -> dict[str, Any]:
        """Returns the last report. What cannot be sent stays on this machine."""
        written, put = [], partial(self._insist, "put", {"is_only_copy": True})
        try:
            tree, problem = await asyncio.to_thread(working_dir.written_since, self._work, before)
            written = await file_transfer.upload(self._rpc, tree, put) if tree.files else []
        except Exception as error:
            problem = str(error).rstrip(".") if isinstance(error, UserError) else repr(error)
        if problem is None:
            return {"written": written}
        problem = f"not all of its files were sent: {problem}"
        with suppress(OSError, UserError):
            name = f"job-{self._ids['job']}-{uuid.uuid4().hex[:8]}"
            place = await asyncio.to_thread(working_dir.set_aside, self._work, before, name)
            problem += f". They are on {self._context.machine}, in {place}"
        return {"written": written, "problem": problem}

    async def _insist(self, verb: str, body: Any, pieces: Sequence[bytes]) -> None:
        """While the leader's disk is full, all waits here. Only cancelling the job gives it up."""
        while True:
            try:
                await self._rpc.call(verb, body, pieces)
                return
            except Refusal:
                if self._is_cancelled:
                    raise
            await asyncio.sleep(TIMEOUTS.long_poll)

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
            with suppress(Refusal):
                await self._insist("report", self._ids | {"start": start}, [text])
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
            await asyncio.sleep(TIMEOUTS.long_poll)
