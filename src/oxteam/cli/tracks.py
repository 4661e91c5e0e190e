"""tracks train and tracks score."""

import json
import math
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from oxteam.cli import options
from oxteam.cli.options import AsJson, Device, Encoding, Processes, TeamName, Threads, choice, open_team
from oxteam.errors import UserError, count
from oxteam.graphs.recipe import MIN_PT, TrackingRecipe

app = typer.Typer(no_args_is_help=True, help="Find particles' tracks with a graph network.")

_DEFAULT = TrackingRecipe()

Data = Annotated[list[Path], Argument(metavar="DATA...", help="TrackML events, HEP.TrkX graphs, or folders of them.")]


@app.command()
def train(
    context: typer.Context,
    data: Data,
    out: options.RunOut,
    val: Annotated[list[Path] | None, choice("DATA", "Validation data; may be repeated.", "the last eighth")] = None,
    epochs: Annotated[int | None, choice("N", "Passes over the graphs.", _DEFAULT.epochs, min=1)] = None,
    max_steps: options.MaxSteps = None,
    batch_size: Annotated[int | None, choice("N", "Graphs a step.", _DEFAULT.batch_size, min=1)] = None,
    lr: Annotated[float | None, choice("X", "Peak learning rate.", _DEFAULT.lr)] = None,
    seed: Annotated[int | None, choice("N", "Decides the first weights and the order.", _DEFAULT.seed)] = None,
    phi_slope: Annotated[float | None, choice("X", "Most that an edge turns, in rad/mm.", _DEFAULT.phi_slope)] = None,
    z0: Annotated[float | None, choice("MM", "Furthest along the beam that an edge may point.", _DEFAULT.z0)] = None,
    sectors: Annotated[int | None, choice("N", "Wedges in phi.", _DEFAULT.sectors, min=1, max=4096)] = None,
    augment: Annotated[bool | None, Option(help="Mirror and turn each graph in phi.", show_default="on")] = None,
    recompute: Annotated[bool, Option("--recompute", help="Always trade time for memory.")] = False,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    encoding: Encoding = None,
    team: TeamName = None,
    processes: Processes = None,
    threads: Threads = None,
    device: Device = None,
) -> None:
    """Learn which hits belong to one particle."""
    choices = options.given_choices(context, TrackingRecipe)

    from oxteam.graphs.run_setup import TrackingOptions, prepare

    run_options = TrackingOptions(out, resume, overwrite, max_steps, recompute or None)
    read = partial(prepare, data, val or [], choices, run_options, encoding)
    with options.prepared(read, out, team, processes, device, threads) as (setup, chosen):
        from oxteam.graphs import training

        _use(threads)
        summary = training.train(setup, chosen)
    _print_builder(summary["builder"])
    if summary["val"]:
        print(f"val:     {_edges(summary['val'])}")
    _print_published(summary["published"])
    print(f"report:  {out / 'report.html'}")


@app.command()
def score(
    run: Annotated[Path, Argument(metavar="RUN", help="The folder of `oxteam tracks train`.")],
    data: Data,
    out: Annotated[Path, Option(metavar="FILE", help="The CSV of scores. Tracks and a picture go beside it.")],
    threshold: Annotated[float, Option(metavar="X", help="The least score of a kept edge or track.")] = 0.5,
    min_pt: Annotated[
        float, Option(metavar="GEV", help="Of the particles that the published measure counts.")
    ] = MIN_PT,
    as_json: AsJson = False,
    encoding: Encoding = None,
    team: TeamName = None,
    processes: Processes = None,
    threads: Threads = None,
    device: Device = None,
) -> None:
    """Score each edge, and find the tracks. Needs no truth."""
    from oxteam.graphs import sources

    if not 0 <= threshold <= 1:
        raise UserError(f"--threshold must be from 0 to 1, not {threshold}.")
    if not 0 <= min_pt < math.inf:
        raise UserError(f"--min-pt is a momentum in GeV, of 0 or more, not {min_pt}.")
    files = sources.find(data)
    if out.is_dir() or sources.is_among(out, files):
        raise UserError(
            f"--out {out} is a folder, or part of the data. Give a file for the scores, such as scores.csv."
        )
    with open_team(team, processes, device, threads) if team or processes else nullcontext() as chosen:
        from oxteam.graphs import model_file, scoring

        _use(threads)
        model = model_file.TrackingModel.read(run)
        events = sources.read(files, model.cuts, encoding)
        figures = scoring.score(model, events, out, threshold, chosen, device, min_pt)
    if as_json:
        print(json.dumps(figures))
        return
    _print_builder(figures["builder"])
    print(f"edges:   {_edges(figures)}")
    tracks = [f"{figures['tracks']['found']:,} found", *_known(figures["tracks"], "efficiency", "purity")]
    print(f"tracks:  {', '.join(tracks)}")
    _print_published(figures["published"])
    print(f"written: {', '.join(figures['files'].values())}")


def _use(threads: int | None) -> None:
    import torch

    if threads:
        torch.set_num_threads(threads)


def _print_published(figures: Mapping[str, Any] | None) -> None:
    if figures and figures["particles"]:
        found = f"{figures['found']:,} of {count(figures['particles'], 'particle')} above {figures['min_pt']:g} GeV"
        print(f"found:   {', '.join([found, *_known(figures, 'efficiency', 'fake_rate')])}")


def _known(figures: Mapping[str, Any], *keys: str) -> list[str]:
    names = {"auc": "AUC", "efficiency_above_1_gev": "above 1 GeV", "fake_rate": "fake rate"}
    return [f"{names.get(key, key)} {figures[key]:.4f}" for key in keys if figures[key] is not None]


def _edges(figures: Mapping[str, Any]) -> str:
    if known := _known(figures, "auc", "precision", "recall"):
        return f"{', '.join(known)} on {count(figures['edges_with_truth'], 'edge')}"
    return f"{figures['edges']:,} scored"


def _print_builder(figures: Mapping[str, Any] | None) -> None:
    if figures and (known := _known(figures, *figures)):
        print(f"builder: {', '.join(known)}")
