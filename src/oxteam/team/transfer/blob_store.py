"""Content on disk, in files named by their SHA-256: the leader's store of jobs' files, and each worker's cache."""

import hashlib
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from oxteam import storage

DEFAULT_GB = 10.0
_SPARE_DISK = 1_000_000_000  # left for the machine's owner
_SLACK = 0.1  # of the cache's bound: freed at each trim, so that the folder is rarely scanned


def digest_of(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()


class BlobStore:
    """A file's modification time records its last use. Several processes may share the folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, digest: str) -> bytes | None:
        """None if it is missing or damaged. A damaged file is deleted, so that it is sent again."""
        with suppress(OSError):
            content = self._file(digest).read_bytes()
            if digest_of(content) == digest:
                return content
            self._file(digest).unlink()
        return None

    def put(self, digest: str, content: bytes, is_only_copy: bool = False) -> None:
        draft = self.folder / uuid.uuid4().hex
        try:
            with draft.open("wb") as file:
                file.write(content)
                if is_only_copy:
                    file.flush()
                    os.fsync(file.fileno())
            storage.replace(draft, self._file(digest))
        finally:
            draft.unlink(missing_ok=True)

    def touch(self, digest: str) -> bool:
        """Mark it as just used. Returns whether it is here."""
        with suppress(OSError):
            os.utime(self._file(digest))
            return True
        return False

    def delete_unused(self, seconds: float, keep: Container[str]) -> None:
        for file in self.folder.iterdir():
            with suppress(OSError):
                if file.name not in keep and file.stat().st_mtime < time.time() - seconds:
                    file.unlink()

    def _file(self, digest: str) -> Path:
        assert re.fullmatch("[0-9a-f]{64}", digest)
        return self.folder / digest


class BlobCache(BlobStore):
    """A worker's store. It is bounded and never fails: what it could not keep is fetched again."""

    def __init__(self) -> None:
        super().__init__(storage.cache_folder() / "blobs-1")
        self._bound = int(float(os.environ.get("OXTEAM_CACHE_GB", DEFAULT_GB)) * 1e9)
        self._bytes_left = 0  # until the next trim
        self._lock = threading.Lock()

    def get(self, digest: str) -> bytes | None:
        return super().get(digest) if self.touch(digest) else None

    def put(self, digest: str, content: bytes, is_only_copy: bool = False) -> None:
        with self._lock, suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if len(content) > self._bound or shutil.disk_usage(self.folder).free < _SPARE_DISK + len(content):
                return
            if len(content) > self._bytes_left:
                self._bytes_left = max(len(content), int(_SLACK * self._bound))
                storage.trim(self.folder, self._bound, self._bytes_left)
            super().put(digest, content)
            self._bytes_left -= len(content)
