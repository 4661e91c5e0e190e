"""What the queue does for a job that runs `oxteam train`: it keeps the run's folder, and resumes from it."""

import asyncio
import shutil
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import Any

from oxteam import storage
from oxteam.errors import UserError
from oxteam.team.jobs import file_transfer
from oxteam.team.jobs.records import ListingHashes
from oxteam.team.net.rpc import RpcClient
from oxteam.team.transfer.fetch import stamp_of
from oxteam.timeouts import TIMEOUTS

_CHECKPOINTS = "checkpoint.safetensors", "fold-*.safetensors"
_PAUSE_RATIO = 4  # to the time that sending one took, which leaves the link to the training


def resuming(command: Sequence[str]) -> list[str]:
    return [*(word for word in command if word not in ("--overwrite", "--resume")), "--resume"]


class RunFolder:
    """`path` is None if the command's --out is outside the job's folder, as on a shared disk."""

    def __init__(self, work: Path, command: Sequence[str]) -> None:
        words = [part for word in command for part in (word.split("=", 1) if word.startswith("--out=") else [word])]
        named = [Path(value) for flag, value in pairwise(words) if flag == "--out"]
        is_inside = named and not named[-1].anchor and ".." not in named[-1].parts
        self._work, self.path = work, work / named[-1] if is_inside else None

    async def restore(self, rpc: RpcClient, checkpoint: ListingHashes) -> None:
        """Any run that the job brought with it makes way, as the first attempt has either discarded it or gone on."""
        assert self.path is not None
        files, drafts = (await file_transfer.read_listing(rpc, checkpoint))["files"], self._work.with_name("restored")
        drafts.mkdir()
        await file_transfer.download(rpc, files, drafts)
        for file in self._files():
            file.unlink()
        self.path.mkdir(parents=True, exist_ok=True)
        for name in files:
            storage.replace(drafts / name, self._work / name)

    async def send_checkpoints(self, rpc: RpcClient, ids: Mapping[str, Any]) -> None:
        """For ever. One that cannot be sent, as to a full disk, leaves the one before in force."""
        sent, clock = self._stamps(), asyncio.get_running_loop().time
        put = partial(rpc.call, "put", {"is_only_copy": True, "checkpoint_of": ids["job"]})
        with closing(rpc):
            while self.path:
                started = clock()
                if (stamps := self._stamps()) and stamps != sent:
                    with suppress(OSError, UserError):
                        tree = await asyncio.to_thread(self._freeze)
                        files = await file_transfer.upload(rpc, tree, put, checkpoint_of=ids["job"])
                        await rpc.call("checkpoint", {**ids, "files": files})
                        sent = stamps
                await asyncio.sleep(max(TIMEOUTS.queue_tick, _PAUSE_RATIO * (clock() - started)))

    def _checkpoints(self) -> list[Path]:
        return [file for pattern in _CHECKPOINTS for file in self.path.glob(pattern)] if self.path else []

    def _stamps(self) -> dict[Path, Any]:
        return {file: stamp_of(file) for file in self._checkpoints()}

    def _files(self) -> list[Path]:
        return [file for file in self.path.glob("*") if file.is_file() and file.name != ".lock"] if self.path else []

    def _freeze(self) -> file_transfer.FileTree:
        """A run replaces its files or adds to them, so links hold still. Its log must not be behind its checkpoint."""
        shutil.rmtree(frozen := self._work.with_name("checkpoint"), ignore_errors=True)
        frozen.mkdir()
        tree = file_transfer.FileTree()
        for find in (self._checkpoints, self._files):
            for file in find():
                name = str(PurePosixPath(*file.relative_to(self._work).parts))
                if name not in tree.files and not file.match("checkpoint-previous.*"):
                    tree.files[name] = frozen / file.name
                    try:
                        tree.files[name].hardlink_to(file)
                    except OSError:  # this disk has no links
                        shutil.copyfile(file, tree.files[name])
        return tree
