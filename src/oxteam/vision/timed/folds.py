"""Cross-validation within a time: each fold is a timed run of its own, with an equal share of what is left."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Any

import torch

from oxteam.team.team import Team
from oxteam.vision.data.splits import DataSplits, stratify
from oxteam.vision.folds import CrossValidation
from oxteam.vision.run_setup import ClassifierSetup
from oxteam.vision.timed.deadline import Deadline
from oxteam.vision.timed.trainer import TimedTrainer


def cross_validate(setup: ClassifierSetup, team: Team, deadline: Deadline) -> dict[str, Any]:
    folds = CrossValidation(setup, team)

    def train(splits: DataSplits, folds_left: int) -> torch.Tensor:
        share = Deadline(deadline.left / folds_left, started := monotonic(), reserved=0)
        train, val = stratify(splits.train, folds.setup.recipe.seed)  # the held-out images choose nothing
        with TemporaryDirectory(dir=setup.options.out) as folder:
            options = replace(setup.options, out=Path(folder), resume=False, max_steps=None)
            own = replace(folds.setup, options=options, splits=replace(splits, train=train, val=val))
            trainer = TimedTrainer(own, team, share)
            test = trainer.run().test
        deadline.started += share.started - started  # downloads
        # What the first fold chose holds for the rest, or their scores would be of different recipes.
        folds.setup = replace(folds.setup, recipe=trainer.recipe, undecided=frozenset())
        folds.setup.write_recipe(trainer.recipe, undecided=())
        assert test is not None
        return test.logits

    return folds.run_in_turn(train)
