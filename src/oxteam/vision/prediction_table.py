"""Predictions as the columns of a table, and the notes that go with it."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from oxteam.errors import count
from oxteam.vision.data.images import UnreadableImage
from oxteam.vision.familiarity import LEAST_IMAGES
from oxteam.vision.maps.pictures import open_picture
from oxteam.vision.prediction import Prediction, Predictor

UNSURE, UNFAMILIAR = "unsure", "unfamiliar"
_TIMES_LARGER = 4


def flag_of(prediction: Prediction) -> str:
    return UNFAMILIAR if prediction.unfamiliar else UNSURE if prediction.unsure else ""


class PredictionTable:
    """Without `top`, it has only the label and its confidence. It counts the flags of the rows that it gives."""

    def __init__(self, predictor: Predictor, top: int | None) -> None:
        self._calibration, self._detailed = predictor.calibration, top is not None
        self.top = min(top or 1, len(predictor.config.names))
        self._ranks = range(0 if predictor.config.multi_label else 1, self.top)  # else the first is the label itself
        self._flags: Counter[str] = Counter()

    def header(self) -> list[str]:
        others = (f"{name}_{rank + 1}" for rank in self._ranks for name in ("label", "confidence"))
        return ["label", "confidence", *([*others, "flag"] if self._detailed else [])]

    def cells(self, prediction: Prediction) -> list[str]:
        self._flags[flag := flag_of(prediction)] += 1
        others = (cell for name, p in prediction.top[self._ranks.start :] for cell in (name, f"{p:.4f}"))
        return [prediction.label, f"{prediction.confidence:.4f}", *([*others, flag] if self._detailed else [])]

    def notes(self, noun: str) -> list[str]:
        if not self._calibration.images:
            note = "This run has no calibration, so its confidences are the network's own and none is unfamiliar."
            return [f"{note} Train it again to get one."] if self._detailed else []
        notes = []
        if self._flags[UNSURE] or self._flags[UNFAMILIAR]:
            kinds = {UNSURE: "", UNFAMILIAR: " (like nothing that the model was trained on)"}
            counts = (f"{self._flags[kind]:,} {kind}{gloss}" for kind, gloss in kinds.items() if self._flags[kind])
            where = "See the flag column." if self._detailed else "--top 1 adds a column that says which."
            notes.append(f"Flagged, of {count(self._flags.total(), noun)}: {' and '.join(counts)}. {where}")
        if self._detailed and not self._calibration.familiarity:
            notes.append(f"The run had under {LEAST_IMAGES} validation images, too few to tell what is unfamiliar.")
        return notes


def tiling_hint(files: Iterable[Path], predictor: Predictor) -> list[str]:
    """A note if some pictures are many times the size of those that the model was trained on."""
    usual, large = predictor.calibration.photo_side or predictor.config.image_size, []
    for file in files:
        with suppress(UnreadableImage), open_picture(file) as picture:
            if max(picture.stored_size) >= _TIMES_LARGER * usual:
                large.append(f"{file} is {max(picture.stored_size):,} pixels long")
    if not large:
        return []
    others = f" ({count(len(large) - 1, 'other picture')} too)" if large[1:] else ""
    return [
        f"{large[0]}, many times the training size of {usual:,}{others}, and got one answer for the whole. "
        "If it shows a wider area than a training photograph, "
        f"`oxteam predict --tile {usual} --map DIR` labels each part."
    ]
