"""The check at the start of a run: a few rows are computed as one batch and as two slices, and the two ways compared.

That shows how the slices' losses and buffers make up the whole batch's. Where nothing does, the user is warned.
BatchNorm and randomness are switched off meanwhile, as they are known to differ.
"""

import inspect
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from oxteam.errors import in_brief, is_out_of_memory
from oxteam.ops.function_mode import FunctionMode
from oxteam.train.core import cautions, writes
from oxteam.train.core.batches import MicroBatch
from oxteam.train.core.constant_draws import ConstantDraws, host_draws
from oxteam.train.core.data import Trial
from oxteam.train.core.findings import SAMPLES, Findings, Merge, Site
from oxteam.train.core.host_copy import fence, upload
from oxteam.train.core.precision import widen, without_tf32
from oxteam.train.core.writes import Seen
from oxteam.train.protocol import Checked
from oxteam.train.worker import loss, trials
from oxteam.train.worker.learner import LearningReplica

_BATCH_NORM = inspect.signature(F.batch_norm)
# Relative differences that rounding can explain: in a loss or a buffer, and in a gradient, where ReLUs amplify it.
_BOUNDS = {torch.float64: (1e-11, 1e-8), torch.float32: (1e-4, 1e-2)}
_BOUNDS_OF_16_BITS = 3e-2, 1e-1
_MUCH_CLOSER = 0.2


@dataclass(frozen=True)
class _Pass:
    samples: int
    outcome: loss.ForwardResult
    value: float
    gradient: list[torch.Tensor]
    seen: dict[str, Seen]
    counters: dict[str, int]
    draws: Hashable

    def divisor(self, site: Site | None) -> float:
        """For no site, the weight that the slice gets by default."""
        if site is None or site == SAMPLES:
            return float(self.samples if site else self.outcome.weight)
        found = (self.outcome.divisors or {}).get(site)
        return float(found.value) if found else 0.0


def check(replica: LearningReplica, trial: Trial, fits: bool) -> Checked:
    """`fits` says whether the whole trial batch fits in memory."""
    spec, tracker = replica.spec, replica.buffers.others
    watcher, constant = trials.AccessWatcher(tracker), ConstantDraws()
    warnings = {} if trial.repeats else cautions.unrepeatable(spec)
    if not fits and len(trial.batches) > 1:
        warnings |= cautions.unchecked("it would not fit in memory")
    spec.findings, passes, counters = Findings(), [], _counters(replica)
    try:
        with trials.attributes_kept(spec), without_tf32() if replica.device.type == "cuda" else nullcontext():
            for module in spec.named_modules().values():
                if isinstance(module, _BatchNorm):  # activation checkpointing runs it again, outside any mode
                    module.training = False
            for micro_batch, batch in trial.batches if fits else trial.batches[-1:]:
                passes.append(_run(replica, micro_batch, batch, watcher, constant))
                spec.findings = replace(spec.findings, returns_outputs=passes[0].outcome.returned_outputs)
    except Exception as error:  # a real fault shows again in the first step
        passes = passes[:1]
        if trial.is_cut:
            warnings |= cautions.unchecked("it runs out of memory" if is_out_of_memory(error) else in_brief(error))
    changed = {name for each in passes for name, seen in each.seen.items() if seen.has_changed}
    parameters = watcher.written | set(filter(tracker.is_parameter, changed))
    findings = replace(spec.findings, written_parameters=frozenset(parameters))
    # A write that changes nothing yet is a teacher's while it equals its student, or else a clamp's.
    if trial.is_cut and (names := [n for n in parameters if n in changed or not spec.slot(n).get().requires_grad]):
        warnings |= cautions.written_parameters(sorted(names))
    if len(passes) < 3:
        return Checked(findings, warnings)

    bounds = rounding_bounds(watcher.casts | {parameter.dtype for parameter in replica.parameters})
    is_conclusive = trial.is_conclusive and constant.is_complete and len({each.draws for each in passes}) == 1
    weighting, adds_up = _weighting(passes, bounds)
    if is_conclusive and not adds_up:
        warnings |= cautions.inexact_loss(spec)
    elif weighting.get("weighted_by") == SAMPLES and not any(each.any() for each in passes[0].gradient):
        warnings |= cautions.unchecked("its gradient is zero")  # so a sum would pass for a mean
    merges, unmerged = _merges(replica, passes, changed - parameters, watcher.read, bounds[0])
    if is_conclusive and unmerged:
        warnings |= cautions.unmerged_buffers(unmerged)
    steps = [{name: each.counters.get(name, 0) - start for name, start in counters.items()} for each in passes]
    # A module's numbers are kept in step with its buffers, if it has any that change.
    shared = {spec.slot(name).module for name in changed}
    counting = [name for name, by in steps[0].items() if by and [each[name] for each in steps] == [by, 2 * by, 3 * by]]
    if counting := [name for name in counting if spec.slot(name).module not in shared]:
        warnings |= cautions.counting_attributes(counting)
    return Checked(replace(findings, merges=merges, **weighting), warnings)


