"""Where a run takes place: in this process, on this machine, or on a team of machines."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from oxteam.errors import UserError
from oxteam.team.team import Team
from oxteam.train import protocol as m
from oxteam.train.core.batches import Batches, MicroBatch
from oxteam.train.core.spec import TRAINING, TrainSpec
from oxteam.train.driver.many_machines import ManyMachines
from oxteam.train.driver.one_machine import OneMachine
from oxteam.train.driver.replicas.group import ReplicaGroup
from oxteam.train.driver.replicas.in_process import in_process_team
from oxteam.train.planner import local_sizing

_TRIALS, _LONGEST_TRIAL_SECONDS = 3, 2.0  # the first may be slow, as it loads the kernels


@contextmanager
def team_or_this_machine(team: Team | None) -> Iterator[Team]:
    if team is None:
        with Team.local() as own:
            yield own
    elif isinstance(team, Team):
        yield team
    else:
        raise UserError(f"team must be an oxteam.Team, such as Team.local(2), not {team!r}.")


def suits_this_process(spec: TrainSpec, batches: Batches, steps: int) -> bool:
    """Whether a run with no team is too small to repay starting workers, by a trial of one micro-batch."""
    weights = sum(parameter.nbytes for parameter in spec.model.parameters())
    if spec.loaders or spec.sync_config.transport != "tls" or weights > local_sizing.SMALL_MODEL_BYTES:
        return False
    trial, sample, run_size = replace(spec, loaders=0), batches.trial_micro_batch(), size_of_run(spec, batches, steps)
    # A mistake in the model is left for the workers to report, as it may not be one on their device.
    with suppress(UserError), in_process_team() as team, ReplicaGroup(team, trial, lambda _: None) as replicas:
        start_scaling(replicas, TRAINING, sample, run_size)
        for _ in range(_TRIALS):
            seconds = replicas.ask(m.MeasureSpeed(TRAINING, sample), m.Timing).seconds
            if local_sizing.needs_no_workers(seconds, run_size):
                return True
            if seconds > _LONGEST_TRIAL_SECONDS:
                break
    return False


def size_of_run(spec: TrainSpec, batches: Batches, steps: int) -> local_sizing.RunSize:
    batch_size = sum(len(micro_batch.rows) for micro_batch in batches.micro_batches(1))
    epoch_steps = batches.last_step_of(1)
    return local_sizing.RunSize(batch_size, batches.slice_size, steps, spec.gradient_bytes(), epoch_steps)


def start_scaling(
    replicas: ReplicaGroup,
    dataset: str,
    sample: MicroBatch,
    run_size: local_sizing.RunSize,
    check: Callable[[], bool] = lambda: False,
) -> OneMachine | ManyMachines:
    """Gathers the group's first members. `check` is called once there is one, and says if batches are cut by sample."""
    scaling = (OneMachine if replicas.pool.is_local else ManyMachines)(replicas, dataset, sample, run_size)
    scaling.gather(check)
    replicas.begin()
    return scaling
