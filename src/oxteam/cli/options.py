"""What several commands share: their options, finding the team, and plain tables."""

import os
import signal
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Option

from oxteam.errors import UserError
from oxteam.report.progress import say

if TYPE_CHECKING:
    from oxteam.team.team import Team
    from oxteam.train.core.sync_config import SyncConfig

_UNLIMITED_WIDTH = 1_000_000


def _known_encoding(name: str | None) -> str | None:
    if name is not None:
        from oxteam.tables.encoding import check_encoding

        check_encoding(name)
    return name


Encoding = Annotated[
    str | None,
    Option(
        metavar="NAME",
        callback=_known_encoding,
        help="Of tables that are not Unicode, such as cp1250.",
        show_default="Windows-1252",
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
Processes = Annotated[int | None, Option(min=1, metavar="N", help="Stay on this machine, with N workers.")]
Device = Annotated[str | None, Option(metavar="D", help="cpu, cuda, cuda:1 or mps.", show_default="the best")]
TeamName = Annotated[str | None, Option("--team", metavar="TEAM", help="An invite, or a known team's name.")]
SyncEvery = Annotated[str | None, Option(metavar="N|auto", help="For slow links: average weights every N steps.")]
Compress = Annotated[str | None, Option(metavar="bf16|int4", help="For slow links: send fewer bits.")]


def parse_sync_config(every: str | None, compress: str | None, transport: str | None) -> "SyncConfig":
    from oxteam.train.core.sync_config import SyncConfig

    if every is not None and every != "auto" and not every.isdecimal():
        raise UserError(f"--sync-every must be a whole number or auto, not {every!r}.")
    steps = int(every) if every and every != "auto" else 1
    return SyncConfig(
        "auto" if every == "auto" else steps, None if compress == "none" else compress, transport or "tls"
    )


def open_team(team: str | None, processes: int | None, device: str | None) -> "Team":
    """The team that was named; else the one that this machine is in; else this machine."""
    from oxteam.team.auth import credentials
    from oxteam.team.team import Team

    if team and (processes or device):
        raise UserError("--processes and --device are for this machine alone. Leave them out with --team.")
    if team or (not processes and not device and credentials.is_known()):
        try:
            return Team.connect(team)
        except credentials.LeaderUnreachable as error:
            if team or os.environ.get("OXTEAM_TEAM"):
                raise
            say(f"{error}\nUsing this machine alone.")
    return local_team(processes, device)


def local_team(processes: int | None, device: str | None) -> "Team":
    """Call this before importing torch: the workers then import it at the same time."""
    from oxteam.team.team import Team, handle_of
    from oxteam.train import TRAINER_IMPORTS

    team = Team.local(processes, device=device)
    cluster = handle_of(team).local
    assert cluster is not None
    cluster.preload([*TRAINER_IMPORTS, "oxteam.vision.linear_probe", "oxteam.vision.data.dataset"])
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
