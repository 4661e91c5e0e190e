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
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from oxteam import storage
from oxteam.errors import UserError
from oxteam.team.jobs import env_vars, file_transfer, training, working_dir
from oxteam.team.jobs.records import JobSpec, LaunchMode, ListingHashes, Resources
from oxteam.team.net.rpc import Refusal, RpcClient
from oxteam.team.transfer.blob_store import BlobCache
from oxteam.timeouts import TIMEOUTS

_SEND_SECONDS = 0.2
_OUTPUT_AT_ONCE = 1 << 20
_SNAPSHOT_TRIES = 3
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


def keep_results(folder: Path) -> None:
    """Of a task that the leader has given up: if its command had come to its own end, set its files aside."""
    with suppress(OSError, ValueError, UserError):
        outcome = json.loads((folder / "outcome.json").read_text())
        if outcome["exit_code"] == 0 or outcome["problem"]:
            working_dir.set_aside(folder / "work", {}, int(folder.name.partition(".")[0]))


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
        self._inputs, self._is_cancelled = assignment["inputs"], False
        self._checkpoint = assignment["checkpoint"]
        self._run_folder = training.RunFolder(self._work, self._spec.command if self._spec.is_training else [])
        self._last_report: asyncio.Task[Any] | None = None
        self._snapshots: dict[str, asyncio.Task[None]] = {}  # by ticket
        self._preparing = asyncio.create_task(self._prepare())
        self._running = asyncio.create_task(self._run())

    def follow(self, assignment: Mapping[str, Any]) -> None:
        self._is_cancelled = assignment["cancelled"]
        for ticket in assignment["snapshots"]:
            if ticket not in self._snapshots:
                self._snapshots[ticket] = asyncio.create_task(self._send_snapshot(ticket))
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
        for task in (self._running, *self._snapshots.values()):
            task.cancel()
        await asyncio.to_thread(self.wait_for_processes)
        if not (self._last_report and await self._last_report):
            await asyncio.to_thread(keep_results, self._folder)
        (self._folder / "outcome.json").unlink(missing_ok=True)
        self._rpc.close()
        threading.Thread(target=shutil.rmtree, args=(self._folder, True), daemon=True).start()

    async def _prepare(self) -> working_dir.Stamps:
        """Returns the files as they stand before the job. No await may follow the runner's start."""
        listing = await file_transfer.read_listing(self._rpc, self._spec.files)
        for generation in self._inputs:
            listing["files"] |= await file_transfer.read_written(self._rpc, generation)
        with storage.writing(self._work):
            self._work.mkdir(parents=True, exist_ok=True)
        await file_transfer.download(self._rpc, listing["files"], self._work, BlobCache(), listing["folders"])
        before, rendezvous = await asyncio.to_thread(working_dir.stamps, self._work), None
        if self._checkpoint:
            await self._run_folder.restore(self._rpc, self._checkpoint)
        if self._spec.launch is LaunchMode.ranks:
            with socket.create_server((self._context.host, 0)) as listener:  # until every machine has its files
                await self._rpc.call("report", self._ids | {"rendezvous": listener.getsockname()})
                rendezvous = await self._rendezvous
        self._start_runner(rendezvous, listing["files"])
        return before

    def _start_runner(self, rendezvous: list[Any] | None, files: Mapping[str, Any]) -> None:
        context, spec, share = self._context, self._spec, self._resources
        common = env_vars.for_job(self._ids["job"], context.team, share)
        common |= {} if spec.array_index is None else {"OXTEAM_ARRAY_INDEX": str(spec.array_index)}
        ranks = env_vars.for_ranks(self._ids, spec.request, share, context.host, rendezvous) if rendezvous else [{}]
        # A run outside the job's folder is on a disk that the machines share, and needs no copy to go on from.
        resumes = spec.is_training and (
            self._checkpoint
            or (self._ids["attempt"] > 1 and not self._run_folder.path and "--overwrite" not in spec.command)
        )
        settings = {
            "command": training.resuming(spec.command) if resumes else spec.command,
            "ends_by_itself": spec.is_training,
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
        await asyncio.wait([self._preparing])
        last: dict[str, Any] = {"written": self._checkpoint or []}
        if not self._preparing.cancelled():
            if error := self._preparing.exception():
                last |= self._why_not_started(error)
            else:
                await self._run_to_its_end()
                await self._report(self._outcome())
                last = await self._send_files(self._preparing.result())
        # A task of its own, as the leader may stop naming the job before its answer to this has come.
        self._last_report = asyncio.create_task(self._report(last))

    async def _run_to_its_end(self) -> None:
        sending = asyncio.create_task(self._run_folder.send_checkpoints(self._context.connect(), self._ids))
        try:
            await self._relay_output()
        finally:
            sending.cancel()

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
            place = await asyncio.to_thread(working_dir.set_aside, self._work, before, self._ids["job"])
            problem += f". They are on {self._context.machine}, in {place}"
        return {"written": written, "problem": problem}

    async def _send_snapshot(self, ticket: str) -> None:
        """What the job has written so far. It is tried again if the job rewrites a file meanwhile."""
        files: ListingHashes | str = []
        with closing(self._context.connect()) as rpc:
            for _try in range(_SNAPSHOT_TRIES if self._runner else 0):
                try:
                    tree, _ = await asyncio.to_thread(working_dir.written_since, self._work, self._preparing.result())
                    files = await file_transfer.upload(rpc, tree, partial(rpc.call, "put", {"is_only_copy": False}))
                    break
                except UserError as error:
                    files = str(error)
            await rpc.call("snapshot", self._ids | {"ticket": ticket, "files": files})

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

    async def _report(self, report: dict[str, Any]) -> Any:
        while True:
            with suppress(UserError):
                return (await self._rpc.call("report", self._ids | report)).body
            await asyncio.sleep(TIMEOUTS.long_poll)
