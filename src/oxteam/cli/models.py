"""What is done with a trained model: evaluate, predict and export."""

import json
import sys
from collections.abc import Iterable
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
    from oxteam.vision.maps.weed_map import PictureMap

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
    from oxteam.vision.saved_classes import saved_classes

    classes, sources = saved_classes(run), Sources(images, labels, encoding=encoding)
    labelled = for_scoring(sources, bool(skip_bad), classes.multi_label, [*classes.labels, *classes.names])
    found = labelled.parts[Part.test]
    for note in labelled.notes:
        say(note)
    with _team_for(len(found.labels), team, processes, device) as chosen:
        from oxteam.vision import metrics, prediction

        figures = prediction.evaluate(run, found, chosen, device)
    if as_json:
        print(json.dumps(figures))
        return
    print(headline(figures))
    print()
    scored = figures["classes"]
    rows = [(each["name"], each["images"], *metrics.class_cells(each).values()) for each in scored]
    print_table(("class", "images", *metrics.class_cells(scored[0])), rows)


@app.command()
def predict(
    run: RunFolder,
    paths: Photos,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write the CSV here.", show_default="print it")] = None,
    top: Annotated[
        int | None, Option(min=1, metavar="K", help="Give the K likeliest classes, and flag doubtful answers.")
    ] = None,
    tile: Annotated[int | None, Option(metavar="PIXELS", help="Cut each picture into tiles, and label those.")] = None,
    map_folder: Annotated[
        Path | None, Option("--map", metavar="DIR", help="Write each picture's tiles here, as a table and an overlay.")
    ] = None,
    skip_bad: SkipBad = None,
    team: TeamName = None,
    processes: Processes = None,
    device: Device = None,
) -> None:
    """Label photographs. Gives CSV: file,label,confidence. With --tile or --map, label the parts of large pictures."""
    from oxteam.tables import csv_text
    from oxteam.vision.data import problems, sources
    from oxteam.vision.saved_classes import saved_classes

    _refuse_a_folder(out, "predictions.csv")
    saved_classes(run)  # a wrong run is refused before thousands of images are read
    if tile is not None or map_folder is not None:
        from oxteam.vision.maps.files import for_mapping

        files = for_mapping(paths, tile, map_folder, bool(skip_bad))
        with _team_for(0, team, processes, device) as chosen:
            from oxteam.vision.maps.weed_map import Mapper
            from oxteam.vision.prediction import Predictor

            mapper = Mapper(Predictor(run, device), tile, top, map_folder, chosen)
            _give_maps(mapper.header, mapper.maps(files, bool(skip_bad)), out, map_folder is not None)
        notes = mapper.table.notes("tile")
    else:
        passed_over: list[str] = []
        files, skipped = sources.for_predicting(paths, bool(skip_bad), passed_over)
        for note in [*passed_over, *([problems.skipping(skipped)] if skipped else [])]:
            say(note)
        with _team_for(len(files), team, processes, device) as chosen:
            from oxteam.vision.prediction import Predictor
            from oxteam.vision.prediction_table import PredictionTable, tiling_hint

            predictor = Predictor(run, device)
            table = PredictionTable(predictor, top)
            answers = predictor.of_files(files, table.top, chosen)
        rows = ((str(file), *table.cells(answer)) for file, answer in zip(files, answers, strict=True))
        _give([csv_text([("file", *table.header()), *rows])], out)
        notes = [*table.notes("photograph"), *tiling_hint(files, predictor)]
    for note in notes:
        say(note)


@app.command()
def export(run: RunFolder, out: Annotated[Path, Option(metavar="FILE", help="Such as model.onnx.")]) -> None:
    """Write a model as one ONNX file, with its class names and preprocessing."""
    _refuse_a_folder(out, "model.onnx")
    from oxteam.vision.export import export

    export(run, out)
    print(out)


def _give(texts: Iterable[str], out: Path | None) -> None:
    """Each text is written as it comes, so that only one is in memory."""
    if out is None:
        for text in texts:
            sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
        sys.stdout.buffer.flush()  # before the notes that follow it
        return
    with storage.replacing(out) as draft, draft.open("wb") as file:
        file.writelines(text.encode(errors="backslashreplace") for text in texts)


def _give_maps(header: str, maps: Iterable["PictureMap"], out: Path | None, has_folder: bool) -> None:
    """The tiles; but if a folder has those and no --out asks for them, each label's share of each picture."""
    from oxteam.tables import csv_text

    if has_folder and out is None:
        header = csv_text([("file", "label", "tiles", "share")])
        texts = (csv_text(found.summary()) for found in maps)
    else:
        texts = ("".join(found.lines) for found in maps)
    _give((text if at else header + text for at, text in enumerate(texts)), out)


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
