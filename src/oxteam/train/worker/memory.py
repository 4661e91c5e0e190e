"""The memory that a micro-batch needs, found from a few samples: running it whole could get the process killed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from oxteam.errors import UserError, is_out_of_memory
from oxteam.train.core.batches import MicroBatch
from oxteam.train.planner.local_sizing import Footprint
from oxteam.train.worker.learner import LearningReplica
from oxteam.train.worker.replica import Replica

# Own and summed gradients, shards in flight, two optimizer moments, and a checkpoint being packed.
_COPIES_OF_TRAINED_WEIGHTS = 8
_WORKING_SPACE = 1.4  # peak memory over the activations that autograd saves
_LIVE_LAYERS = 4  # without gradients, about this many of the widest layer's outputs exist at once


class _OverBudget(BaseException):
    """Not an Exception, so that users' code does not swallow it."""


def estimate_memory(replica: Replica, dataset: str, micro_batch: MicroBatch, budget: int) -> Footprint:
    spec = replica.spec
    fixed = sum(parameter.nbytes for parameter in spec.model.parameters())
    fixed += _COPIES_OF_TRAINED_WEIGHTS * spec.gradient_bytes()
    sizes: dict[int, int] = {}
    for samples in sorted({min(2, len(micro_batch.rows)), min(4, len(micro_batch.rows))}):
        tally = {0: 0}
        watch = _saved_activations if isinstance(replica, LearningReplica) else _widest_output
        try:
            with watch(replica, tally, budget):
                replica.dry_run(dataset, replace(micro_batch, rows=micro_batch.rows[:samples]))
        except _OverBudget:
            return Footprint(fixed, sum(tally.values()) // samples)
        except Exception as error:
            if isinstance(error, UserError) or is_out_of_memory(error):
                raise
            return Footprint(fixed, 0)  # some losses need a whole micro-batch; a real fault shows again in step 1
        sizes[samples] = sum(tally.values())
    few, more = min(sizes), max(sizes)
    per_sample = max(0, sizes[more] - sizes[few]) // (more - few) if more > few else sizes[few] // few
    return Footprint(fixed + max(0, sizes[few] - per_sample * few), int(per_sample * _WORKING_SPACE))


@contextmanager
def _saved_activations(replica: Replica, tally: dict[int, int], budget: int) -> Iterator[None]:
    weights = {parameter.untyped_storage().data_ptr() for parameter in replica.spec.model.parameters()}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout == torch.strided and (storage := tensor.untyped_storage()).data_ptr() not in weights:
            tally[storage.data_ptr()] = storage.nbytes()
            if sum(tally.values()) > budget // 2:
                tally[0] = budget  # the pass is not even over
                raise _OverBudget
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield


@contextmanager
def _widest_output(replica: Replica, tally: dict[int, int], budget: int) -> Iterator[None]:
    def note(module: object, inputs: object, output: Any) -> None:
        size = sum(leaf.nbytes for leaf in pytree.tree_leaves(output) if isinstance(leaf, torch.Tensor))
        tally[0] = max(tally[0], _LIVE_LAYERS * size)
        if tally[0] > budget:
            raise _OverBudget

    with torch.nn.modules.module.register_module_forward_hook(note):
        yield
