"""A bounded cache of resized images, which decodes ahead of need."""

import threading
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from oxteam.team.system import resources
from oxteam.team.transfer.fetch import SharedFiles
from oxteam.vision.data import images
from oxteam.vision.data.images import Pixels

_AHEAD_BYTES = 40_000_000


class ImageCache:
    """Resized images by number. The first to be read stay, up to `cache_bytes`.

    Every epoch reads every image in a new order, so evicting one to keep another would gain nothing.
    """

    def __init__(self, paths: Sequence[str | Path] | SharedFiles, size: int, cache_bytes: int) -> None:
        self._files = paths if isinstance(paths, SharedFiles) else SharedFiles(paths)
        self._size, self._cache_bytes = size, cache_bytes
        image_bytes = size * size * 3
        self._most_ahead = max(1, _AHEAD_BYTES // image_bytes)
        self._cache = np.empty((min(len(self._files.paths), cache_bytes // image_bytes), size, size, 3), dtype=np.uint8)
        self._slots: dict[int, int] = {}
        self._ahead: dict[int, Future[Pixels]] = {}
        self._recent_asks: deque[int] = deque(maxlen=3)
        self._lock = threading.Lock()
        self._decoders = ThreadPoolExecutor(min(resources.cores() + 1, images.MOST_DECODERS), "oxteam-decode")

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageCache, (self._files, self._size, self._cache_bytes)

    def prefetch(self, numbers: Iterable[int]) -> None:
        """Start to decode these, and drop earlier prefetches that were never read."""
        wanted = [number for number in dict.fromkeys(numbers) if number not in self._slots][: self._most_ahead]
        with self._lock:
            for number in wanted:
                started = self._ahead.pop(number, None)
                self._ahead[number] = started or self._decoders.submit(self._load, number)
            self._recent_asks.append(len(wanted))
            while len(self._ahead) > min(self._most_ahead, sum(self._recent_asks)):
                self._ahead.pop(next(iter(self._ahead))).cancel()

    def __getitem__(self, number: int) -> Pixels:
        if number in self._slots:
            cached: Pixels = self._cache[self._slots[number]]
            return cached
        with self._lock:
            started = self._ahead.pop(number, None)
        pixels = started.result() if started and not started.cancel() else self._load(number)
        if (slot := len(self._slots)) < len(self._cache):
            self._cache[slot] = pixels
            self._slots[number] = slot
        return pixels

    def _load(self, number: int) -> Pixels:
        return images.load(self._files.paths[number], self._size, self._files.read(number))
