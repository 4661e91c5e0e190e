"""submit, jobs, logs, fetch and cancel."""

import json
import re
import shlex
import sys
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from oxteam.cli.options import TeamName, print_table
from oxteam.errors import UserError, count
from oxteam.report.progress import say
from oxteam.team.system.limits import parse_duration, parse_size

app = typer.Typer()

_FINISHED_SHOWN = 20
_LONGEST_COMMAND = 100_000
_MOST_NUMBERS = 10_000

JobId = Annotated[int, Argument(metavar="ID", help="As `oxteam submit` printed it.")]
JobIds = Annotated[list[str], Argument(metavar="ID...", help="Each an id, or a range such as 3-22.")]


@app.command(context_settings={"allow_interspersed_args": False})
def submit(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="Run as it is, with no shell.")],
    nodes: Annotated[int | None, Option(min=1, metavar="N", help="Run on N machines, as torchrun does.")] = None,
    cores: Annotated[int | None, Option(min=1, metavar="N", help="On each machine.", show_default="1")] = None,
    memory: Annotated[str | None, Option(metavar="SIZE", help="On each, such as 4GB. It is ended past that.")] = None,
    gpus: Annotated[int, Option(min=0, metavar="N", help="On each.")] = 0,
    priority: Annotated[int, Option(min=-1000, max=1000, metavar="N", help="Higher goes first.")] = 0,
    limit: Annotated[str | None, Option("--time", metavar="LIMIT", help="Such as 30m. Short jobs fill gaps.")] = None,
    retries: Annotated[int, Option(min=0, metavar="N", help="Run again if its machine is lost.")] = 0,
    data: Annotated[list[Path] | None, Option(metavar="PATH", help="A folder or file to send too; repeatable.")] = None,
    requirements: Annotated[Path | None, Option(metavar="FILE", help="Packages to install with pip.")] = None,
    name: Annotated[str, Option("--name", metavar="NAME", help="Shown in the queue.", show_default=False)] = "",
    array: Annotated[str | None, Option(metavar="1-20", help="A job for each, as OXTEAM_ARRAY_INDEX.")] = None,
    after: Annotated[list[str] | None, Option(metavar="ID", help="Wait for that job, and take its files.")] = None,
    team: TeamName = None,
) -> None:
    """Queue a command to run on the team, in a copy of this folder. Prints the job's id, or an array's range."""
    from oxteam.team.jobs.client import QueueClient, launch_of
    from oxteam.team.jobs.records import JobSpec, LaunchMode, ResourceRequest

    if sum(map(len, command)) > _LONGEST_COMMAND:
        raise UserError(f"The command is over {_LONGEST_COMMAND:,} characters, the limit. Put it in a script.")
    launch = launch_of(command, nodes)
    whole = launch in (LaunchMode.training, LaunchMode.growing) and not cores and not gpus
    if launch is LaunchMode.growing and not whole:
        launch = LaunchMode.training
    cores = None if whole else cores or max(1, gpus)
    request = ResourceRequest(nodes or 1, cores, parse_size(memory) or 0, gpus, parse_duration(limit))
    spec = JobSpec(command, [], request, launch, priority=priority, retries=retries, name=name[:100])
    spec, indices = replace(spec, after=_numbers(after or [])), [] if array is None else _numbers([array])
    job = QueueClient(team).submit(spec, data or [], requirements, indices)
    if job["reason"]:
        say(f"Job {job['id']} {job['reason']}.")
    print(f"{job['id']}-{job['id'] + len(indices) - 1}" if len(indices) > 1 else job["id"])


@app.command()
def jobs(
    ids: Annotated[list[str] | None, Argument(metavar="[ID]...", help="Only these, with their whole commands.")] = None,
    every: Annotated[bool, Option("--all", help=f"Not just the last {_FINISHED_SHOWN} that have ended.")] = False,
    team: TeamName = None,
    as_json: Annotated[bool, Option("--json", help="Print all as one JSON list.")] = False,
) -> None:
    """List the team's jobs."""
    from oxteam.team.jobs.client import QueueClient

    wanted, found = set(_numbers(ids or [])), QueueClient(team).jobs()
    if unknown := sorted(wanted - {job["id"] for job in found}):
        raise UserError(f"There is no job {unknown[0]}. `oxteam jobs` lists them.")
    found = [job for job in found if not wanted or job["id"] in wanted]
    if as_json:
        print(json.dumps(found))
        return
    ended = sorted((job["ended"], job["id"]) for job in found if job["ended"])
    hidden = set() if every or wanted else {number for _, number in ended[:-_FINISHED_SHOWN]}
    rows = [_row(job) for job in found if job["id"] not in hidden]
    print_table(("id", "state", "on", "time", "owner", "job", "note"), rows, all_left=True)
    for job in found if wanted else ():
        print(f"\n{job['id']}: {_printable(shlex.join(job['command']))}")


