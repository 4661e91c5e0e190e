"""What the validation images say about a model's answers: how far to trust its probabilities, and when not to."""

import hashlib
import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F

from oxteam import storage
from oxteam.report.progress import say
from oxteam.train.checkpoint.run_folder import MODEL
from oxteam.vision.data.images import UnreadableImage
from oxteam.vision.familiarity import Familiarity
from oxteam.vision.maps.pictures import open_picture
from oxteam.vision.metrics import right_answers
from oxteam.vision.run_setup import CALIBRATION
from oxteam.vision.saved_classes import saved_classes
from oxteam.vision.scores import Scores

CALIBRATION_VERSION = 1
_MOST_LOG_TEMPERATURE = math.log(100)
_MISTAKES_FLAGGED = 0.75
_LEAST_THRESHOLD, _MOST_THRESHOLD = 0.5, 0.9


@dataclass(frozen=True)
class Calibration:
    """Temperature scaling (Guo et al., 2017). Dividing every logit by one positive number never changes an answer."""

    multi_label: bool = False
    temperature: float = 1.0
    unsure_below: float = _LEAST_THRESHOLD
    images: int = 0  # that it was fitted on
    familiarity: Familiarity | None = None
    photo_side: int | None = None  # the usual size of the photographs, in their own pixels

    @classmethod
    def fit(cls, val: Scores, targets: torch.Tensor | Sequence[Any], paths: Sequence[Path] = ()) -> Self:
        """`targets` are class numbers, or for a multi-label model an (images, classes) matrix of 0 and 1."""
        targets = torch.as_tensor(targets).cpu()
        logits, multi_label = val.logits.detach().cpu().double(), targets.ndim == 2
        if not len(logits) or not logits.isfinite().all():
            return cls(multi_label)
        temperature = _temperature(logits, targets)
        confidence = cls(multi_label, temperature).confidence(logits)
        wrong = ~right_answers(logits, targets)
        familiarity = Familiarity.fit(val.features, targets)
        return cls(
            multi_label, temperature, _unsure_below(confidence, wrong), len(logits), familiarity, _photo_side(paths)
        )

    def logits(self, logits: torch.Tensor) -> torch.Tensor:
        return logits / self.temperature

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        """From the model's own logits, not from those of `self.logits`."""
        return self.logits(logits).sigmoid() if self.multi_label else self.logits(logits).softmax(1)

    def confidence(self, logits: torch.Tensor) -> torch.Tensor:
        """The probability of each whole answer: for a multi-label model, that no label is wrong or missing."""
        probabilities = self.probabilities(logits)
        return torch.maximum(probabilities, 1 - probabilities).prod(1) if self.multi_label else probabilities.amax(1)

    def describe(self) -> dict[str, Any]:
        return {
            "images": self.images,
            "temperature": self.temperature,
            "unsure_below": self.unsure_below,
            "unfamiliar_below": self.familiarity and self.familiarity.least_similarity,
            "photo_side": self.photo_side,
        }

    def save(self, run: Path) -> None:
        """Call after the model is saved: the file names the weights that it belongs to."""
        header = {"version": CALIBRATION_VERSION, "weights": _weights_digest(run), **self.describe()}
        tensors = {"references": self.familiarity.references} if self.familiarity else {}
        storage.write_tensors(run / CALIBRATION, tensors, header)

    @classmethod
    def load(cls, run: Path) -> Self:
        """A run without a calibration of its own weights keeps its probabilities as they are."""
        multi_label = saved_classes(run).multi_label
        if not (run / CALIBRATION).exists():
            return cls(multi_label)
        tensors, header = storage.read_tensors(run / CALIBRATION, CALIBRATION_VERSION)
        if header.get("weights") != _weights_digest(run):
            say(
                f"{run / CALIBRATION} belongs to other weights than {MODEL}, so the probabilities are not calibrated. "
                "If training was interrupted, finish it with --resume."
            )
            return cls(multi_label)
        try:
            familiarity = Familiarity(tensors["references"], header["unfamiliar_below"]) if tensors else None
            fitted = header["temperature"], header["unsure_below"], header["images"]
            return cls(multi_label, *fitted, familiarity, header.get("photo_side"))
        except KeyError as error:
            raise storage.damaged(run / CALIBRATION, error) from error


def _temperature(logits: torch.Tensor, targets: torch.Tensor) -> float:
    """Minimises the log loss, by bisection on its slope.

    The targets allow for one more mistake than was seen, as in Platt scaling. Without that, a model that gets every
    validation image right would be driven to certainty. A weak prior keeps a handful of images from moving it far.
    """
    doubt = 1 / (targets.numel() + 2)
    if targets.ndim == 2:
        wanted = torch.where(targets > 0.5, 1 - doubt, doubt)
    else:
        classes = logits.shape[1]
        wanted = torch.where(F.one_hot(targets, classes).bool(), 1 - doubt, doubt / max(classes - 1, 1))
        logits = logits - logits.mean(1, keepdim=True)
    low, high = -_MOST_LOG_TEMPERATURE, _MOST_LOG_TEMPERATURE
    for _ in range(30):
        log_temperature = (low + high) / 2
        scaled = logits / math.exp(log_temperature)
        probabilities = scaled.sigmoid() if targets.ndim == 2 else scaled.softmax(1)
        slope = float(((wanted - probabilities) * scaled).sum()) + log_temperature / 4
        low, high = (low, log_temperature) if slope > 0 else (log_temperature, high)
    return math.exp((low + high) / 2)


def _unsure_below(confidence: torch.Tensor, wrong: torch.Tensor) -> float:
    """Three in four of the mistakes lie below it. With no mistakes, it is the least confidence that was seen."""
    if wrong.any():
        threshold = float(confidence[wrong].quantile(_MISTAKES_FLAGGED, interpolation="higher")) + 1e-4
    else:
        threshold = float(confidence.min()) - 1e-4
    return min(max(threshold, _LEAST_THRESHOLD), _MOST_THRESHOLD)


def _photo_side(paths: Sequence[Path]) -> int | None:
    """The side of a square with the area of the median photograph, from the headers of a few."""
    areas = []
    for path in paths[:: max(1, len(paths) // 50)]:
        with suppress(UnreadableImage), open_picture(path) as picture:
            areas.append(math.prod(picture.stored_size))
    return round(math.sqrt(statistics.median_low(areas))) if areas else None


def _weights_digest(run: Path) -> str:
    """Of the tensors alone: safetensors writes the header's entries in no fixed order."""
    with (run / MODEL).open("rb") as file:
        file.seek(8 + int.from_bytes(file.read(8), "little"))
        return hashlib.file_digest(file, "sha256").hexdigest()
