"""Files beside a checkpoint for its untrained tensors, so that these are written once and not at every save."""

import hashlib
from collections.abc import Collection, Mapping
from pathlib import Path

import torch

from oxteam import storage
from oxteam.errors import UserError
from oxteam.train.checkpoint import run_folder
from oxteam.train.core.digests import content_hash

FROZEN_VERSION = 1
_WORTH_A_FILE = 1_000_000  # bytes

References = Mapping[str, list[str]]  # a tensor's name in the checkpoint, to its file's tag and its hash


class FrozenFiles:
    """A file is written before the checkpoint that needs it, and deleted once none that is kept does."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tags: dict[str, str] = {}  # by hash, of all that is on disk
        self._last_seen: set[str] | None = None

    def take_from(self, tensors: dict[str, torch.Tensor], frozen: Collection[str]) -> References:
        """Remove from a checkpoint's `tensors` those that a file holds. That covers a callback's copy of the model."""
        hashes = {name: content_hash(each) for name, each in tensors.items() if name.rpartition("/")[2] in frozen}
        # One that differs from the last save's, such as a teacher's weight, will change again.
        lasting = set(hashes.values()) if self._last_seen is None else self._last_seen.intersection(hashes.values())
        self._last_seen, wanted = set(hashes.values()), lasting - self._tags.keys()
        new = {key: tensors[name] for name, key in hashes.items() if key in wanted}
        if sum(each.nbytes for each in new.values()) >= _WORTH_A_FILE:
            tag = hashlib.sha256("".join(sorted(new)).encode()).hexdigest()[:16]
            storage.write_tensors(self._path(tag), new, {"version": FROZEN_VERSION})
            self._tags |= dict.fromkeys(new, tag)
        references = {name: [self._tags[key], key] for name, key in hashes.items() if key in self._tags}
        for name in references:
            del tensors[name]
        return references

    def keep_only(self, *references: References) -> None:
        needed = {tag for each in references for tag, _ in each.values()}
        self._tags = {key: tag for key, tag in self._tags.items() if tag in needed}
        there = set(run_folder.files_like(self._folder, run_folder.FROZEN))
        run_folder.discard(self._folder, there.difference(self._path(tag).name for tag in needed))

    def read(self, references: References) -> dict[str, torch.Tensor]:
        stored: dict[str, torch.Tensor] = {}
        for tag in {tag for tag, _ in references.values()}:
            if not (path := self._path(tag)).exists():
                raise UserError(
                    f"Cannot resume: {path} is missing, and holds the frozen weights. Copy the whole folder."
                )
            found = storage.read_tensors(path, FROZEN_VERSION)[0]
            wanted = (key for its_tag, key in references.values() if its_tag == tag)
            if any(key not in found or content_hash(found[key]) != key for key in set(wanted)):
                raise storage.damaged(path, ValueError("a tensor does not match its hash"))
            stored |= found
            self._tags |= {key: tag for its_tag, key in references.values() if its_tag == tag}
        return {name: stored[key] for name, (_, key) in references.items()}

    def _path(self, tag: str) -> Path:
        return self._folder / run_folder.FROZEN.format(tag)
