"""The leader's store of jobs' files, and of the latest checkpoint of each training job."""

import asyncio
import json
import shutil
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from oxteam import storage
from oxteam.errors import UserError
from oxteam.team.jobs.records import ListingHashes
from oxteam.team.jobs.working_dir import KEPT_DAYS
from oxteam.team.net.rpc import RpcMessage
from oxteam.team.transfer.blob_store import BlobStore, digest_of


class JobFiles:
    """A job's checkpoints have a store of their own, so that each can be deleted at once when the next is whole."""

    def __init__(self, folder: Path) -> None:
        self._shared = BlobStore(storage.private_folder(folder / "files"))
        self._checkpoints = folder / "checkpoints"

    async def lacking(self, call: RpcMessage) -> RpcMessage:
        """The other pieces are marked as used, so that they outlast the job that is about to name them."""
        store, digests = self._store(call.body["checkpoint_of"]), call.body["digests"]
        return RpcMessage(await asyncio.to_thread(lambda: [each for each in digests if not store.touch(each)]))

    async def get(self, call: RpcMessage) -> RpcMessage:
        return RpcMessage(None, await asyncio.to_thread(self._read, call.body))

    def write(self, pieces: Sequence[bytes], is_only_copy: bool, checkpoint_of: int | None) -> None:
        store = self._store(checkpoint_of)
        with storage.writing(storage.private_folder(store.folder)):
            for piece in pieces:
                store.put(digest_of(piece), piece, is_only_copy)

    def keep_checkpoint(self, job: int, listing: ListingHashes) -> None:
        self._store(job).delete_unused(0, keep=self._pieces_of([listing]))

    def jobs_with_checkpoints(self) -> list[int]:
        return [int(folder.name) for folder in self._checkpoints.glob("[0-9]*")]

    def close_checkpoints(self, job: int, are_its_result: bool) -> None:
        folder = self._store(job).folder
        with suppress(OSError):  # it is tried again
            for piece in folder.iterdir() if are_its_result else ():
                storage.replace(piece, self._shared.folder / piece.name)
            shutil.rmtree(folder)

    def delete_unused(self, needed: Iterable[ListingHashes]) -> None:
        self._shared.delete_unused(KEPT_DAYS * 86_400, keep=self._pieces_of(needed))

    def _store(self, checkpoint_of: int | None) -> BlobStore:
        return self._shared if checkpoint_of is None else BlobStore(self._checkpoints / f"{checkpoint_of:d}")

    def _pieces_of(self, listings: Iterable[ListingHashes]) -> Container[str]:
        pieces: set[str] = set()
        for hashes in set(map(tuple, listings)):
            files = json.loads(b"".join(self._read(hashes)))["files"]
            pieces.update(hashes, *(file["pieces"] for file in files.values()))
        return pieces

    def _read(self, digests: Sequence[str]) -> list[bytes]:
        stores, pieces = [*map(self._store, self.jobs_with_checkpoints()), self._shared], []
        for digest in digests:
            if (piece := next(filter(None, (store.get(digest) for store in stores)), None)) is None:
                raise UserError("The leader no longer holds those files. Submit the job again.")
            pieces.append(piece)
        return pieces