def rounding_bounds(types: set[torch.dtype]) -> tuple[float, float]:
    real = (each.to_real() for each in types)
    return max(_BOUNDS.get(each, _BOUNDS_OF_16_BITS) for each in real if each.is_floating_point)


def is_rounding(of_value: float, of_gradient: float, bounds: tuple[float, float]) -> bool:
    """Of relative differences. NaN decides nothing."""
    return not (of_gradient > bounds[1] or min(of_value, of_gradient) > bounds[0])


def _run(
    replica: LearningReplica, micro_batch: MicroBatch, batch: Any, watcher: trials.AccessWatcher, draws: ConstantDraws
) -> _Pass:
    batch = upload(batch, replica.device)
    replica.seed(micro_batch)
    try:
        with ExitStack() as modes:
            for mode in (watcher.watching(), draws, _RunningStatistics()):
                modes.enter_context(mode)
            outcome = loss.evaluate(replica.spec, batch, micro_batch)
            assert outcome.loss is not None
            if outcome.loss.requires_grad:
                outcome.loss.backward()
    finally:
        gradient, snapshot = replica.gradients.take_own(), replica.buffers.take_changes()
    fence(replica.device)()
    value = outcome.loss.item()
    if not math.isfinite(value):  # a mean over nothing
        value, gradient = 0.0, [each.zero_() for each in gradient]
    outcome = replace(outcome, loss=None, output=None, target=None)
    seen = snapshot.others if snapshot else {}
    return _Pass(len(micro_batch.rows), outcome, value, gradient, seen, _counters(replica), host_draws())


def _weighting(passes: Sequence[_Pass], bounds: tuple[float, float]) -> tuple[dict[str, Any], bool]:
    """The findings on the loss, and whether the slices' gradients add up to the whole's with them."""
    whole, *slices = passes
    gaps = cache(partial(_gaps, whole, slices))

    def shares(site: Site | None) -> tuple[float, ...]:
        total = sum(each.divisor(site) for each in slices)
        return tuple(each.divisor(site) / total if total else 0.0 for each in slices)

    def fit(factors: tuple[float, ...]) -> bool:
        return is_rounding(*gaps(factors), bounds)

    if whole.outcome.divisors is None:
        return {}, fit(shares(None))
    terms = sorted(_means_over_samples(passes), key=lambda site: not whole.outcome.divisors[site].is_torch_loss)  # type: ignore[index]
    for site in [*terms, SAMPLES]:
        if fit(shares(site)):
            alike = {each for each in terms if all(map(math.isclose, shares(each), shares(site)))}
            seen = {each for one in passes for each in one.outcome.divisors or {}}
            return {"weighted_by": site, "ignored": frozenset(seen - alike)}, True
    as_sum = (1.0,) * len(slices)
    return {"is_sum": gaps(as_sum)[1] < _MUCH_CLOSER * gaps(shares(None))[1]}, fit(as_sum)


def _means_over_samples(passes: Sequence[_Pass]) -> Iterator[Site]:
    """Their divisors add up. Others, such as a penalty's on the weights, are the same for any number of samples."""
    whole, *slices = passes
    for site, divisor in (whole.outcome.divisors or {}).items():
        total = sum(each.divisor(site) for each in slices)
        if divisor.has_gradient and math.isclose(total, whole.divisor(site), rel_tol=1e-4):
            yield site


