"""Cutting a convolution into jobs: blocks of output channels, times groups of pixels or tiles ("items")."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from oxteam.ops.cnn.codegen.builder import Builder
from oxteam.ops.cnn.codegen.kernel import Int
from oxteam.ops.cnn.operands import ceil_div, round_up

# Each block prepares every item again, and each group every channel's weights. These are the costs of doing so, in
# channels and in items multiplied.
_ITEM_COST, _CHANNEL_COST = 8, 16


class Job(NamedTuple):
    channel: Any  # the first
    channels: Any
    group: Any
    start: Any
    stop: Any


class Partition(NamedTuple):
    channels: Int
    width: Int  # of a block
    items: Int
    groups: Int
    chunk: Int  # items that a job takes into the cache at a time

    def jobs(self, f: Builder) -> Iterator[Job]:
        blocks = ceil_div(self.channels, self.width)
        for job in f.jobs(blocks * self.groups):
            channel, group = job % blocks * self.width, job // blocks
            start, stop = (self.items * each // self.groups for each in (group, group + 1))
            yield Job(channel, f.min(self.channels - channel, self.width), group, start, stop)

    def chunks(self, f: Builder, job: Job) -> Iterator[tuple[Any, Any]]:
        """Each one's first item and length."""
        for first in f.range(job.start, job.stop, self.chunk):
            yield first, f.min(job.stop - first, self.chunk)


@lru_cache(maxsize=4096)
def partition(channels: int, widths: range, items: int, lengths: range, threads: int, longest: int = 0) -> Partition:
    """The quickest, among blocks of these `widths` and chunks of these `lengths`. No group is over `longest`."""
    fewest = ceil_div(items, longest or items)

    def time(choice: tuple[int, int]) -> int:
        width, groups = choice
        turns = ceil_div(ceil_div(channels, width) * groups, threads)
        return int(turns * (min(width, channels) + _ITEM_COST) * (ceil_div(items, groups) + _CHANNEL_COST))

    choices = [(width, groups) for width in widths for groups in range(fewest, min(items, fewest + threads - 1) + 1)]
    width, groups = min(choices, key=time)
    length = ceil_div(items, groups)
    chunk = round_up(ceil_div(length, ceil_div(length, lengths[-1])), lengths.step)
    return Partition(channels, width, items, groups, chunk)


def multiples(unit: int, budget: int, needed: int) -> range:
    """Of `unit`: as many as are within `budget` and of use for `needed`, but at least one."""
    return range(unit, max(unit, min(budget, round_up(needed, unit))) + 1, unit)
