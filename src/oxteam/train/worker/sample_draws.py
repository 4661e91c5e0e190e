"""Random numbers in a forward pass, drawn for each sample from a generator of its own.

A sample's dropout is then the same in whatever slice it is computed. This takes a draw's first dimension to run over
the samples, which the check of the cut has tried.
"""

import zlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, cached_property
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from oxteam.train.core.batches import MicroBatch
from oxteam.train.core.constant_draws import dropout_rate, watch_draws

T = TypeVar("T")

# For each operator that can be split: the method that fills a tensor alike, and the arguments that it passes on.
_FILLS = {
    "bernoulli_": ("bernoulli_", "p"),
    "bernoulli": ("bernoulli_", "p"),
    "uniform_": ("uniform_", "from", "to"),
    "normal_": ("normal_", "mean", "std"),
    "exponential_": ("exponential_", "lambd"),
    "rand": ("uniform_",),
    "rand_like": ("uniform_",),
    "randn": ("normal_",),
    "randn_like": ("normal_",),
    "randint": ("random_", "low", "high"),
    "randint_like": ("random_", "low", "high"),
}


def run(compute: Callable[[], T], micro_batch: MicroBatch, device: torch.device, draws: bool) -> tuple[T, int | None]:
    """Also returns a digest of what one sample drew; or None if anything was drawn for the slice as a whole.

    Watching every operator takes time, so that is done only for a model that `draws`.
    """
    has_drawn, mode = watch_draws(micro_batch.seed, device), _SampleDraws(micro_batch) if draws else None
    with mode or nullcontext():
        result = compute()
    by_host, by_torch = has_drawn()
    if mode is None:
        return result, None if by_host or by_torch else 0
    return result, None if by_host else mode.digest


def is_random(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if not _is_seeded(func):
        return False
    if rate := dropout_rate(func):
        return bool(args[rate[0]] if rate[0] < len(args) else kwargs.get(rate[1]))
    return True


@cache
def _is_seeded(func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())


class _SampleDraws(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, micro_batch: MicroBatch) -> None:
        super().__init__()
        self._micro_batch = micro_batch
        self.digest: int | None = 0

    @cached_property
    def _generators(self) -> list[torch.Generator]:
        return [torch.Generator().manual_seed(seed) for seed in self._micro_batch.sample_seeds("model")]

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        operator: Any = func
        kwargs, samples = kwargs or {}, len(self._micro_batch.rows)
        if self.digest is None or not is_random(operator, args, kwargs):
            return func(*args, **kwargs)
        kind, schema = operator._opname, operator._schema.arguments
        given = {each.name: each.default_value for each in schema}
        given |= dict(zip(given, args, strict=False)) | kwargs
        can_split = kind in _FILLS and given.get("generator") is None
        is_in_place = can_split and kind.endswith("_")
        result = args[0] if is_in_place else func(*args, **kwargs)
        if not (can_split and result.ndim and result.numel() and len(result) % samples == 0):
            self.digest = None
            return func(*args, **kwargs) if is_in_place else result
        self._fill(result, kind, {"p": given.get("self"), "low": 0} | given)
        self.digest = zlib.crc32(repr((kind, len(result) // samples, result.shape[1:])).encode(), self.digest)
        return result

    def _fill(self, result: torch.Tensor, kind: str, given: dict[str, Any]) -> None:
        """On the host and in the order of the indices, so that neither the device nor the layout matters."""
        method, *names = _FILLS[kind]
        is_direct = result.is_cpu and result.is_contiguous()
        drawn, samples = result if is_direct else torch.empty(result.shape, dtype=result.dtype), len(self._generators)
        columns = [
            value.expand_as(result).cpu().chunk(samples) if torch.is_tensor(value) else [value] * samples
            for value in map(given.__getitem__, names)
        ]
        for part, generator, *arguments in zip(drawn.chunk(samples), self._generators, *columns, strict=True):
            getattr(part, method)(*arguments, generator=generator)
        if not is_direct:
            result.copy_(drawn)
