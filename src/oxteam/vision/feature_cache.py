"""Frozen features on disk: a file for each network, with a row for each image that it has seen."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import torch

from oxteam import storage
from oxteam.errors import UserError
from oxteam.report.progress import Progress
from oxteam.vision.classifier import Classifier

CACHE_BYTES = 2_000_000_000
_VERSION = 2


class FeatureCache:
    def __init__(self, classifier: Classifier, precision: str, progress: Progress) -> None:
        self._file = storage.cache_folder() / "features" / f"{_network_key(classifier, precision)}.safetensors"
        self._progress, self._is_saved = progress, True
        self._rows: dict[int, torch.Tensor] = {}
        with suppress(UserError, OSError, KeyError):  # absent or damaged: computed again
            tensors = storage.read_tensors(self._file, _VERSION)[0]
            self._rows = dict(zip(tensors["images"].tolist(), tensors["features"], strict=True))
            os.utime(self._file)
        self._earlier = set(self._rows)

    def missing(self, paths: Sequence[Path]) -> list[int]:
        """The places in `paths` of the images whose features are yet to be computed."""
        keys = [*map(_image_key, paths)]
        if not self._earlier.isdisjoint(keys):
            self._progress.status("Using the features that an earlier run computed.")
        return [at for at, key in enumerate(keys) if key not in self._rows]

    def add(self, paths: Sequence[Path], features: torch.Tensor) -> None:
        self._rows |= zip(map(_image_key, paths), features, strict=True)
        self._is_saved = False

    def leading(self, paths: Sequence[Path]) -> torch.Tensor:
        """The features of `paths`, up to the first that is missing."""
        return torch.stack([self._rows[key] for key in takewhile(self._rows.__contains__, map(_image_key, paths))])

    def save(self) -> None:
        """The newest rows that fit the bound. Other networks' files make room for them, the least recent first."""
        if self._is_saved or not (most := CACHE_BYTES // (next(iter(self._rows.values())).nbytes + 8)):
            return
        keys = [*self._rows][-most:]
        tensors = {"images": torch.tensor(keys), "features": torch.stack([self._rows[key] for key in keys])}
        try:
            self._file.unlink(missing_ok=True)
            storage.trim(self._file.parent, CACHE_BYTES, sum(tensor.nbytes for tensor in tensors.values()))
            storage.write_tensors(self._file, tensors, {"version": _VERSION})
        except (UserError, OSError) as error:
            self._progress.note(f"The features could not be cached, so the next run will compute them again. {error}")
        self._is_saved = True


def _network_key(classifier: Classifier, precision: str) -> str:
    config, head = classifier.config, classifier.network.get_classifier()
    of_head = {parameter.data_ptr() for parameter in head.parameters()} if isinstance(head, torch.nn.Module) else ()
    digest = hashlib.sha256(repr((config.backbone, config.mask, config.scale, precision)).encode())
    for weight in classifier.network.state_dict().values():
        if weight.data_ptr() not in of_head:
            digest.update(weight.contiguous().numpy().tobytes())
    return digest.hexdigest()


def _image_key(path: Path) -> int:
    stamp: object = None
    with suppress(OSError):  # the loader reports it
        status = path.stat()
        stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns  # copying tools can set only the first time
    return int.from_bytes(
        hashlib.blake2b(repr((str(path.absolute()), stamp)).encode(), digest_size=8).digest(), signed=True
    )
