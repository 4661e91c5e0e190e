"""Each operator's time, arithmetic and traffic in a step, and the most that tensors hold at once."""

import math
import weakref
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from oxteam.bench.timing import Call

GATHER, REST = "gather", "the rest"
_NAMES = {
    "matrix product": ("mm", "addmm", "bmm", "product", "add_cross_product", "convolution", "convolution_backward"),
    "segment sum": ("scatter_add", "index_add", "_embedding_bag", "_embedding_bag_forward_only"),
    GATHER: ("gather_add", "index_select", "index", "gather"),
    "concatenation": ("cat", "stack"),
}
KINDS = (*_NAMES, REST)
_KIND_OF = {name: kind for kind, names in _NAMES.items() for name in names}


class Profile:
    """Counts and times operators in separate passes: the counting code would evict their data from the CPU's caches."""

    def __init__(self, step: Call, device: torch.device) -> None:
        self._step, self._device = step, device
        self._times: list[dict[str, float]] = []

    def time_a_step(self) -> None:
        with _OperatorTimer(self._device) as timer:
            self._step()
        self._times.append(timer.seconds())

    def finish(self) -> tuple[list[dict[str, Any]], int]:
        """One step's operators, slowest first, each with its median time; and the peak memory."""
        with _OperatorCounter() as counter:
            self._step()  # so that the optimizer's state, which is always held, counts towards the peak
            counter.counts.clear()
            self._step()
        found = [
            {"name": name, "kind": _KIND_OF.get(name, REST), "seconds": median(t.get(name, 0.0) for t in self._times)}
            | {key: counts[key] for key in ("calls", "flops", "operations", "bytes")}
            for name, counts in counter.counts.items()
        ]
        return sorted(found, key=lambda operator: operator["seconds"], reverse=True), counter.peak


def _name(func: Any) -> str:
    return str(func.overloadpacket.__name__.removesuffix("_"))


class _OperatorTimer(TorchDispatchMode):
    """Only the time within operators counts."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._kind = device.type
        self._intervals: list[tuple[Any, Any, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = self._now()
        result = func(*args, **(kwargs or {}))
        self._intervals.append((func, start, self._now()))
        return result

    def seconds(self) -> dict[str, float]:
        """Once the device has finished."""
        totals: dict[str, float] = defaultdict(float)
        for func, start, end in self._intervals:
            totals[_name(func)] += start.elapsed_time(end) / 1e3 if self._kind == "cuda" else end - start
        return totals

    def _now(self) -> Any:
        if self._kind == "cuda":  # by the card's own clock, as a wait would outlast a short kernel
            (event := torch.cuda.Event(enable_timing=True)).record()
            return event
        if self._kind != "cpu":
            torch.accelerator.synchronize()
        return perf_counter()


class _OperatorCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)
        self.peak = 0
        self._held: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name(func), kwargs or {}
        result = func(*args, **kwargs)
        self.counts[name]["calls"] += 1
        if not (func.is_view or "empty" in name):
            formula = flop_registry.get(func.overloadpacket)  # of matrix products and convolutions alone, as is usual
            flops = formula(*args, **kwargs, out_val=result) if formula else 0
            moved = _moved(func, args, kwargs, result)
            operations = flops or max((numbers for numbers, _ in moved), default=0)
            self.counts[name].update(flops=flops, operations=operations, bytes=sum(size for _, size in moved))
        for storage in (tensor.untyped_storage() for tensor in _tensors((args, kwargs, result))):
            if id(storage) not in self._held:
                self._held[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._held.pop, id(storage))
        self.peak = max(self.peak, sum(self._held.values()))
        return result


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _moved(func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> list[tuple[int, int]]:
    """The numbers and the bytes, at the least, of each argument that is read and of each that is written."""
    name, read, written = _name(func), [], []
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    for argument in func._schema.arguments:
        tensors = _tensors(given.get(argument.name))
        if argument.is_write:
            written.append(tensors)
        overwritten = argument.is_out or (name, argument.name) == ("product", "out")
        if not (overwritten or name.endswith(("_like", "zeros", "zero", "fill"))):
            read.append(tensors)
    written = written or [_tensors(result)]

    most = math.inf  # an indexed tensor is touched only at the rows that the index names
    if _KIND_OF.get(name) == GATHER:
        most = written[0][0].numel() * (2 if name == "gather_add" else 1)
    elif name in ("scatter_add", "index_add"):
        most = max(tensor.numel() for tensor in _tensors(read[1:]))

    def distinct(tensor: torch.Tensor) -> int:
        return int(min(most, math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)))

    return [(sum(map(distinct, each)), sum(distinct(t) * t.element_size() for t in each)) for each in read + written]
