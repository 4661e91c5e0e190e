"""The last stage of a timed run. If time runs out, a random part of a split's images stands for them all."""

import random
from dataclasses import replace
from typing import NamedTuple

import torch

from oxteam.report.progress import Progress
from oxteam.team.team import Team
from oxteam.train.inference import Inference
from oxteam.vision.classifier import Classifier
from oxteam.vision.data.cache import ImageCache
from oxteam.vision.data.dataset import PhotoDataset
from oxteam.vision.data.splits import DataSplits, Split
from oxteam.vision.recipe import ClassifierRecipe
from oxteam.vision.scores import Scorer, Scores
from oxteam.vision.timed import planner
from oxteam.vision.timed.deadline import Deadline

_SHARE_FOR_TEST = 0.8  # at most, so that some time is left to calibrate


class Scored(NamedTuple):
    splits: DataSplits  # without the images that were not reached
    val: Scores
    test: Scores | None
    unscored: dict[str, int]


def random_order(split: Split, seed: int) -> list[int]:
    return random.Random(seed).sample(range(len(split)), len(split))


def score(
    classifier: Classifier, splits: DataSplits, recipe: ClassifierRecipe, team: Team, deadline: Deadline
) -> Scored:
    paths, config = [*splits.test.paths, *splits.val.paths], classifier.config
    dataset = PhotoDataset(ImageCache(paths, config.image_size, 0, config.scale), range(len(paths)))
    scores, kept, unscored = {}, {}, {}
    with (
        Progress() as progress,
        Inference(
            Scorer(classifier), dataset, planner.SCORING_SLICE, team, progress, str(recipe.precision)
        ) as inference,
    ):
        for name, split, first in (("test", splits.test, 0), ("val", splits.val, len(splits.test))):
            if not split:
                continue
            rows = random_order(split, recipe.seed)
            seconds = deadline.left * (_SHARE_FOR_TEST if name == "test" else 1)
            # Cross-validation needs an answer for every image.
            fewest = len(rows) if name == "test" and recipe.folds else planner.FEWEST_SCORED
            logits, features = inference.outputs([first + row for row in rows], f"scoring {name}", seconds, fewest)
            done, order = torch.tensor(rows[: len(logits)]).sort()
            scores[name], kept[name] = Scores(logits[order], features[order]), split.select(done.tolist())
            if len(done) < len(split):
                unscored[name] = len(split) - len(done)
                progress.note(
                    f"Time ran out, so the {name} figures are of {len(done):,} images, drawn at random from "
                    f"{len(split):,}. `oxteam evaluate` scores them all."
                )
    scored = replace(splits, val=kept["val"], test=kept.get("test", splits.test))
    return Scored(scored, scores["val"], scores.get("test"), unscored)
