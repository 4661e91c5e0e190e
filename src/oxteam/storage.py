"""Where state lives, and files that are versioned and written whole or not at all."""

import errno
import json
import os
import re
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, Literal, TypeVar

import platformdirs
from safetensors import SafetensorError, safe_open

from oxteam.errors import UserError
from oxteam.timeouts import TIMEOUTS

T = TypeVar("T")

_CHECKSUM, _UNSET = "oxteam_crc32", b"00000000"


class Damaged(UserError):
    pass


def cache_folder() -> Path:
    home = os.environ.get("OXTEAM_HOME")
    return Path(home) / "cache" if home else platformdirs.user_cache_path("oxteam", appauthor=False)


def state_folder() -> Path:
    """For keys."""
    home = os.environ.get("OXTEAM_HOME")
    return Path(home) if home else platformdirs.user_state_path("oxteam", appauthor=False)


def private_folder(folder: Path) -> Path:
    with writing(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def trim(folder: Path, bound: int, wanted: int) -> None:
    """Delete the least recently used files until `wanted` more bytes fit within `bound`."""
    files = []
    for file in folder.glob("*"):
        with suppress(OSError):  # another process may be trimming too
            files.append((file.stat().st_mtime, file.stat().st_size, file))
    total = wanted
    for _, size, file in sorted(files, reverse=True):
        if (total := total + size) > bound:
            with suppress(OSError):
                file.unlink()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into an error that says what to do."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise UserError(
                f"Cannot write {path}: the disk is full, or a quota is reached ({error.strerror}). "
                "What was saved before is intact. Free some space; a training run can then be resumed."
            ) from error
        cause = error.strerror or error
        raise UserError(f"Cannot write {path}: {cause}. Choose a place that you can write to.") from error


@contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[Path]:
    """Yield a draft to write, which replaces `path` once it is whole and on disk."""
    # A folder of a fixed name: the next write clears what a killed one left, libraries' own temporary files too.
    scratch = path.with_name(f".{path.name}.partial")
    draft = scratch / path.name
    with writing(path):
        try:
            scratch.mkdir(parents=True, exist_ok=True)
            draft.touch(0o600 if private else 0o666)
            usual_mode = draft.stat().st_mode
            yield draft
            draft.chmod(usual_mode)  # safetensors ignores the umask
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            replace(draft, path)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def replace(draft: Path, path: Path) -> None:
    _once_free(lambda: draft.replace(path))


def _once_free(use: Callable[[], T]) -> T:
    """Windows refuses to replace a file that a reader or a virus scanner has open, or to open one being replaced."""
    deadline = time.monotonic() + TIMEOUTS.file_in_use
    while sys.platform == "win32" and time.monotonic() < deadline:
        with suppress(PermissionError):
            return use()
        time.sleep(0.05)
    return use()


def write_text(path: Path, text: str, private: bool = False) -> None:
    with replacing(path, private) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, content: Mapping[str, Any], private: bool = False) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n", private)


def read_json(path: Path, newest_version: int) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(_once_free(lambda: path.read_text(encoding="utf-8")))
        check_version(path, content["version"], newest_version)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise damaged(path, error) from error
    return content


def write_tensors(
    path: Path,
    tensors: Mapping[str, Any],
    header: Mapping[str, Any],
    library: Literal["torch", "numpy"] = "torch",
    private: bool = False,
) -> None:
    """Write a safetensors file. `header` is JSON, and holds the format's `version`. Only `library` is imported."""
    metadata = {"oxteam": json.dumps(header), _CHECKSUM: _UNSET.decode()}
    if library == "torch":
        tensors, metadata = _untied(tensors), {"format": "pt"} | metadata
    else:
        import numpy as np

        tensors = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
    with replacing(path, private) as draft:
        try:
            import_module(f"safetensors.{library}").save_file(tensors, draft, metadata)
        except SafetensorError as error:
            if code := re.search(r"(?:os error|code:) (\d+)", str(error)):  # such as a full disk
                raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
            raise
        with draft.open("rb+") as file:
            at, checksum = _checksum(file)
            file.seek(at)
            file.write(checksum)


def _checksum(file: BinaryIO) -> tuple[int, bytes]:
    """Where a safetensors file's checksum stands, and what it should be: the CRC-32 of all the other bytes."""
    length = file.read(8)
    header = length + file.read(int.from_bytes(length, "little"))
    at = header.index(key := f'"{_CHECKSUM}":"'.encode()) + len(key)
    crc = zlib.crc32(header[:at] + header[at + len(_UNSET) :])
    while chunk := file.read(1 << 20):
        crc = zlib.crc32(chunk, crc)
    return at, b"%08x" % crc


def _untied(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Contiguous tensors on the CPU, each with memory of its own: safetensors refuses tied weights."""
    untied, seen = {}, set()
    for name, tensor in tensors.items():
        untied[name] = tensor.detach().cpu().contiguous()
        if (memory := untied[name].untyped_storage().data_ptr()) in seen:
            untied[name] = untied[name].clone()
        seen.add(memory)
    return untied


def read_tensors(
    path: Path, newest_version: int, library: Literal["torch", "numpy"] = "torch"
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tensors and the header that `write_tensors` stored."""
    try:
        with safe_open(path, library) as file:
            header = json.loads(file.metadata()["oxteam"])
            check_version(path, header["version"], newest_version)
            if stored := file.metadata().get(_CHECKSUM):  # earlier releases wrote none
                with path.open("rb") as content:
                    if _checksum(content)[1].decode() != stored:
                        raise ValueError("its checksum does not match")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if library == "torch":  # its tensors map the file, which Windows then cannot replace
                tensors = {name: tensor.clone() for name, tensor in tensors.items()}
            return tensors, header
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise damaged(path, error) from error


def check_version(path: Path, version: int, newest_version: int) -> None:
    if version > newest_version:
        raise UserError(
            f"{path} has format version {version}, and this oxteam reads up to {newest_version}. Upgrade oxteam."
        )


def damaged(path: Path, error: Exception) -> Damaged:
    return Damaged(f"Cannot read {path}: it is damaged or was not written by oxteam ({error}). Restore it from a copy.")
