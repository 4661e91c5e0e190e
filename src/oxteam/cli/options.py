"""What several commands share: their options, finding the team, and plain tables."""

import itertools
import math
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Context, Option

from oxteam.errors import UserError
from oxteam.report.progress import say

if TYPE_CHECKING:
    from oxteam.team.team import Team
    from oxteam.train.core.sync_config import SyncConfig

T = TypeVar("T")

_UNLIMITED_WIDTH = 1_000_000


def choice(metavar: str, text: str, default: object, **settings: Any) -> Any:
    """An option that is None unless it is given. Its help shows the `default` that then applies."""
    return Option(metavar=metavar, help=text, show_default=str(default), **settings)


def _known_encoding(name: str | None) -> str | None:
    if name is not None:
        from oxteam.tables.encoding import check_encoding

        check_encoding(name)
    return name


Encoding = Annotated[
    str | None,
    choice("NAME", "Of tables that are not Unicode, such as cp1250.", "Windows-1252", callback=_known_encoding),
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
Threads = Annotated[
    int | None, Option(min=1, metavar="N", help="Stay on this machine, with N threads for each worker.")
]
Processes = Annotated[int | None, Option(min=1, metavar="N", help="Stay on this machine, with N workers.")]
Device = Annotated[str | None, Option(metavar="D", help="cpu, cuda, cuda:1 or mps.", show_default="the best")]
TeamName = Annotated[str | None, Option("--team", metavar="TEAM", help="An invite, or a known team's name.")]
SyncEvery = Annotated[str | None, Option(metavar="N|auto", help="For slow links: average weights every N steps.")]
Compress = Annotated[str | None, Option(metavar="auto|bf16|int4|low-rank", help="For slow links: send less.")]
RunOut = Annotated[Path, Option(metavar="RUN", help="The folder for the model, its report and its checkpoint.")]
MaxSteps = Annotated[int | None, choice("N", "Stop after this step; --resume goes on.", "none", min=1)]
Resume = Annotated[bool, Option("--resume", help="Carry on from the run's checkpoint.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Discard a run that is already in --out.")]


def given_choices(context: Context, recipe: Any) -> dict[str, Any]:
    """The fields of the dataclass `recipe` whose flags were given. Those that are real numbers must be above 0."""
    given = {field.name: value for field in fields(recipe) if (value := context.params[field.name]) is not None}
    for name, value in given.items():
        if isinstance(value, float) and not 0 < value < math.inf:
            raise UserError(f"--{name.replace('_', '-')} must be a number above 0, not {value}.")
    return given


def unused_run_folder(name: str) -> Path:
    """The first of runs/NAME, runs/NAME-2 and so on that does not exist."""
    folders = (Path("runs", f"{name}-{number}" if number > 1 else name) for number in itertools.count(1))
    return next(folder for folder in folders if not folder.exists())


def parse_sync_config(every: str | None, compress: str | None, transport: str | None) -> "SyncConfig":
    from oxteam.train.core.sync_config import SyncConfig

    if every is not None and every != "auto" and not every.isdecimal():
        raise UserError(f"--sync-every must be a whole number or auto, not {every!r}.")
    steps: Any = every if every == "auto" else int(every or 1)
    return SyncConfig(steps, None if compress == "none" else compress, transport or "tls")


def open_team(team: str | None, processes: int | None, device: str | None, threads: int | None = None) -> "Team":
    """The team that was named; else the one that this machine is in; else this machine."""
    from oxteam.team.auth import credentials
    from oxteam.team.team import Team

    if team and (processes or device):
        raise UserError("--processes and --device are for this machine alone. Leave them out with --team.")
    if team and threads:
        raise UserError("--threads is for this machine alone. A team's workers take it from `oxteam join --threads`.")
    if team or (not (processes or device or threads) and credentials.is_known()):
        try:
            return Team.connect(team)
        except credentials.LeaderUnreachable as error:
            if team or os.environ.get("OXTEAM_TEAM"):
                raise
            say(f"{error}\nUsing this machine alone.")
    return local_team(processes, device, threads)


@contextmanager
def prepared(
    prepare: Callable[[], T],
    out: Path,
    team: str | None,
    processes: int | None,
    device: str | None,
    threads: int | None = None,
) -> Iterator[tuple[T, "Team"]]:
    """A training's setup and its team. A status page shows it from the start; local workers wait for a sound setup."""
    from oxteam.team.auth import credentials

    setup = None if team or (not (processes or device or threads) and credentials.is_known()) else prepare()
    from oxteam.team.team import handle_of

    with open_team(team, processes, device, threads) as chosen, handle_of(chosen).showing(out):
        yield prepare() if setup is None else setup, chosen


def local_team(processes: int | None, device: str | None, threads: int | None = None) -> "Team":
    """Call this before importing torch: the workers then import it at the same time."""
    from oxteam.team.team import Team, handle_of
    from oxteam.train import TRAINER_IMPORTS

    team = Team.local(processes, threads=threads, device=device)
    cluster = handle_of(team).local
    assert cluster is not None
    cluster.preload(
        [*TRAINER_IMPORTS, "oxteam.vision.linear_probe", "oxteam.vision.timed.frozen", "oxteam.vision.data.dataset"]
    )
    return team


def stop_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore it


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]], all_left: bool = False) -> None:
    """The first column is set left, and the others right. No cell is wrapped, cut short or read as markup."""
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(title, justify="right" if at and not all_left else "left") for at, title in enumerate(header))
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(width=_UNLIMITED_WIDTH, markup=False, emoji=False, highlight=False)
    for line in console.render_lines(table, pad=False):
        print("".join(segment.text for segment in line).rstrip())