def _gaps(whole: _Pass, slices: Sequence[_Pass], factors: tuple[float, ...]) -> tuple[float, float]:
    """How far the slices' loss and gradient, times `factors`, are from the whole's; relative to their sizes."""
    weighted = list(zip(factors, slices, strict=True))
    size = abs(whole.value) + sum(abs(factor * each.value) for factor, each in weighted)
    of_value = abs(whole.value - sum(factor * each.value for factor, each in weighted)) / (size / 2 or 1)
    errors, sizes = [], []
    for at, expected in enumerate(whole.gradient):
        parts = [factor * each.gradient[at] for factor, each in weighted]
        errors.append((expected - sum(parts)).norm())
        sizes.append(torch.stack([each.norm() for each in (expected, *parts)]).max())
    error, size = (float(torch.stack(each).norm()) for each in (errors, sizes))
    return of_value, error / (size or 1)


def _merges(
    replica: LearningReplica, passes: Sequence[_Pass], names: set[str], read: set[str], bound: float
) -> tuple[dict[str, Merge], list[str]]:
    """The way to merge each buffer's changes that gives the whole batch's; and the buffers that have none."""
    whole, *slices = passes
    found, unmerged = {}, []
    for name in sorted(names):
        before = next(each.seen[name].before for each in passes if name in each.seen)
        expected = whole.seen[name].after if name in whole.seen else before
        ways = [Merge.UNION]
        if before is not None and expected is not None and before.layout == torch.strided:
            if before.shape != expected.shape:
                ways += [Merge.APPEND] * bool(before.ndim)
            elif before.dtype != torch.bool and before.isfinite().all():
                # One that is only overwritten is a record of the last slice, and no running average.
                ways += [Merge.SUM, *[Merge.MEAN] * (before.is_floating_point() and name in read)]
        parts = [(each.seen[name], each.samples / whole.samples) for each in slices if name in each.seen]
        for way in ways:
            made = [seen.write(way, share) for seen, share in parts]
            merged, agree = writes.merge(made) if made else (writes.Write(way, None, None, {}), False)
            if agree and _is_close(writes.applied(merged, before), expected, before, bound):
                found[name] = way
                break
        else:
            # A cache that grows to suit the longest sample differs in size between the slices, and that is harmless.
            grown = [seen.after for seen, _ in parts if seen.after is not None]
            is_resized = before is None or any(each.shape != before.shape for each in grown)
            differ = len(grown) < len(slices) or len({each.shape for each in grown}) > 1
            if not (is_resized and differ and any(_is_close(each, expected, None, bound) for each in grown)):
                unmerged.append(name)
    # A queue's pointer looks like a count, but must keep in step with its queue.
    spoilt = {replica.spec.slot(name).module for name in unmerged}
    kept = {name: way for name, way in found.items() if replica.spec.slot(name).module not in spoilt}
    return {name: way for name, way in kept.items() if way is not Merge.UNION}, unmerged


def _is_close(actual: Any, expected: Any, before: Any, bound: float) -> bool:
    """Relative to the change."""
    if actual is None or expected is None or actual.shape != expected.shape:
        return actual is expected
    actual, expected = actual.to_dense(), expected.to_dense()
    if not expected.is_floating_point():
        return bool(actual.equal(expected))
    if not actual.isfinite().equal(expected.isfinite()):
        return False
    change = expected - before if before is not None and before.shape == expected.shape else expected
    sizes = [float(widen(each).nan_to_num(0, 0, 0).norm()) for each in (actual - expected, change, expected)]
    return sizes[0] <= 10 * bound * sizes[1] + 4 * torch.finfo(expected.dtype).eps * sizes[2]


def _counters(replica: LearningReplica) -> dict[str, int]:
    modules = replica.spec.named_modules().items()
    return {at + name: value for at, module in modules for name, value in vars(module).items() if type(value) is int}


class _RunningStatistics(FunctionMode):
    """BatchNorm as in evaluation, where one sample's output does not depend on the others."""

    def call(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is not F.batch_norm:
            return func(*args, **kwargs)
        given: dict[str, Any] = _BATCH_NORM.bind(*args, **kwargs).arguments | {"training": False}
        if given["running_mean"] is None:
            ones = given["input"].new_ones(given["input"].shape[1])
            given |= {"running_mean": ones * 0, "running_var": ones}
        return func(**given)
