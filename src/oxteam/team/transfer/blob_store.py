"""A worker's bounded cache of content, by its hash. Several processes may share it."""

import hashlib
import os
import re
import shutil
import threading
import uuid
from contextlib import suppress
from pathlib import Path

from oxteam import storage

DEFAULT_GB = 10.0
_SPARE_DISK = 1_000_000_000  # left for the machine's owner
_SLACK = 0.1  # of the bound: freed at each clear-out, so that the folder is rarely scanned


def digest_of(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()


def is_digest(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{64}", text) is not None


class BlobCache:
    """Only ever a short cut: what it cannot keep, or finds damaged, is fetched again."""

    def __init__(self) -> None:
        self._folder = storage.cache_folder() / "blobs-1"
        self._bound = int(float(os.environ.get("OXTEAM_CACHE_GB", DEFAULT_GB)) * 1e9)
        self._bytes_left = 0
        self._lock = threading.Lock()

    def get(self, digest: str) -> bytes | None:
        with suppress(OSError):
            content = self._file(digest).read_bytes()
            if digest_of(content) == digest:
                os.utime(self._file(digest))
                return content
        return None

    def put(self, digest: str, content: bytes) -> None:
        draft = self._folder / uuid.uuid4().hex
        with self._lock, suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if len(content) > self._bound or shutil.disk_usage(self._folder).free < _SPARE_DISK + len(content):
                return
            if len(content) > self._bytes_left:
                self._bytes_left = max(len(content), int(_SLACK * self._bound))
                storage.trim(self._folder, self._bound, self._bytes_left)
            try:
                draft.write_bytes(content)
                draft.replace(self._file(digest))
            finally:
                draft.unlink(missing_ok=True)
            self._bytes_left -= len(content)

    def _file(self, digest: str) -> Path:
        assert is_digest(digest)
        return self._folder / digest
