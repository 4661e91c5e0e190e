"""Forward passes without gradients. Each row is scored once, by whichever worker is free."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from oxteam.errors import NoWorkerLeft
from oxteam.train import protocol as m
from oxteam.train.core.batches import MicroBatch
from oxteam.train.core.calling import BySample
from oxteam.train.core.serialization import unpack
from oxteam.train.driver.replicas.group import MOST_RESTARTS, ReplicaGroup
from oxteam.train.driver.replicas.handle import ReplicaHandle

QUEUED = 2  # micro-batches a worker: one is decoded while the other is computed
_tickets = itertools.count()


def spread(
    replicas: ReplicaGroup,
    dataset: str,
    micro_batches: Sequence[MicroBatch],
    keep_outputs: bool,
    may_split: bool = False,
    is_too_late: Callable[[MicroBatch], bool] = lambda _: False,
) -> Iterator[tuple[str, m.MicroBatchResult]]:
    """Yield each micro-batch's result and its worker, as they finish. A lost worker's share goes to the others.

    With `may_split`, their indices count rows, and the last are cut so that all workers end together.
    The last are dropped once they are too late, but no gap is left. The team may be changed between two results.
    """
    waiting, restarts = deque(micro_batches), itertools.count()
    out: dict[int, tuple[ReplicaHandle, MicroBatch]] = {}
    furthest = -1  # of the indices that were handed out
    while True:
        for ticket in [ticket for ticket, (member, _) in out.items() if replicas.active.get(member.name) is not member]:
            waiting.appendleft(out.pop(ticket)[1])
        while waiting and waiting[-1].index > furthest and is_too_late(waiting[-1]):
            waiting.pop()
        if not (waiting or out):
            return
        for depth, member in itertools.product(range(QUEUED), replicas.active.values()):
            # The last micro-batches wait for a free worker, so that a slow one does not sit on two.
            worth_queueing = len(waiting) > depth * len(replicas.active)
            if worth_queueing and sum(holder is member for holder, _ in out.values()) == depth:
                size = _fair_share(replicas, member, waiting, out.values()) if may_split else len(waiting[0].rows)
                if not size:
                    continue
                if size < len((taken := waiting.popleft()).rows):
                    waiting.appendleft(taken.part(size, len(taken.rows)))
                    taken = taken.part(0, size)
                out[ticket := next(_tickets)] = member, taken
                furthest = max(furthest, taken.index + (len(taken.rows) - 1 if may_split else 0))
                member.send(m.Infer(ticket, dataset, taken, keep_outputs))
        try:
            sender, message = replicas.receive(len(micro_batches[0].rows))
        except NoWorkerLeft:  # a training must first repeat its latest steps, which its driver sees to
            if replicas.spec.optimizer or next(restarts) == MOST_RESTARTS or not replicas.start_over():
                raise
            continue
        if isinstance(message, m.Inferred) and message.ticket in out:
            del out[message.ticket]
            yield sender.name, message.result


def _fair_share(
    replicas: ReplicaGroup,
    member: ReplicaHandle,
    waiting: Sequence[MicroBatch],
    out: Iterable[tuple[ReplicaHandle, MicroBatch]],
) -> int:
    """How many more rows it can take, and still end when the whole team could."""
    speeds, queued = [each.speed for each in replicas.active.values()], Counter[str]()
    if not all(speeds):
        return len(waiting[0].rows)
    for holder, micro_batch in out:
        queued[holder.name] += len(micro_batch.rows)
    rows = sum(len(each.rows) for each in waiting) + queued.total()
    return max(round(rows * member.speed / sum(speeds)) - queued[member.name], int(not queued[member.name]))


def joined_outputs(results: Sequence[m.MicroBatchResult]) -> tuple[Any, Any]:
    """The outputs and the targets of `results`, in the dataset's order."""

    def join(*parts: Any) -> Any:
        if isinstance(parts[0], BySample):
            return [sample for part in parts for sample in part]
        if not all(isinstance(part, torch.Tensor) for part in parts):
            return None if parts[0] is None else list(parts)
        if len({part.shape[1:] for part in parts}) > 1:  # padded to different lengths: one tensor a sample
            return [row for part in parts for row in part]
        return torch.cat([torch.atleast_1d(part) for part in parts])

    ordered = sorted(results, key=lambda result: result.index)
    output, target = pytree.tree_map(join, *(unpack(r.outputs) for r in ordered if r.outputs is not None))
    return output, target
