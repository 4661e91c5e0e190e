"""doctor and hire."""

import json
from contextlib import suppress
from enum import StrEnum
from typing import Annotated, Any

import typer
from typer import Argument, Option

from oxteam.cli.options import AsJson, TeamName, print_table, stop_on_sigterm
from oxteam.errors import UserError, count, size_in_words
from oxteam.report.progress import say
from oxteam.team.system.limits import parse_duration, parse_size

app = typer.Typer()

_BATCH_INVITE_HOURS = 7 * 24  # a batch job may wait for days


class BatchSystem(StrEnum):
    pbs = "pbs"
    slurm = "slurm"


@app.command()
def doctor(team: TeamName = None, as_json: AsJson = False) -> None:
    """Check this machine and its team, and name the cure for each problem."""
    from oxteam.team.doctor import collect

    say("Trying each machine's devices and links.")
    found = collect.diagnose(team)
    if as_json:
        print(json.dumps(found))
        return
    rows = [_row(machine) for machine in found["machines"]]
    print_table(("machine", "Python", "torch", "cores", "free memory", "free disk", "devices"), rows)
    if speeds := {(link["from"], link["to"]): _speed(link) for link in found["links"]}:
        names = sorted({name for pair in speeds for name in pair})
        print()
        rows = [[a, *(speeds.get((a, b), "") for b in names)] for a in names]
        print_table(["Mbit/s, from row to column", *names], rows)
    if found["firewall"]:
        print(f"\nThis machine leads. If others cannot join it, open its port: {found['firewall']}")
    print(f"\n{count(len(found['findings']), 'problem') if found['findings'] else 'No problem'} found.")
    for finding in found["findings"]:
        print(f"\n{finding['machine']}: {finding['problem']}\n  {finding['cure']}")


@app.command()
def hire(
    system: Annotated[BatchSystem, Argument(metavar="pbs|slurm", help="pbs is for TORQUE too.")],
    workers: Annotated[int, Option(min=1, metavar="N", help="Batch jobs, each one machine of the team.")] = 1,
    cores: Annotated[int, Option(min=1, metavar="N")] = 4,
    memory: Annotated[str, Option(metavar="SIZE")] = "8GB",
    gpus: Annotated[int, Option(min=0, metavar="N")] = 0,
    limit: Annotated[str, Option("--time", metavar="LIMIT")] = "1h",
    queue: Annotated[str | None, Option(metavar="NAME", help="The queue, or partition.")] = None,
    account: Annotated[str | None, Option(metavar="NAME")] = None,
    resources: Annotated[str | None, Option(metavar="TEXT", help="For -l. TORQUE needs nodes=1:ppn=4,mem=8gb.")] = None,
    directive: Annotated[list[str] | None, Option(metavar="TEXT", help="Another #SBATCH or #PBS line.")] = None,
    setup: Annotated[list[str] | None, Option(metavar="LINE", help="Shell to run first, as `module load`.")] = None,
    team: Annotated[str | None, Option(metavar="INVITE", help="Needed except on the leader.")] = None,
    only_print: Annotated[bool, Option("--print", help="Print the batch script, and submit nothing.")] = False,
) -> None:
    """Add workers from a batch system, until stopped. Prints the batch jobs' ids."""
    from oxteam.team.auth.authority import TeamAuthority
    from oxteam.team.node import batch_systems
    from oxteam.tls import Invite

    size, seconds = parse_size(memory) or 0, parse_duration(limit) or 0
    request = batch_systems.BatchRequest(
        system, cores, size, seconds, gpus, queue, account, resources, directive or (), setup or ()
    )
    invite = Invite.find(team) if team else None
    if not team and TeamAuthority().exists():
        invite = TeamAuthority().invite(_BATCH_INVITE_HOURS)
    if invite is None:
        raise UserError("Hired workers need an invite. Run `oxteam invite` on the leader, and give it as --team.")
    if only_print:
        print(batch_systems.batch_job(request, invite.token()).job_script())
        return
    say(f"Asking for {count(workers, 'worker')}. Each joins when its batch job starts; Ctrl-C cancels them.")
    stop_on_sigterm()
    with suppress(KeyboardInterrupt):
        batch_systems.run_batch_jobs(request, invite.token(), workers, lambda job: print(job, flush=True))


def _speed(link: dict[str, Any]) -> str:
    return f"{link['megabits']:,.0f}" + (", relayed" if link["route"] == "relay" else "")


def _row(machine: dict[str, Any]) -> list[object]:
    versions, sizes = machine["versions"], (size_in_words(machine[key]) for key in ("free_memory", "free_disk"))
    working = ", ".join(device for device, error in machine["devices"].items() if not error)
    return [machine["name"], versions["python"], versions["torch"], machine["cores"], *sizes, working or "none"]
