"""A bounded cache of resized images, which decodes ahead of need."""

import threading
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.sharedctypes import RawArray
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

    def __init__(
        self,
        paths: Sequence[str | Path] | SharedFiles,
        size: int,
        cache_bytes: int,
        scale: Sequence[float] | None = None,
    ) -> None:
        self._files = paths if isinstance(paths, SharedFiles) else SharedFiles(paths)
        self._size, self._cache_bytes, self._scale = size, cache_bytes, scale
        image_bytes = size * size * 3
        self._most_ahead = max(1, _AHEAD_BYTES // image_bytes)
        self._cache = np.empty((min(len(self._files.paths), cache_bytes // image_bytes), size, size, 3), dtype=np.uint8)
        self._slots: dict[int, int] = {}
        self._filled = np.zeros(len(self._cache), dtype=bool)
        self._shared: tuple[Any, ...] | None = None
        self._ahead: dict[int, Future[Pixels]] = {}
        self._recent_asks: deque[int] = deque(maxlen=3)
        self._lock = threading.Lock()
        self._decoders = ThreadPoolExecutor(min(resources.cores() + 1, images.MOST_DECODERS), "oxteam-decode")

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageCache, (self._files, self._size, self._cache_bytes, self._scale)

    def prefetch(self, numbers: Iterable[int]) -> None:
        """Start to decode these, and drop earlier prefetches that were never read."""
        wanted = [number for number in dict.fromkeys(numbers) if not self._holds(number)][: self._most_ahead]
        self._files.fetch_ahead(wanted)
        with self._lock:
            for number in wanted:
                started = self._ahead.pop(number, None)
                self._ahead[number] = started or self._decoders.submit(self._load, number)
            self._recent_asks.append(len(wanted))
            while len(self._ahead) > min(self._most_ahead, sum(self._recent_asks)):
                self._ahead.pop(next(iter(self._ahead))).cancel()

    def __getitem__(self, number: int) -> Pixels:
        if self._holds(number):
            cached: Pixels = self._cache[self._slots[number]]
            return cached
        with self._lock:
            started = self._ahead.pop(number, None)
        pixels = started.result() if started and not started.cancel() else self._load(number)
        if (slot := self._slot_for(number)) is not None:
            self._cache[slot] = pixels
            self._filled[slot] = True
        return pixels

    def share(self, numbers: Iterable[int]) -> tuple[Any, ...]:
        """Move the cache into shared memory. Returns what a child process must be started with, to `adopt` it."""
        if self._shared is None:
            for number in numbers:  # every slot is given out now, so that the processes need no lock
                self._slot_for(number)
            cache, filled = self._cache, self._filled
            self.adopt((self._slots, RawArray("B", cache.size), RawArray("B", len(filled))))
            self._cache[filled], self._filled[:] = cache[filled], filled
        assert self._shared is not None
        return self._shared

    def adopt(self, shared: tuple[Any, ...]) -> None:
        self._shared = self._slots, cache, filled = shared
        self._cache = np.frombuffer(cache, np.uint8).reshape(self._cache.shape)
        self._filled = np.frombuffer(filled, bool)

    def _holds(self, number: int) -> bool:
        return number in self._slots and self._filled[self._slots[number]]

    def _slot_for(self, number: int) -> int | None:
        if self._shared is None and len(self._slots) < len(self._cache):
            self._slots.setdefault(number, len(self._slots))
        return self._slots.get(number)

    def _load(self, number: int) -> Pixels:
        return images.load(self._files.paths[number], self._size, self._files.read(number), self._scale)
