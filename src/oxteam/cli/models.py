"""What is done with a trained model: evaluate, predict and export."""

import json
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from oxteam import storage
from oxteam.cli.options import AsJson, Device, Encoding, Processes, TeamName, local_team, open_team, print_table
from oxteam.cli.photographs import Images, Labels, Photos, SkipBad, headline
from oxteam.errors import UserError
from oxteam.report.progress import say

if TYPE_CHECKING:
    from oxteam.team.team import Team

app = typer.Typer()

_IMAGES_WORTH_WORKERS = 1000  # fewer are scored before workers would have started

RunFolder = Annotated[Path, Argument(metavar="RUN", help="The --out folder of `oxteam train`.")]


@app.command()
def evaluate(
    run: RunFolder,
    images: Images,
    labels: Labels = None,
    encoding: Encoding = None,
    as_json: AsJson = False,
    skip_bad: SkipBad = None,
    team: TeamName = None,
    processes: Processes = None,
    device: Device = None,
) -> None:
    """Score a trained model on labelled photographs."""
    from oxteam.vision.data.sources import Part, Sources, for_scoring

    labelled = for_scoring(Sources(images, labels, encoding=encoding), bool(skip_bad))
    found = labelled.parts[Part.test]
    for note in labelled.notes:
        say(note)
    with _team_for(len(found.labels), team, processes, device) as chosen:
        from oxteam.vision import prediction

        figures = prediction.evaluate(run, found, chosen, device)
    if as_json:
        print(json.dumps(figures))
        return
    print(headline(figures))
    print()
    scores = "precision", "recall", "f1"
    rows = [(each["name"], each["images"], *(f"{each[key]:.3f}" for key in scores)) for each in figures["classes"]]
    print_table(("class", "images", "precision", "recall", "F1"), rows)


@app.command()
def predict(
    run: RunFolder,
    paths: Photos,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write the CSV here.", show_default="print it")] = None,
    skip_bad: SkipBad = None,
    team: TeamName = None,
    processes: Processes = None,
    device: Device = None,
) -> None:
    """Label photographs. Gives CSV: file,label,confidence."""
    from oxteam.tables import csv_text
    from oxteam.vision.data import problems, sources

    _refuse_a_folder(out, "predictions.csv")
    files, skipped = sources.for_predicting(paths, bool(skip_bad))
    if skipped:
        say(problems.skipping(skipped))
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
def export(run: RunFolder, out: Annotated[Path, Option(metavar="FILE", help="Such as model.onnx.")]) -> None:
    """Write a model as one ONNX file, with its class names and preprocessing."""
    _refuse_a_folder(out, "model.onnx")
    from oxteam.vision.export import export

    export(run, out)
    print(out)


def _refuse_a_folder(out: Path | None, usual_name: str) -> None:
    if out is not None and out.is_dir():
        raise UserError(f"--out {out} is a folder. Give a file name, such as {out / usual_name}.")


def _team_for(
    images: int, team: str | None, processes: int | None, device: str | None
) -> AbstractContextManager["Team | None"]:
    """Scoring stays on this machine unless a team is named: sending an image takes about as long as scoring it."""
    if team:
        return open_team(team, processes, device)
    return local_team(processes, device) if processes or images >= _IMAGES_WORTH_WORKERS else nullcontext()
