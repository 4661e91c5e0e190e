"""train, mask and demo."""

import itertools
import math
import shlex
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from oxteam.cli.options import (
    Compress,
    Device,
    Encoding,
    Processes,
    SyncEvery,
    TeamName,
    local_team,
    open_team,
    parse_sync_config,
)
from oxteam.errors import UserError
from oxteam.report.progress import say
from oxteam.vision.recipe import CACHE_MB, Augment, ClassifierRecipe, ClassWeights, Mask, Tune

app = typer.Typer()

Images = Annotated[Path, Argument(metavar="IMAGES", help="One folder a class, or any folder with --labels.")]
Labels = Annotated[Path | None, Option(metavar="TABLE", help="File names and labels, as CSV, TSV or xlsx.")]
Photos = Annotated[list[Path], Argument(metavar="PATH...", help="Images, or folders of them.")]
SkipBad = Annotated[bool | None, Option("--skip-bad", help="Go on without unreadable images and faulty rows.")]


def _number(text: str, default: object) -> Any:
    return Option(min=1, metavar="N", help=text, show_default=str(default))


@app.command()
def train(
    context: typer.Context,
    images: Images,
    out: Annotated[Path, Option(metavar="RUN", help="The folder for the model, its report and its checkpoint.")],
    labels: Labels = None,
    encoding: Encoding = None,
    val: Annotated[Path | None, Option(metavar="TABLE|DIR", help="Validation images.", show_default="15%")] = None,
    test: Annotated[Path | None, Option(metavar="TABLE|DIR", help="Images to score once, at the end.")] = None,
    folds: Annotated[int | None, Option(min=2, metavar="K", help="Cross-validate, in place of one model.")] = None,
    group_column: Annotated[str | None, Option(metavar="C", help="Keep each of its values within one fold.")] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="Any timm model.", show_default=ClassifierRecipe.model)
    ] = None,
    pretrained: Annotated[
        bool | None, Option("--pretrained/--no-pretrained", help="Start from published weights.", show_default="yes")
    ] = None,
    weights: Annotated[str | None, Option(metavar="FILE", help="Start from a .safetensors or .pth file.")] = None,
    tune: Annotated[Tune | None, Option(help="Which layers learn.", show_default="all")] = None,
    mask: Annotated[Mask | None, Option(help="Black out all but vegetation.", show_default="none")] = None,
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
    batch_size: Annotated[int | None, _number("Images a step.", ClassifierRecipe.batch_size)] = None,
    slice_size: Annotated[
        int | None, _number("Images that a worker takes at once.", ClassifierRecipe.slice_size)
    ] = None,
    lr: Annotated[float | None, Option(metavar="X", help="Peak learning rate.", show_default="by model")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Decides the order and all draws.", show_default="0")] = None,
    resume: Annotated[bool, Option("--resume", help="Carry on from the run's checkpoint.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Discard a run that is already in --out.")] = False,
    skip_bad: SkipBad = None,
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
    choices = {
        field.name: value for field in fields(ClassifierRecipe) if (value := context.params[field.name]) is not None
    }

    from oxteam.vision.data.sources import Sources
    from oxteam.vision.run_setup import ClassifierOptions, prepare

    options = ClassifierOptions(
        out, resume, overwrite, max_steps, cache_mb, parse_sync_config(sync_every, compress, transport)
    )
    setup = prepare(Sources(images, labels, val, test, encoding), choices, options)
    with open_team(team, processes, device) as chosen:
        from oxteam.vision import training

        _print_outcome(training.train(setup, chosen), out)


@app.command()
def mask(
    paths: Photos,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the pictures.")],
    method: Annotated[Mask, Option("--mask", "--method", help="As for `oxteam train`.")] = Mask.exg,
    limit: Annotated[int, Option(min=1, metavar="N", help="Of more photographs, show N spread evenly.")] = 24,
) -> None:
    """Write before-and-after pictures of a vegetation mask, to judge it before training with it."""
    from oxteam.vision.data.folders import expand

    files = expand(paths)
    if len(files) > limit:
        say(f"Showing {limit:,} of {len(files):,} photographs; --limit sets how many.")
        files = [files[at * len(files) // limit] for at in range(limit)]
    from oxteam.vision import mask_pictures

    for picture, kept in mask_pictures.write(files, method, out):
        print(f"{picture}: {kept:.0%} kept")


@app.command()
def demo(
    out: Annotated[Path | None, Option(metavar="RUN", help="The run's folder.", show_default="runs/demo")] = None,
) -> None:
    """Train on handwritten digits with two workers. Downloads nothing."""
    from oxteam.vision.run_setup import ClassifierOptions, prepare

    names = itertools.chain(["demo"], (f"demo-{number}" for number in itertools.count(2)))
    out = out or next(Path("runs", name) for name in names if not Path("runs", name).exists())
    with local_team(2, None) as team:
        from oxteam.vision import training
        from oxteam.vision.data import digits

        sources = digits.write_digits(out / "digits")
        _print_outcome(training.train(prepare(sources, digits.CHOICES, ClassifierOptions(out)), team), out)
    print(f"try:    oxteam predict {shlex.quote(str(out))} {shlex.quote(str(sources.test))}")


def headline(figures: Mapping[str, Any]) -> str:
    return f"accuracy {figures['accuracy']:.4f}, macro-F1 {figures['macro_f1']:.4f} on {figures['images']:,} images"


def _print_outcome(summary: Mapping[str, Any], out: Path) -> None:
    if "folds" in summary:
        for fold in summary["folds"]:
            print(f"fold {fold['fold']}: {headline(fold)}")
        accuracy, f1 = (f"{summary[key]['mean']:.4f} +/- {summary[key]['std']:.4f}" for key in ("accuracy", "macro_f1"))
        print(f"mean:   accuracy {accuracy}, macro-F1 {f1}")
    else:
        print(f"kept:   epoch {summary['best_epoch']} of {summary['epochs']}")
        print(f"val:    {headline(summary['val'])}")
    if summary.get("test"):
        print(f"test:   {headline(summary['test'])}")
    print(f"report: {out / 'report.html'}")
