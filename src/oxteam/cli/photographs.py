"""train, evaluate, predict and demo."""

import itertools
import json
import math
import shlex
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from oxteam import storage
from oxteam.cli.options import (
    AsJson,
    Compress,
    Device,
    Processes,
    SyncEvery,
    TeamName,
    local_team,
    open_team,
    parse_syncing,
    print_table,
)
from oxteam.errors import UserError
from oxteam.vision.recipe import CACHE_MB, Augment, ClassWeights, Recipe, Tune

if TYPE_CHECKING:
    from oxteam.team.team import Team

app = typer.Typer()

_IMAGES_WORTH_WORKERS = 1000  # fewer are scored before workers would have started

RunFolder = Annotated[Path, Argument(metavar="RUN", help="The --out folder of `oxteam train`.")]
Images = Annotated[Path, Argument(metavar="IMAGES", help="One folder a class, or any folder with --labels.")]
Labels = Annotated[Path | None, Option(metavar="TABLE", help="A CSV of file names and labels.")]


def _number(text: str, default: object) -> Any:
    return Option(min=1, metavar="N", help=text, show_default=str(default))


@app.command()
def train(
    context: typer.Context,
    images: Images,
    out: Annotated[Path, Option(metavar="RUN", help="The folder for the model, its report and its checkpoint.")],
    labels: Labels = None,
    val: Annotated[Path | None, Option(metavar="TABLE|DIR", help="Validation images.", show_default="15%")] = None,
    test: Annotated[Path | None, Option(metavar="TABLE|DIR", help="Images to score once, at the end.")] = None,
    folds: Annotated[int | None, Option(min=2, metavar="K", help="Cross-validate, in place of one model.")] = None,
    group_column: Annotated[str | None, Option(metavar="C", help="Keep each of its values within one fold.")] = None,
    model: Annotated[str | None, Option(metavar="NAME", help="Any timm model.", show_default=Recipe.model)] = None,
    pretrained: Annotated[
        bool | None, Option("--pretrained/--no-pretrained", help="Start from published weights.", show_default="yes")
    ] = None,
    weights: Annotated[str | None, Option(metavar="FILE", help="Start from a .safetensors or .pth file.")] = None,
    tune: Annotated[Tune | None, Option(help="Which layers learn.", show_default="all")] = None,
    image_size: Annotated[int | None, _number("Pixels a side.", "the model's own")] = None,
    augment: Annotated[
        Augment | None, Option(help="overhead turns and mirrors; upright only mirrors.", show_default="overhead")
    ] = None,
    class_weights: Annotated[
        ClassWeights | None, Option(help="balanced makes rare classes count as much.", show_default="none")
    ] = None,
    epochs: Annotated[int | None, _number("Passes over the images.", "up to 20; 30 for a head")] = None,
    patience: Annotated[int | None, _number("Stop after N epochs with no gain.", "off with --epochs")] = None,
    max_steps: Annotated[int | None, _number("Stop after this step; --resume goes on.", "none")] = None,
    batch_size: Annotated[int | None, _number("Images a step.", Recipe.batch_size)] = None,
    slice_size: Annotated[int | None, _number("Images that a worker takes at once.", Recipe.slice_size)] = None,
    lr: Annotated[float | None, Option(metavar="X", help="Peak learning rate.", show_default="by model")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Decides the order and all draws.", show_default="0")] = None,
    resume: Annotated[bool, Option("--resume", help="Carry on from the run's checkpoint.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Discard a run that is already in --out.")] = False,
    cache_mb: Annotated[int, Option(min=0, metavar="N", help="Resized images that each worker keeps.")] = CACHE_MB,
    sync_every: SyncEvery = None,
    compress: Compress = None,
    transport: Annotated[str | None, Option(metavar="tls|gloo|nccl", help="gloo and nccl are not encrypted.")] = None,
    team: TeamName = None,
    processes: Processes = None,
    device: Device = None,
) -> None:
    """Train a classifier on a folder of photographs."""
    if lr is not None and not 0 < lr < math.inf:
        raise UserError(f"--lr must be a number above 0, not {lr}.")
    choices = {field.name: value for field in fields(Recipe) if (value := context.params[field.name]) is not None}

    from oxteam.vision.catalog import Sources
    from oxteam.vision.request import Request, prepare

    request = Request(out, resume, overwrite, max_steps, cache_mb, parse_syncing(sync_every, compress, transport))
    plan = prepare(Sources(images, labels, val, test), choices, request)
    with open_team(team, processes, device) as chosen:
        from oxteam.vision import training

        _print_outcome(training.train(plan, chosen), out)


@app.command()
def evaluate(
    run: RunFolder,
    images: Images,
    labels: Labels = None,
    as_json: AsJson = False,
    team: TeamName = None,
    processes: Processes = None,
    device: Device = None,
) -> None:
    """Score a trained model on labelled photographs."""
    from oxteam.vision.catalog import reader

    found = reader(images)(labels)
    with _team_for(len(found.labels), team, processes, device) as chosen:
        from oxteam.vision import prediction

        figures = prediction.evaluate(run, found, chosen, device)
    if as_json:
        print(json.dumps(figures))
        return
    print(_headline(figures))
    print()
    rows = [
        (c["name"], c["images"], *(f"{c[key]:.3f}" for key in ("precision", "recall", "f1")))
        for c in figures["classes"]
    ]
    print_table(("class", "images", "precision", "recall", "F1"), rows)


@app.command()
def predict(
    run: RunFolder,
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Images, or folders of them.")],
    out: Annotated[Path | None, Option(metavar="FILE", help="Write the CSV here.", show_default="print it")] = None,
    team: TeamName = None,
    processes: Processes = None,
    device: Device = None,
) -> None:
    """Label photographs. Gives CSV: file,label,confidence."""
    from oxteam.tables import csv_text
    from oxteam.vision.folders import expand

    files = expand(paths)
    if out is not None and out.is_dir():
        raise UserError(f"--out {out} is a folder. Give a file name, such as {out / 'predictions.csv'}.")
    with _team_for(len(files), team, processes, device) as chosen:
        from oxteam.vision import prediction

        answers = prediction.predict(run, files, chosen, device)
    rows = ((str(file), label, f"{confidence:.4f}") for file, (label, confidence) in zip(files, answers, strict=True))
    table = csv_text([("file", "label", "confidence"), *rows])
    if out is None:
        sys.stdout.buffer.write(table.encode(errors="surrogateescape"))
    else:
        storage.write_text(out, table)


@app.command()
def demo(
    out: Annotated[Path | None, Option(metavar="RUN", help="The run's folder.", show_default="runs/demo")] = None,
) -> None:
    """Train on handwritten digits with two workers. Downloads nothing."""
    from oxteam.vision.request import Request, prepare

    names = itertools.chain(["demo"], (f"demo-{number}" for number in itertools.count(2)))
    out = out or next(Path("runs", name) for name in names if not Path("runs", name).exists())
    with local_team(2, None) as team:
        from oxteam.vision import digits, training

        sources = digits.write_digits(out / "digits")
        _print_outcome(training.train(prepare(sources, digits.CHOICES, Request(out)), team), out)
    print(f"try:    oxteam predict {shlex.quote(str(out))} {shlex.quote(str(sources.test))}")


def _team_for(
    images: int, team: str | None, processes: int | None, device: str | None
) -> AbstractContextManager["Team | None"]:
    """Scoring stays on this machine unless a team is named: sending an image takes about as long as scoring it."""
    if team:
        return open_team(team, processes, device)
    return local_team(processes, device) if processes or images >= _IMAGES_WORTH_WORKERS else nullcontext()


def _headline(figures: Mapping[str, Any]) -> str:
    return f"accuracy {figures['accuracy']:.4f}, macro-F1 {figures['macro_f1']:.4f} on {figures['images']:,} images"


def _print_outcome(summary: Mapping[str, Any], out: Path) -> None:
    if "folds" in summary:
        for fold in summary["folds"]:
            print(f"fold {fold['fold']}: {_headline(fold)}")
        accuracy, f1 = (f"{summary[key]['mean']:.4f} +/- {summary[key]['std']:.4f}" for key in ("accuracy", "macro_f1"))
        print(f"mean:   accuracy {accuracy}, macro-F1 {f1}")
    else:
        print(f"kept:   epoch {summary['best_epoch']} of {summary['epochs']}")
        print(f"val:    {_headline(summary['val'])}")
    if summary.get("test"):
        print(f"test:   {_headline(summary['test'])}")
    print(f"report: {out / 'report.html'}")
