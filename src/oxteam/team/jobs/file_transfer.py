"""Moving folders to and from the leader, in pieces named by their hash, so that each travels once."""

import asyncio
import itertools
import json
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from oxteam import storage
from oxteam.errors import UserError
from oxteam.team.jobs import file_names
from oxteam.team.jobs.records import ListingHashes
from oxteam.team.net.rpc import RpcClient
from oxteam.team.transfer.blob_store import BlobCache, digest_of

T = TypeVar("T")

LISTING_VERSION = 1
_PIECE = 4 << 20
_PIECES_AT_ONCE = 1000


@dataclass
class FileTree:
    """By path within the job's folder, with forward slashes."""

    files: dict[str, Path] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)  # empty ones matter too


@dataclass(frozen=True)
class _Piece:
    path: Path
    start: int
    size: int
    digest: str


async def upload(
    rpc: RpcClient, tree: FileTree, put: Callable[[list[bytes]], Awaitable[object]], checkpoint_of: int | None = None
) -> ListingHashes:
    """`put` sends some pieces."""
    files, pieces = await asyncio.to_thread(_describe, tree)
    for batch in _batches(pieces.values(), lambda piece: 0):
        question = {"digests": [piece.digest for piece in batch], "checkpoint_of": checkpoint_of}
        lacking = (await rpc.call("lacking", question, bulky=True)).body
        for some in _batches([pieces[digest] for digest in lacking], lambda piece: piece.size):
            await put(await asyncio.to_thread(_read, some))
    listing = json.dumps({"version": LISTING_VERSION, "files": files, "folders": tree.folders}).encode()
    parts = [listing[start : start + _PIECE] for start in range(0, len(listing), _PIECE)]
    for part in parts:
        await put([part])
    return [digest_of(part) for part in parts]


async def read_listing(rpc: RpcClient, listing_hashes: ListingHashes) -> dict[str, Any]:
    """`files`, by path, each with its `size`, `pieces` and whether it is `executable`; and `folders`."""
    if not listing_hashes:
        return {"files": {}, "folders": []}
    listing: dict[str, Any] = json.loads(b"".join((await rpc.call("get", listing_hashes, bulky=True)).pieces))
    storage.check_version(Path("a job's list of files"), listing["version"], LISTING_VERSION)
    for name in (*listing["files"], *listing["folders"]):
        here = PurePosixPath(name)  # Windows' own drives and separators are refused as each file is created
        if here.anchor or ".." in here.parts:
            raise UserError(f"The job's file {name!r} would lie outside its folder.")
    return listing


async def read_written(rpc: RpcClient, listings: Mapping[Any, Sequence[ListingHashes]]) -> dict[str, Any]:
    """The files of some jobs, from each one's machines' `listings`.

    If two machines of a job wrote one name differently, the later one's goes under node-N/. If two jobs did, each
    job's goes under job-ID/.
    """
    by_name: dict[str, dict[Any, Any]] = {}
    for job, parts in listings.items():
        for node, listing_hashes in enumerate(parts):
            for name, file in (await read_listing(rpc, listing_hashes))["files"].items():
                is_first = by_name.get(name, {}).get(job, file) == file
                by_name.setdefault(name if is_first else f"node-{node}/{name}", {})[job] = file
    files: dict[str, Any] = {}
    for name, versions in by_name.items():
        first, *others = versions.values()
        is_agreed = all(other == first for other in others)
        files |= {name: first} if is_agreed else {f"job-{job}/{name}": file for job, file in versions.items()}
    return files


async def download(
    rpc: RpcClient, files: Mapping[str, Any], folder: Path, cache: BlobCache | None = None, folders: Iterable[str] = ()
) -> None:
    """Into `folder`, which must be empty."""
    wanted = [
        _Piece(folder / name, at * _PIECE, min(_PIECE, file["size"] - at * _PIECE), digest)
        for name, file in files.items()
        for at, digest in enumerate(file["pieces"])
    ]
    await asyncio.to_thread(
        file_names.create, folder, folders, {name: file["executable"] for name, file in files.items()}
    )
    for batch in _batches(wanted, lambda piece: piece.size):
        cached = await asyncio.to_thread(_cached, batch, cache)
        lacking = [*{piece.digest: None for piece in batch if piece.digest not in cached}]
        fetched = (await rpc.call("get", lacking, bulky=True)).pieces if lacking else []
        await asyncio.to_thread(_write, batch, cached, dict(zip(lacking, fetched, strict=True)), cache)


def matches(path: Path, listed: Mapping[str, Any]) -> bool:
    return path.is_file() and [piece.digest for piece in _pieces(path)] == listed["pieces"]


def _pieces(path: Path) -> list[_Piece]:
    """Stops at the first short piece, as the file may be a log that is still growing."""
    pieces: list[_Piece] = []
    with path.open("rb") as file:
        while (not pieces or pieces[-1].size == _PIECE) and (content := file.read(_PIECE)):
            pieces.append(_Piece(path, len(pieces) * _PIECE, len(content), digest_of(content)))
    return pieces


def _describe(tree: FileTree) -> tuple[dict[str, Any], dict[str, _Piece]]:
    files: dict[str, Any] = {}
    pieces: dict[str, _Piece] = {}
    for name, path in tree.files.items():
        try:
            mode, own = path.stat().st_mode, _pieces(path)
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}. Mend that, or name it in .gitignore.") from error
        size, digests = sum(piece.size for piece in own), [piece.digest for piece in own]
        files[name] = {"size": size, "pieces": digests, "executable": bool(mode & 0o100)}
        pieces |= zip(digests, own, strict=True)
    return files, pieces


def _read(pieces: Sequence[_Piece]) -> list[bytes]:
    contents = []
    for piece in pieces:
        try:
            with piece.path.open("rb") as file:
                file.seek(piece.start)
                contents.append(file.read(piece.size))
        except OSError:
            contents.append(b"")
        if digest_of(contents[-1]) != piece.digest:
            raise UserError(f"{piece.path} changed while it was being sent. Try again, or name it in .gitignore.")
    return contents


def _cached(pieces: Sequence[_Piece], cache: BlobCache | None) -> dict[str, bytes]:
    return {piece.digest: cached for piece in pieces if cache and (cached := cache.get(piece.digest)) is not None}


def _write(pieces: Sequence[_Piece], cached: dict[str, bytes], new: dict[str, bytes], cache: BlobCache | None) -> None:
    for path, its_pieces in itertools.groupby(pieces, lambda piece: piece.path):
        with storage.writing(path), path.open("ab") as file:
            file.writelines(cached.get(piece.digest) or new[piece.digest] for piece in its_pieces)
    if cache:
        for digest, content in new.items():
            cache.put(digest, content)


def _batches(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= _PIECE or len(batch) == _PIECES_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