@app.command()
def logs(
    job: JobId,
    follow: Annotated[bool, Option("--follow", "-f", help="Until it ends; exits with 1 unless it is done.")] = False,
    team: TeamName = None,
) -> None:
    """Print a job's output."""
    from oxteam.team.jobs.client import QueueClient

    def show(text: bytes) -> None:
        sys.stdout.buffer.write(_without_escapes(text) if sys.stdout.isatty() else text)
        sys.stdout.buffer.flush()

    found = QueueClient(team).logs(job, follow, show)
    if found["reason"] or found["state"] == "queued":
        say(f"Job {job} is {found['state']}: {_printable(found['reason'])}")
    if follow and found["state"] != "done":
        raise typer.Exit(1)


@app.command()
def fetch(
    ids: JobIds,
    out: Annotated[Path, Option(metavar="DIR", help="Where they go.", show_default="here")] = Path(),
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files that differ.")] = False,
    team: TeamName = None,
) -> None:
    """Copy back the files that jobs made or changed; of a running job, those so far."""
    from oxteam.team.jobs.client import QueueClient

    numbers = _numbers(ids)
    files = QueueClient(team).fetch(numbers, out, overwrite)
    for file in files:
        print(_printable(str(file)))
    who = f"Job {numbers[0]}" if len(numbers) == 1 else f"The {len(numbers)} jobs"
    say(f"{who} wrote {count(len(files), 'file')}.")


@app.command()
def cancel(ids: JobIds, team: TeamName = None) -> None:
    """Take jobs off the queue, or end them and all that they started."""
    from oxteam.team.jobs.client import QueueClient

    numbers, queue, refusals = _numbers(ids), QueueClient(team), []
    states = {job["id"]: job["state"] for job in queue.jobs()} if len(numbers) > 1 else {}
    # Those that wait go first, or each would start in the place of the one that was just cancelled.
    for job in sorted(numbers, key=lambda number: states.get(number) == "running"):
        try:
            print(f"Job {job} is {'cancelled' if queue.cancel(job) else 'being cancelled'}.")
        except UserError as error:
            refusals.append(str(error))
    if refusals:
        raise UserError(" ".join(refusals[:5]) + (f" And {len(refusals) - 5:,} more." if refusals[5:] else ""))


def _numbers(words: Iterable[str]) -> list[int]:
    """From such words as 7, 3-22 and 1,5,10-100:10, in which the last number is a step."""
    numbers: dict[int, None] = {}
    for part in (part.strip() for word in words for part in word.split(",")):
        found = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18})(?::([1-9][0-9]{0,17}))?)?", part)
        if not found or not (span := range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1))):
            raise UserError(f"{part!r} is not a number, or a range such as 3-22.")
        if len(numbers) + len(span) > _MOST_NUMBERS:
            raise UserError(f"That names over {_MOST_NUMBERS:,} jobs, which is the limit.")
        numbers |= dict.fromkeys(span)
    return [*numbers]


def _row(job: dict[str, Any]) -> list[str]:
    ran = job["started"] and job["state"] != "queued"
    minutes, seconds = divmod(max(0, round((job["ended"] or time.time()) - job["started"])), 60) if ran else (0, 0)
    title = job["name"] or shlex.join(job["command"])
    index = "" if job["array_index"] is None else f"[{job['array_index']}] "
    return [
        str(job["id"]),
        job["state"],
        ",".join(job["machines"]),
        f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if ran else "",
        _printable("@".join(filter(None, (job["owner"], job["submitter"])))),
        index + _printable(title if len(title) <= 50 else title[:47] + "..."),
        _printable(job["reason"]),
    ]


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _without_escapes(text: bytes) -> bytes:
    """A terminal would obey them."""
    return text.replace(b"\x1b", b"^[").replace(b"\xc2\x9b", b"^[[").replace(b"\xc2\x9d", b"^[]")
