"""Each operator's time, arithmetic and traffic in a step, and the most that tensors hold at once."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

PRODUCT, SEGMENT_SUM, GATHER, CONCATENATION, REST = KINDS = (
    "matrix product",
    "segment sum",
    "gather",
    "concatenation",
    "the rest",
)
_NAMES = {
    PRODUCT: ("mm", "addmm", "bmm", "convolution", "convolution_backward"),
    SEGMENT_SUM: ("scatter_add", "index_add", "_embedding_bag", "_embedding_bag_forward_only"),
    GATHER: ("gather_add", "index_select", "index", "gather"),
    CONCATENATION: ("cat", "stack"),
}
_KIND_OF = {name: kind for kind, names in _NAMES.items() for name in names}


@dataclass
class _Tally:
    calls: int = 0
    seconds: float = 0.0
    flops: int = 0
    operations: int = 0
    bytes: int = 0


class Profile(TorchDispatchMode):
    """Enter it once for each step. Only the time within an operator counts, and none of this bookkeeping."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._steps: list[dict[str, _Tally]] = []
        self._pending: list[tuple[_Tally, Any, Any]] = []
        self._live: set[int] = set()
        self._held = self.peak_memory = 0

    def __enter__(self) -> "Profile":
        self._steps.append(defaultdict(_Tally))
        return super().__enter__()  # type: ignore[no-any-return]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__.removesuffix("_"), kwargs or {}
        tally = self._steps[-1][name]
        result = self._timed(lambda: func(*args, **kwargs), tally)
        given, made = _tensors((args, kwargs)), _tensors(result)
        tally.calls += 1
        if not (func.is_view or "empty" in name):
            flops, numbers = _flops(name, args, result), _numbers_moved(name, given, made, _tensors(kwargs))
            tally.flops += flops
            tally.operations += flops or max((number for number, _ in numbers), default=0)
            tally.bytes += sum(number * size for number, size in numbers)
        for tensor in (*given, *made):
            self._hold(tensor.untyped_storage())
        return result

    def operators(self) -> list[dict[str, Any]]:
        """For one step, slowest first. A time is the median over the steps."""
        for tally, start, end in self._pending:
            end.synchronize()
            tally.seconds += start.elapsed_time(end) / 1e3
        self._pending.clear()
        found = [
            {"name": name, "kind": _KIND_OF.get(name, REST)}
            | vars(tally)
            | {"seconds": median(step.get(name, _Tally()).seconds for step in self._steps)}
            for name, tally in self._steps[-1].items()
        ]
        return sorted(found, key=lambda operator: -operator["seconds"])

    def _timed(self, call: Callable[[], Any], tally: _Tally) -> Any:
        if self._device.type == "cuda":  # by the card's own clock, as a wait would outlast a short kernel
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            result = call()
            end.record()
            self._pending.append((tally, start, end))
            return result
        started = perf_counter()
        result = call()
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        tally.seconds += perf_counter() - started
        return result

    def _hold(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._live:
            self._live.add(id(storage))
            self._held += storage.nbytes()
            self.peak_memory = max(self.peak_memory, self._held)
            weakref.finalize(storage, self._release, id(storage), storage.nbytes())

    def _release(self, storage: int, size: int) -> None:
        self._live.remove(storage)
        self._held -= size


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _flops(name: str, args: Sequence[Any], result: Any) -> int:
    """Of matrix products and convolutions alone, as is usual."""
    if name in ("mm", "addmm", "bmm"):
        return int(2 * result.numel() * args[-1].shape[-2])
    if name == "convolution":
        return int(2 * result.numel() * math.prod(args[1].shape[1:]))
    if name == "convolution_backward":  # as much again for the input's gradient, and for the weight's
        return int(2 * args[0].numel() * math.prod(args[2].shape[1:]) * sum(args[-1][:2]))
    return 0


def _numbers_moved(
    name: str, given: list[torch.Tensor], made: list[torch.Tensor], outs: list[torch.Tensor]
) -> list[tuple[int, int]]:
    """For each tensor read and each written, how many numbers at the least, and their size."""
    if name.endswith(("_like", "zeros", "zero", "fill")):
        given = []
    given = given[: len(given) - len(outs)] if made else given
    moved = [*given, *(made or given[:1])]  # what returns nothing writes to its first argument
    # A table that is indexed is touched only where the index leads.
    most = math.inf
    if (kind := _KIND_OF.get(name)) == GATHER:
        most = moved[-1].numel() * (2 if name == "gather_add" else 1)
    elif kind == SEGMENT_SUM and "embedding" not in name:
        most = max(tensor.numel() for tensor in given[1:])
    distinct = (math.prod(size for size, step in zip(t.shape, t.stride(), strict=True) if step) for t in moved)
    return [(int(min(most, number)), tensor.element_size()) for number, tensor in zip(distinct, moved, strict=True)]
