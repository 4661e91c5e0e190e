"""Photographs as a dataset of uint8 images, with their augmentation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from oxteam.vision.data.cache import ImageCache
from oxteam.vision.data.images import Pixels
from oxteam.vision.recipe import Augment


def augmented(pixels: Pixels, kind: Augment) -> Pixels:
    """Draws from torch's generator, which the engine seeds for each micro-batch."""
    if kind == Augment.none:
        return pixels
    draw = int(torch.randint(8, ()))
    if draw % 2:
        pixels = pixels[:, ::-1]
    # An overhead photograph has no upright direction, so it may be turned too.
    return np.rot90(pixels, draw // 2) if kind == Augment.overhead else pixels


class PhotoDataset(torch.utils.data.Dataset[Any]):
    """The store's images `numbers`, each with its target if there are `targets`."""

    def __init__(
        self,
        store: ImageCache,
        numbers: Sequence[int],
        targets: Sequence[Any] | None = None,
        augment: Augment = Augment.none,
    ) -> None:
        self._store, self._numbers, self._targets, self._augment = store, numbers, targets, augment

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, row: int) -> Any:
        image = torch.from_numpy(augmented(self._store[self._numbers[row]], self._augment).copy())
        if self._targets is None:
            return image
        target = self._targets[row]
        return image, torch.tensor(target) if isinstance(target, tuple) else target

    def prefetch_rows(self, rows: Sequence[int]) -> None:
        self._store.prefetch(self._numbers[row] for row in rows)

    def _share_cache(self) -> Any:
        """The engine calls this before it starts processes that load batches, and `_adopt_cache` in each of them."""
        return self._store.share(self._numbers)

    def _adopt_cache(self, shared: Any) -> None:
        self._store.adopt(shared)
