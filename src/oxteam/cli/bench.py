"""bench and bench compare."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from oxteam import storage
from oxteam.bench.config import FRAMEWORKS, SIZES, WORKLOADS, BenchConfig, Size, SizeName
from oxteam.cli.options import AsJson, TeamName, Threads, local_team, open_team, print_table, unused_run_folder
from oxteam.errors import UserError, missing_extra, some
from oxteam.report.progress import say

app, _group = typer.Typer(), typer.Typer()
app.add_typer(_group, name="bench")

_REPORT = "report.html"


@_group.callback(invoke_without_command=True, subcommand_metavar="[compare RESULTS...]")
def bench(
    context: typer.Context,
    out: Annotated[Path | None, Option(metavar="DIR", help="For the results.", show_default="runs/bench")] = None,
    framework: Annotated[str, Option(metavar="torch,jax", help="One or both.")] = "torch",
    workload: Annotated[
        str, Option(metavar="NAMES", help="Any of these, and FILE.py:FUNCTION for a model of your own.")
    ] = ",".join(WORKLOADS),
    size: Annotated[SizeName, Option(help="5,000, 50,000 or 417,664 edges, and images to match.")] = SizeName.medium,
    seconds: Annotated[float, Option(metavar="S", help="Of timed steps, for each workload.")] = BenchConfig.seconds,
    price: Annotated[list[str] | None, Option(metavar="[MACHINE=]X", help="A machine's price for an hour.")] = None,
    watts: Annotated[list[str] | None, Option(metavar="[MACHINE=]W", help="Its power, to estimate energy.")] = None,
    epoch_graphs: Annotated[int, Option(min=1, metavar="N", help="Graphs in an epoch.")] = 1000,
    epoch_images: Annotated[int, Option(min=1, metavar="N", help="Images in an epoch.")] = 50_000,
    epoch_samples: Annotated[int, Option(min=1, metavar="N", help="Samples in an epoch of your own model.")] = 50_000,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace results that are already in --out.")] = False,
    team: TeamName = None,
    local: Annotated[bool, Option("--local", help="Only this machine, even if it is in a team.")] = False,
    device: Annotated[str | None, Option(metavar="D", help="Only this device of this machine.")] = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Measure each device on a graph network and on a dense one, or on a model of your own."""
    if context.invoked_subcommand:
        return
    from oxteam.bench import collect, results, tables
    from oxteam.bench.cost import EpochPricing, PerMachine

    config = _config(SIZES[size], _some_of("--framework", framework, FRAMEWORKS), workload, seconds)
    _check(config, team, local)
    given = PerMachine.parse("--price", price or []), PerMachine.parse("--watts", watts or [])
    epoch = {"graphs": epoch_graphs, "images": epoch_images}
    pricing = EpochPricing(epoch | ({"samples": epoch_samples} if config.own_models else {}), *given)
    out = out or unused_run_folder("bench")
    if not overwrite and (held := [name for name in (results.RESULTS, _REPORT) if (out / name).exists()]):
        raise UserError(f"{out} already holds {some(held)}. Pass --overwrite, or another --out.")
    with storage.writing(out):
        out.mkdir(parents=True, exist_ok=True)

    with local_team(None, device, threads) if local else open_team(team, None, device, threads) as chosen:
        measured = collect.gather(chosen, config, pricing)
    storage.write_json(out / results.RESULTS, measured)
    from oxteam.bench import report

    report.write(out / _REPORT, measured)
    for note in (*measured["notes"], *tables.doubts(measured)):
        say(note)
    if as_json:
        print(json.dumps(measured))
        return
    best = tables.side_by_side(results.ranked(results.best_results(measured)))
    for table in (tables.devices(measured), tables.steps(measured), best):
        if table.rows:
            print_table(*table)
            print()
    print(f"report: {out / _REPORT}")


@_group.command()
def compare(
    saved: Annotated[list[Path], Argument(metavar="RESULTS...", help="Folders of `oxteam bench`, or their JSON.")],
    out: Annotated[Path | None, Option(metavar="FILE", help="Also write an HTML page.")] = None,
    as_json: AsJson = False,
) -> None:
    """Set saved results side by side: time, price, energy and peak FLOPS."""
    from oxteam.bench import results, tables

    if out and out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out takes the name of an HTML file, such as comparison.html, not {out}.")
    comparison = results.compare(saved)
    if not comparison["entrants"]:
        raise UserError("These results hold only the plain network. Run `oxteam bench` with --workload graph or cnn.")
    if out:
        from oxteam.bench import report

        report.write_comparison(out, comparison)
    if as_json:
        print(json.dumps(comparison))
    else:
        print_table(*tables.side_by_side(comparison["entrants"]))


def _config(size: Size, frameworks: tuple[str, ...], workloads: str, seconds: float) -> BenchConfig:
    words = [word.strip() for word in workloads.split(",")]
    specs = [word for word in words if ".py:" in word.lower()]
    others = ",".join(word for word in words if word not in specs)
    built_in = _some_of("--workload", others, WORKLOADS, ", or FILE.py:FUNCTION") if others or not specs else ()
    if not specs:
        return BenchConfig(size, frameworks, built_in, seconds)
    if "torch" not in frameworks:
        raise UserError("A model of your own runs in torch. Add torch to --framework.")
    from oxteam.bench import own_model

    own = tuple(map(own_model.load, specs))
    if len({model.name for model in own}) < len(own):
        raise UserError("Two models of your own have the same file name and function name. Rename one.")
    return BenchConfig(size, frameworks, built_in, seconds, own)


def _some_of(flag: str, text: str, known: tuple[str, ...], besides: str = "") -> tuple[str, ...]:
    if not (names := {name.strip().lower() for name in text.split(",")}) <= set(known):
        raise UserError(f"{flag} takes one or more of {','.join(known)}{besides}, not {text!r}.")
    return tuple(name for name in known if name in names)


def _check(config: BenchConfig, team: str | None, local: bool) -> None:
    if not 0 <= config.seconds <= 3600:
        raise UserError(f"--seconds must be from 0 to 3600, not {config.seconds}.")
    if "jax" in config.frameworks and not find_spec("jax"):
        raise UserError(f"--framework jax {missing_extra('jax')}")
    if "jax" in config.frameworks and "graph" not in config.workloads:
        raise UserError("JAX runs only the graph network. Add graph to --workload.")
    if team and local:
        raise UserError("--local is for this machine alone. Leave it out with --team.")
