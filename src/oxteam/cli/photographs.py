"""train, mask and demo."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from oxteam.cli import options
from oxteam.cli.options import choice, local_team
from oxteam.report.progress import say
from oxteam.vision.recipe import CACHE_MB, Augment, ClassifierRecipe, ClassWeights, Mask, Precision

app = typer.Typer()

_DEFAULT = ClassifierRecipe()

Images = Annotated[Path, Argument(metavar="IMAGES", help="One folder a class, or any folder with --labels.")]
Labels = Annotated[Path | None, Option(metavar="TABLE", help="File names and labels, as CSV, TSV or xlsx.")]
Photos = Annotated[list[Path], Argument(metavar="PATH...", help="Images, or folders of them.")]
SkipBad = Annotated[bool | None, Option("--skip-bad", help="Go on without unreadable images and faulty rows.")]


@app.command()
def train(
    context: typer.Context,
    images: Images,
    out: options.RunOut,
    labels: Labels = None,
    encoding: options.Encoding = None,
    val: Annotated[Path | None, choice("TABLE|DIR", "Validation images.", "15%")] = None,
    test: Annotated[Path | None, Option(metavar="TABLE|DIR", help="Images to score once, at the end.")] = None,
    folds: Annotated[int | None, Option(min=2, metavar="K", help="Cross-validate, in place of one model.")] = None,
    group_column: Annotated[str | None, Option(metavar="C", help="Keep each of its values within one fold.")] = None,
    multi_label: Annotated[
        bool | None, Option("--multi-label", help="A photograph may have several labels, as in A;B, or none.")
    ] = None,
    time: Annotated[
        str | None, Option(metavar="LIMIT", help="Make the best model that this time allows, such as 30m or 8h.")
    ] = None,
    repeat: Annotated[Path | None, Option(metavar="RUN", help="Take the same steps as that timed run did.")] = None,
    model: Annotated[
        str | None, choice("NAME|HUB_ID|RUN", "A timm or Hugging Face model, or an earlier run.", "chosen; or resnet18")
    ] = None,
    pretrained: Annotated[
        bool | None, Option("--pretrained/--no-pretrained", help="Start from published weights.", show_default="yes")
    ] = None,
    weights: Annotated[str | None, Option(metavar="FILE", help="Start from a .safetensors or .pth file.")] = None,
    tune: Annotated[str | None, choice("all|head|last:N", "Which layers learn.", "chosen; or all")] = None,
    mask: Annotated[Mask | None, Option(help="Black out all but vegetation.", show_default="none")] = None,
    image_size: Annotated[int | None, choice("N", "Pixels a side.", "the model's own", min=1)] = None,
    augment: Annotated[
        Augment | None, Option(help="overhead turns and mirrors; upright only mirrors.", show_default="overhead")
    ] = None,
    class_weights: Annotated[
        ClassWeights | None, Option(help="balanced makes rare classes count as much.", show_default="none")
    ] = None,
    epochs: Annotated[int | None, choice("N", "Passes over the images.", "up to 20; 30 for a head", min=1)] = None,
    patience: Annotated[
        int | None, choice("N", "Stop after N epochs with no gain.", "off with --epochs", min=1)
    ] = None,
    max_steps: options.MaxSteps = None,
    batch_size: Annotated[int | None, choice("N", "Images a step.", _DEFAULT.batch_size, min=1)] = None,
    slice_size: Annotated[
        int | None, choice("N", "Images that a worker takes at once.", f"up to {_DEFAULT.slice_size}", min=1)
    ] = None,
    precision: Annotated[
        Precision | None, Option(help="16 bits are faster on a GPU; auto takes what the team has.", show_default="32")
    ] = None,
    lr: Annotated[float | None, choice("X", "Peak learning rate.", "by model")] = None,
    seed: Annotated[int | None, choice("N", "Decides the order and all draws.", _DEFAULT.seed)] = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    skip_bad: SkipBad = None,
    cache_mb: Annotated[int, Option(min=0, metavar="N", help="Resized images that each worker keeps.")] = CACHE_MB,
    sync_every: options.SyncEvery = None,
    compress: options.Compress = None,
    transport: Annotated[str | None, Option(metavar="tls|gloo|nccl", help="gloo and nccl are not encrypted.")] = None,
    team: options.TeamName = None,
    processes: options.Processes = None,
    device: options.Device = None,
) -> None:
    """Train a classifier on a folder of photographs.

    With --time, or with no choice of model or training, oxteam measures the team and chooses what is not given.
    """
    choices = options.given_choices(context, ClassifierRecipe)

    from oxteam.vision.data.sources import Sources
    from oxteam.vision.run_setup import ClassifierOptions, prepare

    sync_config = options.parse_sync_config(sync_every, compress, transport)
    run_options = ClassifierOptions(out, resume, overwrite, max_steps, cache_mb, sync_config, repeat)
    sources = Sources(images, labels, val, test, encoding)
    with options.prepared(lambda: prepare(sources, choices, run_options), out, team, processes, device) as (
        setup,
        chosen,
    ):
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
def demo(out: Annotated[Path | None, choice("RUN", "The run's folder.", "runs/demo")] = None) -> None:
    """Train on handwritten digits with two workers. Downloads nothing."""
    from oxteam.vision.run_setup import ClassifierOptions, prepare

    out = out or options.unused_run_folder("demo")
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
        kept = summary["best_epoch"]
        print(f"kept:   epoch {kept} of {summary['epochs']}" if kept else "kept:   the head on frozen features")
        print(f"val:    {headline(summary['val'])}")
    if summary.get("test"):
        print(f"test:   {headline(summary['test'])}")
    if summary.get("paused"):
        print("paused: --resume goes on")
    print(f"report: {out / 'report.html'}")
