"""`oxteam.fit`: checks what the user gave, and starts the run."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from oxteam.errors import UserError, count, require_positive
from oxteam.report.progress import Progress
from oxteam.team.team import Team, handle_of
from oxteam.train.callbacks import Callback, EachStep, Run
from oxteam.train.checkpoint import run_folder, state_dict
from oxteam.train.checkpoint.checkpointer import Checkpointer
from oxteam.train.core import calling, modes, optimizers, sources
from oxteam.train.core.batchnorm_sync import has_batch_norm
from oxteam.train.core.precision import parse_precision
from oxteam.train.core.slice_size import DEFAULT_SLICE_SIZE, AtMost
from oxteam.train.core.spec import TRAINING, VALIDATION, TrainSpec
from oxteam.train.core.sync_config import SyncConfig
from oxteam.train.driver.loop import Driver
from oxteam.train.driver.replicas.group import ReplicaGroup
from oxteam.train.driver.replicas.in_process import in_process_team
from oxteam.train.driver.scaling import suits_this_process, team_or_this_machine
from oxteam.train.driver.schedulers import Schedule
from oxteam.train.driver.state import UNKNOWN, TrainState
from oxteam.train.result import Result


def fit(
    model: nn.Module,
    dataset: Any,
    *,
    loss: Callable[[Any, Any], Any] | None = None,
    step: Callable[[Any, Any], Any] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    scheduler: Any = None,
    schedule_every: Literal["step", "epoch"] = "step",
    monitor: str | None = None,
    clip_grad_norm: float | None = None,
    precision: int | str = 32,
    epochs: int | None = None,
    max_steps: int | None = None,
    batch_size: int = sources.DEFAULT_BATCH_SIZE,
    slice_size: int | None = None,
    seed: int = 0,
    shuffle: bool = True,
    sampler: Iterable[int] | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    loaders: int | None = None,
    validation: Any = None,
    metrics: Mapping[str, Callable[[Any, Any], Any]] | None = None,
    callbacks: Iterable[Callback | Callable[[Run], object]] = (),
    team: Team | None = None,
    sync_every: int | Literal["auto"] = 1,
    compress: str | None = None,
    transport: str = "tls",
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = True,
) -> Result:
    """Train `model` on `dataset` across a team's workers, updating `model` and `optimizer` in place.

    Give `loss(output, target)`, or `step(model, batch)`, or neither for a model that computes its own loss.
    The model is the one that a plain loop gives, or a warning says why not. It does not depend on who computed what.
    With `out`, checkpoints go to that folder, and `resume` carries on from the last. See docs/api.md for the rest.
    """
    require_positive(epochs=epochs, max_steps=max_steps, batch_size=batch_size, slice_size=slice_size)
    _require(loss is None or step is None, "Pass either loss=function(output, target) or step=function(model, batch).")
    _require(schedule_every in ("step", "epoch"), f"schedule_every must be 'step' or 'epoch', not {schedule_every!r}.")
    _require(clip_grad_norm is None or clip_grad_norm > 0, f"clip_grad_norm must be above 0, not {clip_grad_norm}.")
    _require(not metrics or validation is not None, "metrics are computed on validation data: pass validation too.")
    _require(not resume or out is not None, "resume needs out, the folder of the run.")
    _require(
        loaders is None or (isinstance(loaders, int) and loaders >= 0), f"loaders must be 0 or more, not {loaders}."
    )
    _require(
        not (compress and precision == "fp16"),
        "fp16 overflows now and then, which compression would carry into later steps. Use bf16, or no compression.",
    )
    optimizer = _checked_optimizer(model, optimizer)
    schedule, sync_config = Schedule(scheduler, schedule_every, optimizer), SyncConfig(sync_every, compress, transport)
    slice_size = DEFAULT_SLICE_SIZE if slice_size is None else slice_size
    sizes = int(batch_size), int(slice_size)
    batching = sources.Batching(*sizes, seed, shuffle, sampler, collate_fn, join_lone=has_batch_norm(model))
    datasets: dict[str, Any] = {}
    collate_fns: dict[str, sources.Collate] = {}
    datasets[TRAINING], collate_fns[TRAINING], batches = sources.for_training(dataset, batching)
    batches.by_sample = isinstance(slice_size, AtMost)
    figures, validation_slice = ["loss"], 0
    if validation is not None:
        found = sources.for_validation(validation, dataset, batching)
        datasets[VALIDATION], collate_fns[VALIDATION], validation_slice = found
        figures += [f"val_{name}" for name in ("loss", *(metrics or ()))]
    step = calling.own_loss if loss is None and step is None else step
    settings = clip_grad_norm, sync_config, parse_precision(precision), loaders
    spec = TrainSpec(model, datasets, optimizer, loss, step, collate_fns, *settings)

    epochs = None if epochs is None and max_steps else epochs or 1
    last_step = min((epochs and batches.last_step_of(epochs)) or UNKNOWN, max_steps or UNKNOWN)
    hooks = [callback if isinstance(callback, Callback) else EachStep(callback) for callback in callbacks]
    state = TrainState(spec, batches, last_step, epochs, schedule, validation_slice, metrics or {}, hooks)

    with ExitStack() as stack:
        display = stack.enter_context(Progress(progress))
        schedule.watch(monitor, figures, lambda text: display.note(f"Warning: {text}"))
        if not model.training:
            stack.callback(model.eval)
        modes.train(model, modes.left_in_evaluation(model))
        checkpointer = None
        if out is not None:
            stack.enter_context(run_folder.locked(Path(out)))
            checkpointer = _open_run(Path(out), state, resume, display)
            stack.callback(checkpointer.events.close)
        if team is None and suits_this_process(spec, batches, state.last_step - state.step):
            team, spec.loaders = stack.enter_context(in_process_team()), 0
        team = stack.enter_context(team_or_this_machine(team))
        shown = stack.enter_context(handle_of(team).showing(None if out is None else Path(out), type(model).__name__))
        Driver(state, stack.enter_context(ReplicaGroup(team, spec, display.note)), checkpointer, display).run()
        shown.outcome = _outcome(state.result)
    return state.result


def _outcome(result: Result) -> str:
    last = result.history[-1] if result.history else {}
    figures = [f"{name} {value:.4f}" for name, value in last.items() if isinstance(value, float)]
    return ", ".join([count(len(result.losses), "step") + ", stopped early" * result.stopped_early, *figures]) + "."


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise UserError(complaint)


def _checked_optimizer(model: nn.Module, optimizer: Any) -> torch.optim.Optimizer:
    _require(isinstance(model, nn.Module), f"model must be a torch.nn.Module, not {type(model).__name__}.")
    parameters = list(model.parameters())
    _require(
        not any(nn.parameter.is_lazy(parameter) for parameter in parameters),
        "The model has lazy layers. Run one batch through it first, so that all workers start from the same weights.",
    )
    trained = {parameter for parameter in parameters if parameter.requires_grad}
    _require(bool(trained), "The model has no parameter that requires a gradient.")
    if optimizer is None:
        optimizer = torch.optim.AdamW(parameters, fused=all(p.is_floating_point() for p in parameters))
    if not optimizers.is_optimizer(optimizer):
        raise UserError("optimizer must be an instance, such as torch.optim.AdamW(model.parameters()).")
    is_lbfgs = any(isinstance(each, torch.optim.LBFGS) for each in optimizers.nested(optimizer))
    _require(not is_lbfgs, "LBFGS needs many passes a step. Use another optimizer.")
    _require(
        any(parameter in trained for parameter in optimizers.parameters(optimizer)),
        "The optimizer holds none of this model's parameters. Make it from model.parameters().",
    )
    return optimizer  # type: ignore[no-any-return]


def _open_run(out: Path, state: TrainState, resume: bool, progress: Progress) -> Checkpointer:
    _require(
        resume or not run_folder.holds_any(out, (run_folder.CHECKPOINT, run_folder.STEPS)),
        f"{out} already holds a run. Pass resume=True to carry on with it, or choose another folder.",
    )
    checkpointer = Checkpointer(out)
    if checkpoint := checkpointer.load_checkpoint(progress.note):
        state.restore(checkpoint)
        progress.status(f"Resuming after step {state.step}.")
    elif resume:
        progress.status(f"{out} has no checkpoint yet, so the run starts at step 1.")
    state_dict.flatten(state.checkpoint(), {})  # state that cannot be saved is refused now, not after an epoch
    checkpointer.rewind_log(state.step)
    return checkpointer
