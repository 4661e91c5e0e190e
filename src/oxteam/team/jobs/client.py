"""The user's side of the queue."""

import asyncio
import getpass
import os
import tempfile
import uuid
from collections.abc import Callable, Coroutine, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from oxteam import storage
from oxteam.errors import UserError, some
from oxteam.team.auth import credentials
from oxteam.team.jobs import file_transfer, working_dir
from oxteam.team.jobs.records import JobSpec, JobState, LaunchMode, runs_train
from oxteam.team.net.dask_tls import quieten_dask
from oxteam.team.net.event_loop import BackgroundLoop
from oxteam.team.net.routing import RoutedSecurity
from oxteam.team.net.rpc import RpcClient
from oxteam.team.system.processes import result_of
from oxteam.timeouts import TIMEOUTS

T = TypeVar("T")

_FOLLOW_SECONDS = 0.25
_CANCEL_CALLS = 15


class QueueClient:
    def __init__(self, team: str | None) -> None:
        quieten_dask()
        self._membership = credentials.for_driver(team)
        self._security = RoutedSecurity(self._membership.identity, self._membership.leader)

    def submit(
        self, spec: JobSpec, data: Sequence[Path], requirements: Path | None, array: Sequence[int] = ()
    ) -> dict[str, Any]:
        """`spec` needs no files yet: those of the working folder go with it. Returns the first job."""
        if requirements and requirements.is_dir():
            raise UserError(f"--requirements {requirements} is a folder. Give a file, as for `pip install -r`.")
        tree, places, command = working_dir.pack(Path.cwd(), [*data, *filter(None, [requirements])], spec.command)
        needs = places[-1] if requirements else None
        spec = replace(spec, command=command, requirements=needs, submitter=self._membership.name, owner=_user())

        async def work(rpc: RpcClient) -> Any:
            files = await file_transfer.upload(rpc, tree, partial(rpc.call, "put", {"is_only_copy": False}))
            return (await rpc.call("submit", {"spec": asdict(replace(spec, files=files)), "array": [*array]})).body

        return dict(self._with_rpc(work))

    def jobs(self) -> list[dict[str, Any]]:
        return list(self._with_rpc(lambda rpc: rpc.call("jobs", bulky=True)).body)

    def cancel(self, job: int) -> bool:
        """Whether its processes are known to have ended."""
        order = {"job": job, "by": f"{_user()} on {self._membership.name}"}
        return any(
            self._with_rpc(lambda rpc: rpc.call("cancel", order)).body != "running" for _ in range(_CANCEL_CALLS)
        )

    def logs(self, job: int, follow: bool, show: Callable[[bytes], None]) -> dict[str, Any]:
        """Returns the job as it then stands."""

        async def work(rpc: RpcClient) -> Any:
            after = 0
            while True:
                try:
                    answer = await rpc.call("output", {"job": job, "after": after}, bulky=not follow)
                except OSError:
                    if not follow:
                        raise
                    await asyncio.sleep(TIMEOUTS.retry)
                    with suppress(credentials.LeaderUnreachable):
                        await asyncio.to_thread(self._membership.greet)  # it may have moved
                    continue
                show(answer.pieces[0])
                if after == answer.body["after"]:
                    if not follow or answer.body["job"]["state"] not in (JobState.queued, JobState.running):
                        return answer.body["job"]
                    await asyncio.sleep(_FOLLOW_SECONDS)
                after = answer.body["after"]

        return dict(self._with_rpc(work))

    def fetch(self, jobs: int | Sequence[int], folder: Path, overwrite: bool) -> list[Path]:
        """Of a running job: what it has written so far."""

        async def work(rpc: RpcClient) -> list[Path]:
            ticket, listings = uuid.uuid4().hex, dict[int, Any]()
            for job in [jobs] if isinstance(jobs, int) else jobs:
                while listings.get(job) is None:
                    listings[job] = (await rpc.call("written", {"job": job, "ticket": ticket})).body
            files = await file_transfer.read_written(rpc, listings)
            new = {name: file for name, file in files.items() if not file_transfer.matches(folder / name, file)}
            if not overwrite and (taken := [name for name in new if os.path.lexists(folder / name)]):
                raise UserError(f"That would replace {some(taken)}. Pass --overwrite, or another folder as --out.")
            with storage.writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
                scratch = tempfile.TemporaryDirectory(prefix=".oxteam-", dir=folder)
            with scratch as drafts:
                await file_transfer.download(rpc, new, Path(drafts))
                for name in new:
                    with storage.writing(folder / name):
                        (folder / name).parent.mkdir(parents=True, exist_ok=True)
                        storage.replace(Path(drafts, name), folder / name)
            return [folder / name for name in files]

        return self._with_rpc(work)

    def _with_rpc(self, work: Callable[[RpcClient], Coroutine[Any, Any, T]]) -> T:
        async def run() -> T:
            with closing(self._security.rpc_client()) as rpc:
                return await work(rpc)

        try:
            with closing(BackgroundLoop("oxteam-queue")) as loop:
                return result_of(loop.submit(run()))
        except BrokenPipeError:
            raise
        except OSError as error:
            cure = "When it is back, `oxteam jobs` shows what it holds."
            raise UserError(f"The leader stopped answering. {cure}") from error


def _user() -> str:
    with suppress(OSError, KeyError, ImportError):  # a container's user may have no name
        return getpass.getuser()
    return "someone"


def launch_of(command: Sequence[str], nodes: int | None) -> LaunchMode:
    if runs_train(command) and not any(word.startswith(("--processes", "--device")) for word in command):
        return LaunchMode.growing if nodes is None else LaunchMode.training
    return LaunchMode.once if nodes is None else LaunchMode.ranks
