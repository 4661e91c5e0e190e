"""What `fit` says when it will not give the model that the user's own loop would.

Each is a dict from its topic to its text, and a run speaks of each topic once.
"""

from collections.abc import Sequence
from typing import Any

from oxteam.errors import some
from oxteam.train.core import calling
from oxteam.train.core.spec import TRAINING, TrainSpec

Cautions = dict[str, str]

_ONE_SLICE = "set slice_size to the batch size"


def inexact_loss(spec: TrainSpec) -> Cautions:
    return {
        "loss": f"With {_loss_in_words(spec)}, the slices' gradients do not add up to the whole batch's, so the model "
        "will differ from a plain loop's. Either the model or the loss compares samples with each other, as a batch "
        "Dice or in-batch negatives do, and sees only those of one slice; or the loss adds terms that have different "
        f"denominators. Compute the loss for each sample and take the mean, return (loss, divisor), or {_ONE_SLICE}."
    }


def uneven_terms(spec: TrainSpec) -> Cautions:
    return {
        "loss": f"The means in {_loss_in_words(spec)} have different denominators, as with masks, class weights or "
        "ignored targets. The slices' gradients then only approximate the whole batch's. Divide all its terms by the "
        f"same count, or {_ONE_SLICE}."
    }


def unchecked(reason: str) -> Cautions:
    return {
        "unchecked": f"Whether the slices add up to the whole batch could not be checked on a trial batch ({reason}). "
        "They do if the loss is a mean over samples that are independent of each other."
    }


def written_parameters(names: Sequence[str]) -> Cautions:
    return {
        "parameters": f"The forward pass writes to {_listed('parameter', names)}. Each slice starts from the step's "
        "weights, and their writes are merged once a step. That is slow, and differs from a plain loop if what one "
        f"sample writes affects another. Make the change in a callback's on_step, or {_ONE_SLICE}."
    }


def late_writes(names: Sequence[str]) -> Cautions:
    return {
        "late writes": f"The forward pass has begun to write to {_listed('parameter', names)}. Its first writes could "
        "not be merged as later ones are, so the model may depend a little on the number of workers. Make the change "
        "in a callback's on_step."
    }


def drift(names: Sequence[str]) -> Cautions:
    return {
        "late writes": f"Each worker changed {_listed('parameter', names)} in a way of its own, so their copies have "
        "been made the same again. The forward pass, a hook or the optimizer depends on something that is not shared, "
        "such as an attribute. Keep such state in buffers, or make the change in a callback's on_step."
    }


def unmerged_buffers(names: Sequence[str]) -> Cautions:
    return {
        "buffers": f"The slices' changes to {_listed('buffer', names)} do not make up the whole batch's. The last "
        f"slice's value stands, so the model will differ from a plain loop's. To match it, {_ONE_SLICE}."
    }


def validation_writes(names: Sequence[str]) -> Cautions:
    return {
        "validation": f"The forward pass changes {some(names)} in evaluation mode too. Unlike a plain loop, fit undoes "
        "that after validation. To have the two agree, make the change only if self.training is true."
    }


def counting_attributes(names: Sequence[str]) -> Cautions:
    return {
        "attributes": f"The forward pass counts in {_listed('attribute', names)}. That counts one worker's slices, "
        "and not the run's steps. If the model depends on it, keep the count in a buffer."
    }


def unrepeatable(spec: TrainSpec) -> Cautions:
    return {
        "dataset": f"The dataset {type(spec.datasets[TRAINING]).__name__} gives other samples each time that the same "
        "slice is loaded, probably from a random generator of its own. Each worker has a copy of that, so draws "
        "repeat, and the model depends on the number of workers. Draw from the global generator of torch, NumPy or "
        "Python, which fit seeds; or seed yours from it in __getitem__."
    }


def small_slices(slice_size: int, fewest: int) -> Cautions:
    return {
        "BatchNorm": f"BatchNorm normalises over one slice, and slices of {slice_size} give it noisy statistics, which "
        f"costs accuracy. Use a slice size of {fewest} or more, put those layers in evaluation mode, or use GroupNorm."
    }


def unsent_hooks(names: Sequence[str]) -> Cautions:
    return {
        "hooks": f"A hook on {_listed('parameter', names)} cannot be sent to the workers, and will not run. "
        "Have it refer to no open file, lock or connection."
    }


def changed_before_resuming(parts: Sequence[str]) -> Cautions:
    return {
        "resume": f"Before this checkpoint, a callback changed {some(parts)}. The checkpoint holds the weights and "
        "requires_grad, but no other such change. Have the callback's load_state_dict make it again."
    }


def _listed(kind: str, names: Sequence[str]) -> str:
    return f"the {kind}{'s' * (len(names) > 1)} {some(names)}"


def _loss_in_words(spec: TrainSpec) -> str:
    if spec.step is calling.own_loss:
        return f"{type(spec.model).__name__}'s own loss"
    function: Any = spec.loss or spec.step
    function = getattr(function, "func", function)
    return f"the {'loss' if spec.loss else 'step function'} {getattr(function, '__name__', type(function).__name__)}"
