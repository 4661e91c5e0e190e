"""The `oxteam` command. Heavy imports wait until a command runs."""

import io
import sys
from typing import Annotated

import typer

import oxteam
from oxteam.cli import bench, federate, jobs, machines, models, photographs, teams, tracks
from oxteam.errors import UserError
from oxteam.report.progress import say

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(photographs.app)
app.add_typer(models.app)
app.add_typer(teams.app)
app.add_typer(jobs.app)
app.add_typer(machines.app)
app.add_typer(tracks.app, name="tracks")
app.add_typer(bench.app)
app.add_typer(federate.app, name="federate")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"oxteam {oxteam.__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Turn a small lab's mismatched computers into one machine-learning cluster."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a class's name may not exist in the console's encoding
    try:
        app(prog_name="oxteam")
    except UserError as error:
        say(f"oxteam: {error}")
        sys.exit(2)
