"""Before a job starts: measure what it needs, refuse what cannot fit, and gather as many workers as suit it."""

from collections.abc import Iterator
from contextlib import contextmanager

from oxteam.errors import UserError
from oxteam.team import machine
from oxteam.team.team import Team
from oxteam.train import messages as m
from oxteam.train import sizing
from oxteam.train.batches import Slice
from oxteam.train.crew import Crew


@contextmanager
def team_or_this_machine(team: Team | None) -> Iterator[Team]:
    if team is None:
        with Team.local() as own:
            yield own
    elif isinstance(team, Team):
        yield team
    else:
        raise UserError(f"team must be an oxteam.Team, such as Team.local(2), not {team!r}.")


def staff(crew: Crew, dataset: str, sample: Slice, workload: sizing.Workload) -> None:
    counted_out = crew.wishes.workers is not None
    crew.gather(len(crew.cluster.workers()) if counted_out else 1)
    weighed = crew.ask(m.Weigh(dataset, sample), m.Weighed)
    devices = [member.ready for member in crew.members.values() if member.ready]
    first = devices[0]
    place = "this machine" if first.device == "cpu" else first.device
    sizing.check_fit(weighed.footprint, len(sample.rows), devices.count(first), weighed.free_memory, place)
    if counted_out:
        return
    if first.device == "cpu":
        crew.gather(_best_for_cpu(crew, m.Time(dataset, sample), workload, weighed))
    elif crew.wishes.device in (None, "cuda"):
        crew.gather(max(1, min(first.gpus, workload.slices_per_step)))


def _best_for_cpu(crew: Crew, trial: m.Time, workload: sizing.Workload, weighed: m.Weighed) -> int:
    cores = max(1, machine.cores() // (crew.wishes.threads or 1))
    counts = sizing.process_counts(cores, workload, weighed.footprint, weighed.free_memory)
    if len(counts) == 1 or workload.steps * workload.slices_per_step < 4 * sum(counts):
        return 1  # measuring would cost more than it could save
    crew.ask(trial, m.Timed)  # the first pass plans the convolutions and faults memory in
    seconds = {}
    for processes in counts:
        crew.broadcast(m.UseThreads(crew.threads_each(processes)))
        seconds[processes] = crew.ask(trial, m.Timed).seconds
    return sizing.fastest_count(seconds, workload)
