"""`oxteam.vision.load`: a trained model, for notebooks and scripts."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from oxteam.errors import UserError, count, require_positive, some
from oxteam.report.progress import say
from oxteam.team.team import Team
from oxteam.vision.data import images, scale
from oxteam.vision.data.folders import expand
from oxteam.vision.prediction import Prediction, Predictor
from oxteam.vision.prediction_table import tiling_hint


class Model:
    """The classifier of photographs that a run holds."""

    def __init__(self, run: Path, device: str | None = None) -> None:
        self.run, self._predictor = run, Predictor(run, device)

    @property
    def classes(self) -> list[str]:
        return list(self._predictor.config.names)

    def predict(self, paths_or_images: Any, top: int | None = 3, *, team: Team | str | None = None) -> list[Prediction]:
        """An answer for each image, in order, with its `top` likeliest classes, or with None all of them.

        Give a path, a folder, a PIL image or an array of (height, width, 3) in RGB; or several, in any mixture.
        """
        require_positive(top=top)
        if isinstance(team, str):
            with Team.connect(team) as named:
                return self.predict(paths_or_images, top, team=named)
        if team is not None and not isinstance(team, Team):
            raise UserError(f"team must be a Team or a team's name, not {team!r}.")
        top = top or len(self.classes)
        given, config = list(_each_image(paths_or_images)), self._predictor.config
        paths = [each for each in given if isinstance(each, Path)]
        others = [each for each in given if not isinstance(each, Path)]
        for note in scale.warnings_for(others, config.scale):
            say(note)
        resized = (images.from_memory(each, config.image_size, config.scale) for each in others)
        of_others = iter(list(self._predictor.of_pixels(resized, top, team)))
        of_paths = iter(self._predictor.of_files(paths, top, team) if paths else [])
        for note in tiling_hint(paths, self._predictor):
            say(note)
        return [next(of_paths if isinstance(each, Path) else of_others) for each in given]

    def __repr__(self) -> str:
        config = self._predictor.config
        fitted_on = self._predictor.calibration.images
        calibrated = f"calibrated on {count(fitted_on, 'image')}" if fitted_on else "not calibrated"
        kind = "labels" if config.multi_label else "classes"
        return (
            f"<Model {self.run}: {config.architecture} at {config.image_size} px, "
            f"{calibrated}; {len(config.names):,} {kind}: {some(config.names, 10)}>"
        )


def load(run: str | os.PathLike[str], device: str | None = None) -> Model:
    """The model in the folder `run`. It computes on `device`, by default the best that this machine has."""
    if not isinstance(run, str | os.PathLike):
        raise UserError(f"load takes the path of a run's folder, not {type(run).__name__}.")
    return Model(Path(run).expanduser(), device)


def _each_image(given: Any) -> Iterator[Any]:
    """Paths of files, PIL images and arrays."""
    if isinstance(given, torch.Tensor):
        given = given.numpy(force=True)
    is_numbers = isinstance(given, np.ndarray) and given.dtype.kind not in "OU"
    if isinstance(given, str | os.PathLike):
        if given == "":  # which Path would take for the current folder
            raise UserError("An image's path is empty. Check the paths.")
        yield from expand([Path(given).expanduser()], notes := list[str]())
        for note in notes:
            say(note)
    elif isinstance(given, Image.Image) or (is_numbers and given.ndim != 4):
        yield given
    elif isinstance(given, Iterable) and not isinstance(given, bytes | bytearray) and not hasattr(given, "read"):
        for each in given:
            yield from _each_image(each)
    else:
        raise UserError(f"Cannot predict from {type(given).__name__}. Give paths, folders, PIL images or NumPy arrays.")
