"""Getting a driver's files, modules and weights to workers that share no disk with it.

An executor asks for what it lacks when it needs it, so work starts before everything has arrived. The driver answers
with a hash, and the content follows only if the executor's cache does not hold it.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from oxteam.team.transfer import remote_import
from oxteam.team.transfer.blob_store import BlobCache, digest_of

Manifest = Sequence[Any]  # pieces in order: each is content, or the hash of content
Stamp = tuple[int, int]  # a file's size and modification time

_WORTH_HASHING = 32_768
_FILES_A_REQUEST = 32
_BYTES_A_REPLY = 2**20  # of files that are not needed yet, as the driver's orders queue behind them


class SharedFiles:
    """The driver's files that its executors may read. Only their paths are pickled."""

    _live: ClassVar[weakref.WeakSet["SharedFiles"]] = weakref.WeakSet()
    fetcher: ClassVar["BlobFetcher | None"] = None  # set in an executor on a team of machines

    def __init__(self, paths: Iterable[str | Path]) -> None:
        self.paths = [str(Path(path).absolute()) for path in paths]
        self._offered = set(self.paths)
        self._live.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {"paths": self.paths}

    def read(self, number: int) -> bytes | None:
        """The file's content, or None if the file itself can be opened here."""
        return self.fetcher.file(self.paths[number]) if self.fetcher else None

    def fetch_ahead(self, numbers: Iterable[int]) -> None:
        """Does not block."""
        if self.fetcher:
            self.fetcher.fetch_ahead(self.paths[number] for number in numbers)

    @classmethod
    def offers(cls, path: str) -> bool:
        return any(path in files._offered for files in cls._live)


class BlobServer:
    """The driver's side. Its public methods answer executors' requests of the same names."""

    def __init__(self) -> None:
        self._content: dict[str, Callable[[], bytes | memoryview]] = {}
        self._digests: dict[str, str] = {}

    def wrap(self, pieces: Iterable[memoryview]) -> Manifest:
        return [self._offer(piece) if len(piece) >= _WORTH_HASHING else bytes(piece) for piece in pieces]

    def blob(self, digest: str) -> bytes:
        return bytes(self._content[digest]())

    def blobs(self, digests: Iterable[str]) -> dict[str, bytes]:
        """The first of them, as many as make one reply."""
        found: dict[str, bytes] = {}
        for digest in digests:
            if sum(map(len, found.values())) < _BYTES_A_REPLY:
                found[digest] = self.blob(digest)
        return found

    def files(self, stamps: dict[str, Stamp | None]) -> dict[str, str | None]:
        return {path: self.file(path, stamp) for path, stamp in stamps.items()}

    def file(self, path: str, their_stamp: Stamp | None) -> str | None:
        """The file's hash, or None if the executor sees the very same file at that path."""
        if not SharedFiles.offers(path):
            raise PermissionError(f"{path} is not one of this job's files")
        if their_stamp is not None and their_stamp == stamp_of(path):
            return None
        if path not in self._digests:
            self._digests[path] = digest_of(Path(path).read_bytes())
            self._content[self._digests[path]] = Path(path).read_bytes
        return self._digests[path]

    def module(self, name: str) -> tuple[str, bool, str] | None:
        found = remote_import.own_source(name)
        return None if found is None else (found.origin, found.is_package, self._offer(found.code))

    def _offer(self, content: bytes | memoryview) -> str:
        self._content[digest := digest_of(content)] = lambda: content
        return digest


class BlobFetcher:
    """The executor's side."""

    def __init__(self, ask: Callable[..., Future[Any]]) -> None:
        self._ask = ask
        self._cache = BlobCache()
        self._digests: dict[str, str | None] = {}  # by path, so that the driver is asked once and not in every epoch
        self._ahead: dict[str, Future[None]] = {}
        self._thread = ThreadPoolExecutor(1, "oxteam-fetch")
        self._cache_has_room = True

    def unwrap(self, manifest: Manifest) -> bytes:
        return b"".join(self._blob(piece) if isinstance(piece, str) else piece for piece in manifest)

    def fetch_ahead(self, paths: Iterable[str]) -> None:
        """Bring files into the cache, many to a request: a request costs more than a small photograph does."""
        new = [path for path in paths if path not in self._digests and path not in self._ahead]
        for start in range(0, len(new), _FILES_A_REQUEST):
            some = new[start : start + _FILES_A_REQUEST]
            self._ahead |= dict.fromkeys(some, self._thread.submit(self._fetch_together, some))

    def file(self, path: str) -> bytes | None:
        if coming := self._ahead.pop(path, None):
            wait([coming])  # an error may be another file's; this one's own is raised below
        if path not in self._digests:
            self._digests[path] = self._ask("file", path, stamp_of(path)).result()
        return None if (digest := self._digests[path]) is None else self._blob(digest)

    def module(self, name: str) -> remote_import.ModuleSource | None:
        found = self._ask("module", name).result()
        return found and remote_import.ModuleSource(found[0], found[1], self._blob(found[2]))

    def _fetch_together(self, paths: Sequence[str]) -> None:
        digests = self._ask("files", {path: stamp_of(path) for path in paths}).result()
        self._digests |= digests
        missing = [digest for digest in digests.values() if digest and not self._cache.touch(digest)]
        while missing and self._cache_has_room:
            for digest, content in (found := self._ask("blobs", missing).result()).items():
                self._cache.put(digest, content)
                self._cache_has_room = self._cache.touch(digest)
            missing = [digest for digest in missing if digest not in found]

    def _blob(self, digest: str) -> bytes:
        if (content := self._cache.get(digest)) is None:
            content = self._ask("blob", digest).result()
            self._cache.put(digest, content)
        return content


def stamp_of(path: str | Path) -> Stamp | None:
    with suppress(OSError, ValueError):
        status = Path(path).stat()
        return status.st_size, status.st_mtime_ns
    return None
