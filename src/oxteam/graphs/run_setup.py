"""Checks `tracks train`'s flags against the run's folder and the data. It needs no torch, so mistakes show at once."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from oxteam import storage
from oxteam.errors import UserError, count, some
from oxteam.graphs import sources
from oxteam.graphs.events import Event, Graph
from oxteam.graphs.recipe import FINDER, TrackingRecipe
from oxteam.report.progress import say
from oxteam.train.checkpoint import run_folder
from oxteam.train.checkpoint.run_folder import CHECKPOINT, EVENTS, FROZEN, MODEL, PREVIOUS, REPORT, RESULT, STEPS

_RECIPE, _RECIPE_VERSION = "tracks.json", 1
_RUN_FILES = (CHECKPOINT, PREVIOUS, STEPS, MODEL, FINDER, RESULT, REPORT)
_HELD_OUT = 0.125


@dataclass(frozen=True)
class TrackingOptions:
    out: Path
    resume: bool = False
    overwrite: bool = False
    max_steps: int | None = None
    recompute: bool | None = None

    def check_folder(self) -> None:
        run_folder.check_usable(self.out, _RUN_FILES, self.resume, self.overwrite, (self.out / CHECKPOINT).exists())


@dataclass(frozen=True)
class TrackingSetup:
    options: TrackingOptions
    recipe: TrackingRecipe
    events: list[Event]
    training: list[Graph]
    validation: list[Graph]
    held_out: list[Event]  # empty where the validation graphs are only some sectors of an event

    def prepare_folder(self) -> None:
        """Call with the folder locked: another run may have used it since it was checked."""
        self.options.check_folder()
        if self.options.overwrite:
            run_folder.discard(
                self.options.out, [*_RUN_FILES, *run_folder.files_like(self.options.out, EVENTS, FROZEN)]
            )
        content = {"version": _RECIPE_VERSION, "recipe": asdict(self.recipe), "data": self.fingerprint()}
        storage.write_json(self.options.out / _RECIPE, content)

    @property
    def training_events(self) -> list[Event]:
        return [event for event in self.events if all(event is not other for other in self.held_out)]

    def fingerprint(self) -> str:
        digest = hashlib.blake2b(digest_size=16)
        for graph in (*self.training, *self.validation):
            digest.update(b"".join(part.tobytes() for part in vars(graph).values()))
        return digest.hexdigest()


def prepare(
    data: Sequence[Path],
    val: Sequence[Path],
    choices: Mapping[str, Any],
    options: TrackingOptions,
    encoding: str | None = None,
) -> TrackingSetup:
    """`choices` are the fields of the recipe that the user set."""
    out = options.out
    options.check_folder()
    saved = None
    if options.resume and (out / CHECKPOINT).exists():
        saved = storage.read_json(out / _RECIPE, _RECIPE_VERSION)
        saved["recipe"].setdefault("augment", False)  # as in the release that had no such choice
        run_folder.require_same_flags(out, saved["recipe"], choices, free=("epochs",))
    recipe = TrackingRecipe(**(saved["recipe"] if saved else {}) | dict(choices))

    val_files = sources.find(val)
    named = {file.resolve() for file in val_files}  # so that DATA may be a folder that holds them too
    files = [file for file in sources.find(data) if file.resolve() not in named]
    events = sources.read([*files, *val_files], recipe, encoding)
    if without_truth := [event.path for event in events if event.whole.truth is None]:
        raise UserError(
            f"There is no truth for {some(without_truth, 3)}. Training needs NAME-truth.csv, or y in a graph file."
        )
    if without_edges := [event.name for event in events if not event.whole.edges]:
        say(f"Leaving out {count(len(without_edges), 'file')} with no edges: {some(without_edges)}.")
    usable = [event for event in events[: len(files)] if event.whole.edges]
    given = [event for event in events[len(files) :] if event.whole.edges]
    if not usable:
        raise UserError("There are no edges to train on. Give other data, or raise --phi-slope and --z0.")
    setup = TrackingSetup(options, recipe, events, *_divide(usable, given if val else None))
    if saved and saved["data"] != setup.fingerprint():
        raise UserError(f"Cannot resume {out}: its graphs were not these. Give the same data, or another --out.")
    return setup


def _divide(events: list[Event], held_out: list[Event] | None) -> tuple[list[Graph], list[Graph], list[Event]]:
    """Unless told which, hold out the last events whole; of a single event, the last sectors."""

    def graphs(of: list[Event]) -> list[Graph]:
        return [graph for event in of for graph in event.graphs]

    def first_held(total: int) -> int:
        return max(1, total - max(1, round(_HELD_OUT * total)))

    if held_out is None:
        collisions = sorted({event.collision for event in events})
        if len(collisions) == 1:
            sectors = graphs(events)
            return sectors[: first_held(len(sectors))], sectors[first_held(len(sectors)) :], []
        held = set(collisions[first_held(len(collisions)) :])
        events, held_out = ([event for event in events if (event.collision in held) == side] for side in (False, True))
    return graphs(events), graphs(held_out), held_out
