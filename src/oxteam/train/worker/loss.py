"""From a batch to a loss and its weight."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any

import torch

from oxteam.errors import UserError
from oxteam.train.core import calling
from oxteam.train.core.batches import MicroBatch
from oxteam.train.core.findings import SAMPLES, Findings, Site
from oxteam.train.core.host_copy import download
from oxteam.train.core.spec import TrainSpec
from oxteam.train.protocol import Loss
from oxteam.train.worker.divisors import Divisor, Divisors, Number


@dataclass(frozen=True)
class Figures:
    """A micro-batch's loss and what its means were divided by, on their way to the host. Read them after a fence."""

    loss: Number
    weight: Number
    divisors: dict[Site, Number]

    def read(self) -> Loss:
        weight, divisors = float(self.weight), {site: float(each) for site, each in self.divisors.items()}
        return Loss(float(self.loss) * weight if weight else 0.0, weight, divisors)

    def is_void(self) -> bool:
        """Whether the loss was a mean over nothing, which has no gradient."""
        return not float(self.weight) and not math.isfinite(self.loss)


@dataclass(frozen=True)
class ForwardResult:
    output: Any
    target: Any = None
    loss: torch.Tensor | None = None  # a mean
    weight: Number = 0.0  # what that mean was divided by
    figures: Figures = field(default_factory=lambda: Figures(0.0, 0.0, {}))
    may_be_void: bool = False  # the weight may be 0, and the loss then 0/0
    divisors: Mapping[Site, Divisor] | None = None  # None if the user stated the weight
    returned_outputs: bool = False  # as the second of a pair
    draws: int | None = 0  # as in a `MicroBatchResult`


def evaluate(spec: TrainSpec, batch: Any, micro_batch: MicroBatch) -> ForwardResult:
    """Run the user's step function, or their model and loss, on `batch`."""
    if spec.step is not None:
        return _watch(spec.findings, partial(spec.step, spec.model, batch), micro_batch, None, calling.target_of(batch))
    if spec.loss is None:
        return ForwardResult(spec.model(batch))
    (args, kwargs), target = calling.split(spec.model, batch)
    return score(spec, spec.model(*args, **kwargs), target, micro_batch)


def score(spec: TrainSpec, output: Any, target: Any, micro_batch: MicroBatch) -> ForwardResult:
    compute = partial(calling.with_logits_if_need_be, spec.loss, output, target)  # type: ignore[arg-type]
    return _watch(spec.findings, compute, micro_batch, output, target)


def _watch(
    findings: Findings, compute: Callable[[], Any], micro_batch: MicroBatch, output: Any, target: Any
) -> ForwardResult:
    with Divisors() as watcher:
        returned = compute()
    samples = len(micro_batch.rows)
    answer = _as_dict(returned, samples, findings)
    loss, output, target = answer.get("loss"), answer.get("output", output), answer.get("target", target)
    if loss is calling.NoLoss:
        return ForwardResult(output, target)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise UserError(f"The loss must be a tensor of one number, the mean over its samples; found {found}.")
    divisors, terms = None if "weight" in answer else watcher.found, {}
    if divisors is None:
        weight = Divisor(_detached(answer["weight"]), False, True, may_be_void=True)
    elif findings.is_sum:  # as a mean over the samples, of which the batch's is the sum
        loss, weight = loss * (micro_batch.batch_size / samples), Divisor(float(samples), False, True)
    else:
        weight = _weight(findings, divisors, loss, samples)
        terms = {site: each.value for site, each in divisors.items() if _is_term(findings, site, each)}
    figures = Figures(download(loss), _on_host(weight.value), {site: _on_host(each) for site, each in terms.items()})
    returned_outputs = isinstance(returned, tuple) and divisors is not None
    return ForwardResult(output, target, loss, weight.value, figures, weight.may_be_void, divisors, returned_outputs)


def _as_dict(answer: Any, samples: int, findings: Findings) -> Mapping[str, Any]:
    if isinstance(answer, tuple) and len(answer) == 2:
        is_divisor = not findings.returns_outputs and _is_divisor(answer[1], samples)
        return {**_as_dict(answer[0], samples, findings), "weight" if is_divisor else "output": answer[1]}
    if not isinstance(answer, Mapping):
        return {"loss": answer}
    if "loss" not in answer:
        return {"loss": calling.sum_of_losses(answer)}
    return {"loss": answer["loss"], "output": answer} if hasattr(answer, "logits") else answer


def _is_divisor(second: Any, samples: int) -> bool:
    if not isinstance(second, torch.Tensor):
        return isinstance(second, Real) or getattr(second, "size", None) == 1
    is_one_samples_output = samples == 1 and second.ndim >= (1 if second.requires_grad else 2)
    return second.numel() == 1 and not is_one_samples_output


def _weight(findings: Findings, divisors: Mapping[Site, Divisor], loss: torch.Tensor, samples: int) -> Divisor:
    if findings.weighted_by and findings.weighted_by in divisors:
        return divisors[findings.weighted_by]
    torch_losses = (each for each in divisors.values() if each.is_torch_loss)
    if findings.weighted_by != SAMPLES and (first := next(torch_losses, None)):
        return first
    if findings.weighted_by in (None, SAMPLES):
        return Divisor(float(samples), False, True)
    # The code took another branch, as it may where a slice has no target and its loss is set to 0.
    return Divisor(samples * (loss.detach().reshape(()) != 0), False, True)


def _is_term(findings: Findings, site: Site, divisor: Divisor) -> bool:
    return divisor.has_gradient and (
        divisor.is_torch_loss if findings.ignored is None else site not in findings.ignored
    )


def _detached(number: Any) -> Number:
    return number.detach() if torch.is_tensor(number) else float(number)


def _on_host(number: Number) -> Number:
    return download(number) if torch.is_tensor(number) else number
