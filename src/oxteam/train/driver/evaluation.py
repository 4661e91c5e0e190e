"""Forward passes without gradients. Each row is scored once, by whichever worker is free."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from oxteam.team.executors.pool import Lost
from oxteam.train import protocol as m
from oxteam.train.core.batches import MicroBatch
from oxteam.train.core.calling import BySample
from oxteam.train.core.serialization import unpack
from oxteam.train.driver.replica_group import ReplicaGroup

QUEUED = 2  # micro-batches a worker: one is decoded while the other is computed
_tickets = itertools.count()


def spread(
    replicas: ReplicaGroup, dataset: str, micro_batches: Sequence[MicroBatch], keep_outputs: bool
) -> Iterator[tuple[str, m.MicroBatchResult]]:
    """Yield each micro-batch's result and its worker, as they finish. A lost worker's share goes to the others."""
    waiting = deque(micro_batches)
    out: dict[int, tuple[str, MicroBatch]] = {}
    while waiting or out:
        for depth, member in itertools.product(range(QUEUED), replicas.active.values()):
            # The last micro-batches wait for a free worker, so that a slow one does not sit on two.
            worth_queueing = len(waiting) > depth * len(replicas.active)
            if worth_queueing and sum(name == member.name for name, _ in out.values()) == depth:
                ticket = next(_tickets)
                out[ticket] = member.name, waiting.popleft()
                member.send(m.Infer(ticket, dataset, out[ticket][1], keep_outputs))
        sender, message = replicas.receive(len(micro_batches[0].rows))
        if isinstance(message, Lost):
            waiting.extend(out.pop(ticket)[1] for ticket, (name, _) in list(out.items()) if name == sender.name)
        elif isinstance(message, m.Inferred) and message.ticket in out:
            del out[message.ticket]
            yield sender.name, message.result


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
