"""Sets of integers, such as row numbers, stored as ranges."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Spans:
    runs: tuple[tuple[int, int], ...] = ()  # (start, stop) pairs, sorted and never touching

    @classmethod
    def of(cls, *runs: tuple[int, int] | range) -> "Spans":
        merged: list[tuple[int, int]] = []
        for start, stop in sorted((run.start, run.stop) if isinstance(run, range) else run for run in runs):
            if merged and start <= merged[-1][1]:
                merged[-1] = merged[-1][0], max(stop, merged[-1][1])
            elif start < stop:
                merged.append((start, stop))
        return cls(tuple(merged))

    @classmethod
    def union(cls, sets: Iterable["Spans"]) -> "Spans":
        return cls.of(*(run for spans in sets for run in spans.runs))

    @property
    def size(self) -> int:
        return sum(stop - start for start, stop in self.runs)

    def __bool__(self) -> bool:
        return bool(self.runs)

    def __iter__(self) -> Iterator[range]:
        return (range(*run) for run in self.runs)

    def __or__(self, other: "Spans") -> "Spans":
        return Spans.of(*self.runs, *other.runs)

    def __and__(self, other: "Spans") -> "Spans":
        return Spans.of(*((max(a, c), min(b, d)) for a, b in self.runs for c, d in other.runs if a < d and c < b))

    def __sub__(self, other: "Spans") -> "Spans":
        if not self or not other:
            return self
        edges = [self.runs[0][0], *(edge for run in other.runs for edge in run), self.runs[-1][1]]
        return self & Spans(tuple(gap for gap in zip(edges[::2], edges[1::2], strict=True) if gap[0] < gap[1]))

    def shifted(self, by: int) -> "Spans":
        return Spans(tuple((start + by, stop + by) for start, stop in self.runs))
