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
from oxteam.errors import UserError
from oxteam.vision.recipe import Augment, ClassWeights, Recipe, Tune

if TYPE_CHECKING:
    from oxteam.team.team import Team

app = typer.Typer()

_IMAGES_WORTH_WORKERS = 1000  # fewer are scored before workers would have started

RunFolder = Annotated[Path, Argument(metavar="RUN", help="The --out folder of `oxteam train`.")]
Images = Annotated[Path, Argument(metavar="IMAGES", help="One folder a class, or any folder with --labels.")]
Labels = Annotated[Path | None, Option(metavar="TABLE", help="A CSV of file names and labels.")]
Processes = Annotated[int | None, Option(min=1, metavar="N", help="Workers on this machine.", show_default="measured")]
Device = Annotated[str | None, Option(metavar="D", help="cpu, cuda, cuda:1 or mps.", show_default="the best")]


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
    cache_mb: Annotated[int, Option(min=0, metavar="N", help="Resized images that each worker keeps.")] = 256,
    processes: Processes = None,
    device: Device = None,
) -> None:
    """Train a classifier on a folder of photographs."""
    if lr is not None and not 0 < lr < math.inf:
        raise UserError(f"--lr must be a number above 0, not {lr}.")
    choices = {field.name: value for field in fields(Recipe) if (value := context.params[field.name]) is not None}

    from oxteam.vision.catalog import Sources
    from oxteam.vision.request import Request, prepare

    plan = prepare(Sources(images, labels, val, test), choices, Request(out, resume, overwrite, max_steps, cache_mb))
    with _start_team(processes, device) as team:
        from oxteam.vision import training

        _print_outcome(training.train(plan, team), out)


@app.command()
def evaluate(
    run: RunFolder,
    images: Images,
    labels: Labels = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    processes: Processes = None,
    device: Device = None,
) -> None:
    """Score a trained model on labelled photographs."""
    from oxteam.vision.catalog import reader

    found = reader(images)(labels)
    with _team_for(len(found.labels), processes, device) as team:
        from oxteam.vision import prediction

        figures = prediction.evaluate(run, found, team, device)
    if as_json:
        print(json.dumps(figures))
        return
    print(_headline(figures))
    width = max(len("class"), *(len(row["name"]) for row in figures["classes"]))
    print(f"\n{'class':{width}}  images  precision  recall     F1")
    for row in figures["classes"]:
        print(
            f"{row['name']:{width}}  {row['images']:6}  {row['precision']:9.3f}  {row['recall']:6.3f}  {row['f1']:.3f}"
        )


@app.command()
def predict(
    run: RunFolder,
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Images, or folders of them.")],
    out: Annotated[Path | None, Option(metavar="FILE", help="Write the CSV here.", show_default="print it")] = None,
    processes: Processes = None,
    device: Device = None,
) -> None:
    """Label photographs. Gives CSV: file,label,confidence."""
    from oxteam.tables import csv_text
    from oxteam.vision.folders import expand

    files = expand(paths)
    if out is not None and out.is_dir():
        raise UserError(f"--out {out} is a folder. Give a file name, such as {out / 'predictions.csv'}.")
    with _team_for(len(files), processes, device) as team:
        from oxteam.vision import prediction

        answers = prediction.predict(run, files, team, device)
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
    with _start_team(2, None) as team:
        from oxteam.vision import digits, training

        sources = digits.write_digits(out / "digits")
        _print_outcome(training.train(prepare(sources, digits.CHOICES, Request(out)), team), out)
    print(f"try:    oxteam predict {shlex.quote(str(out))} {shlex.quote(str(sources.test))}")


def _start_team(processes: int | None, device: str | None) -> "Team":
    """Call this before importing torch: the workers then import it at the same time."""
    from oxteam.team.team import Team
    from oxteam.train import TRAINER_IMPORTS

    team = Team.local(processes, device=device)
    team._cluster.preload([*TRAINER_IMPORTS, "oxteam.vision.head", "oxteam.vision.dataset"])
    return team


def _team_for(images: int, processes: int | None, device: str | None) -> AbstractContextManager["Team | None"]:
    return _start_team(processes, device) if processes or images >= _IMAGES_WORTH_WORKERS else nullcontext()


def _headline(figures: Mapping[str, Any]) -> str:
    return f"accuracy {figures['accuracy']:.4f}, macro-F1 {figures['macro_f1']:.4f} on {figures['images']:,} images"


def _print_outcome(summary: Mapping[str, Any], out: Path) -> None:
    print(f"kept:   epoch {summary['best_epoch']} of {summary['epochs']}")
    print(f"val:    {_headline(summary['val'])}")
    if summary["test"]:
        print(f"test:   {_headline(summary['test'])}")
    print(f"report: {out / 'report.html'}")
