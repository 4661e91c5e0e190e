"""Training a classifier on the data splits: all of its layers, its last blocks, or its head alone."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

from oxteam.report.progress import Progress, say
from oxteam.team.system.limits import time_limit
from oxteam.team.team import Team
from oxteam.train.callbacks import EarlyStopping, Run
from oxteam.train.core.precision import FULL
from oxteam.train.fit import fit
from oxteam.train.inference import infer
from oxteam.train.result import Result
from oxteam.vision import backbones, linear_probe, metrics, optimization
from oxteam.vision.classifier import Classifier
from oxteam.vision.data.cache import ImageCache
from oxteam.vision.data.dataset import PhotoDataset
from oxteam.vision.data.splits import DataSplits
from oxteam.vision.feature_cache import FeatureCache
from oxteam.vision.outcome import Outcome
from oxteam.vision.recipe import ClassifierRecipe, Tune
from oxteam.vision.run_setup import ClassifierOptions
from oxteam.vision.scores import Scorer, Scores

_EPOCHS, _EPOCHS_OF_HEAD = 20, 30
_RECENT_STEPS, _REPORT_SECONDS = 20, 5


class KeepBest(EarlyStopping):
    def __init__(self, patience: int | None, on_best: Callable[[], None]) -> None:
        super().__init__("val_accuracy", patience=patience)
        self._on_best = on_best

    def on_epoch(self, run: Run) -> None:
        super().on_epoch(run)
        if self.best_epoch == run.epoch:
            self._on_best()


@dataclass
class FineTuner:
    classifier: Classifier
    splits: DataSplits
    recipe: ClassifierRecipe
    options: ClassifierOptions
    team: Team
    _shown: bool = True

    def fit_with_validation(self, start: Classifier | None) -> Outcome:
        """Validates each epoch, checkpoints, and leaves the best epoch's weights in the classifier.

        Labels are audited by the features of `start`, the untuned network; failing that, by the tuned one's.
        """
        splits, out, head_alone = self.splits, self.options.out, self.recipe.tune == Tune.head
        best = KeepBest(self._patience(), on_best=lambda: None if head_alone else self.classifier.save(out))
        result = self._tune(
            metrics={"accuracy": metrics.accuracy},
            callbacks=[best, self.pause_in_time()],
            out=out,
            resume=self.options.resume,
        )
        paused = not result.stopped_early and len(result.losses) < self._epochs() * self._steps_per_epoch()
        both = self._scores([*splits.val.paths, *splits.test.paths], "scoring")
        val, test = (
            Scores(*(each[at] for each in both)) for at in (slice(len(splits.val)), slice(len(splits.val), None))
        )
        outcome = Outcome(result, best.best_epoch, val, test if splits.test else None, paused)
        if not head_alone and (paused or self.options.max_steps or not self.recipe.has_weights):
            return outcome
        judge = self if head_alone or start is None else replace(self, classifier=start)
        return replace(
            outcome, frozen_features=judge.features(splits.train.paths), frozen_rows=[*range(len(splits.train))]
        )

    def fit_without_validation(self, on_step: Callable[[Run], None]) -> torch.Tensor:
        """The test images' logits after the last epoch. Choosing the best epoch by them would bias a fold's score."""
        self._shown = False
        self._tune(callbacks=[on_step])
        return self._scores(self.splits.test.paths, "testing").logits

    def pause_in_time(self) -> Callable[[Run], None]:
        """A callback that ends the training while its job still has the time to validate and score the model."""
        limit, scored = time_limit(), 2 * len(self.splits.val) + len(self.splits.test)

        ends: deque[float] = deque(maxlen=_RECENT_STEPS)

        def check(run: Run) -> None:
            ends.append(monotonic())
            a_step = (ends[-1] - ends[0]) / max(1, len(ends) - 1)
            # A step costs about three forward passes of its images.
            if ends[-1] + a_step * (1 + scored / self.recipe.batch_size / 3) + _REPORT_SECONDS > limit:
                say("The job's time is nearly up, so the training pauses here.")
                run.end_at(run.step)

        return check

    def freeze(self) -> None:
        """For `--tune last:N`. Frozen BatchNorm layers keep their statistics too."""
        if blocks := self.recipe.last_blocks:
            backbones.freeze_all_but_last(self.classifier.train().network, blocks)
            for module in self.classifier.network.modules():
                own = [*module.parameters(recurse=False)]
                if own and not any(parameter.requires_grad for parameter in module.parameters()):
                    module.eval()

    def datasets(self) -> tuple[PhotoDataset, PhotoDataset]:
        """For training and for validation."""
        train, val = self.splits.train, self.splits.val
        store = self._store([*train.paths, *val.paths], self.options.cache_mb * 10**6)
        training = PhotoDataset(store, range(len(train)), train.targets, self.recipe.augment)
        return training, PhotoDataset(store, range(len(train), len(train) + len(val)), val.targets)

    def fit(self, model: nn.Module, training: Any, validation: Any, /, **fit_options: Any) -> Result:
        recipe, splits, sync_config = self.recipe, self.splits, self.options.sync_config
        with backbones.fastest_attention(model):
            return fit(
                model,
                training,
                loss=optimization.make_loss(recipe, splits.train.targets, len(splits.classes.labels)),
                batch_size=recipe.batch_size,
                slice_size=recipe.slice_size,
                precision=str(recipe.precision),
                seed=recipe.seed,
                validation=validation if len(validation) else None,
                team=self.team,
                sync_every=sync_config.every,
                compress=sync_config.compress,
                transport=sync_config.transport,
                progress=self._shown,
                **fit_options,
            )

    def features(self, paths: list[Path]) -> torch.Tensor:
        cache = FeatureCache(self.classifier, FULL, Progress(self._shown))
        if missing := [paths[at] for at in cache.missing(paths)]:
            cache.add(missing, self._infer(missing, "computing features").features)
            cache.save()
        return cache.leading(paths)

    def _tune(self, **fit_options: Any) -> Result:
        if self.recipe.tune == Tune.head:
            return self._tune_head(**fit_options)
        self.freeze()
        is_new = self.recipe.has_weights and not self.classifier.inherited
        new_head = optimization.head_parameters(self.classifier.network) if is_new else []
        return self._fit_epochs(self.classifier, new_head, *self.datasets(), **fit_options)

    def _tune_head(self, **fit_options: Any) -> Result:
        train, val, test = self.splits.train, self.splits.val, self.splits.test
        linear_probe.require_last_layer(self.classifier)
        self._features = self.features([*train.paths, *val.paths, *test.paths])
        of_train, of_val, _ = self._features.split([len(train), len(val), len(test)])
        model = linear_probe.probe_for(self.classifier, of_train)
        training, validation = (
            TensorDataset(of_train, torch.tensor(train.targets)),
            TensorDataset(of_val, torch.tensor(val.targets)),
        )
        result = self._fit_epochs(model, [], training, validation, **fit_options)
        model.fold_into(self.classifier)
        return result

    def _fit_epochs(self, model: nn.Module, new_head: list[nn.Parameter], *datasets: Any, **fit_options: Any) -> Result:
        assert self.recipe.lr is not None
        steps = self._epochs() * self._steps_per_epoch()
        optimizer, scheduler = optimization.make_optimizer(model, new_head, self.recipe.lr, steps)
        length = {"epochs": self._epochs(), "max_steps": self.options.max_steps}
        return self.fit(model, *datasets, optimizer=optimizer, scheduler=scheduler, **length, **fit_options)

    def _steps_per_epoch(self) -> int:
        return math.ceil(len(self.splits.train) / self.recipe.batch_size)

    def _default_epochs(self) -> int:
        return _EPOCHS_OF_HEAD if self.recipe.tune == Tune.head else _EPOCHS

    def _epochs(self) -> int:
        asked = math.ceil((self.options.max_steps or 0) / self._steps_per_epoch())
        return self.recipe.epochs or max(self._default_epochs(), asked)

    def _patience(self) -> int | None:
        """No early stopping by default if the user set the length: as the rate decays, the best epoch comes last."""
        if self.recipe.patience or self.recipe.epochs or self.options.max_steps:
            return self.recipe.patience
        return self._default_epochs() // 2

    def _scores(self, paths: list[Path], title: str) -> Scores:
        """Of the last images that `_tune` was given."""
        if self.recipe.tune != Tune.head:
            return self._infer(paths, title)
        features = self._features[-len(paths) :]
        return Scores(linear_probe.logits(self.classifier, features), features)

    def _store(self, paths: list[Path], cache_bytes: int) -> ImageCache:
        return ImageCache(paths, self.classifier.config.image_size, cache_bytes, self.classifier.config.scale)

    def _infer(self, paths: list[Path], title: str) -> Scores:
        images = PhotoDataset(self._store(paths, 0), range(len(paths)))
        with Progress(self._shown) as progress:
            return Scores(*infer(Scorer(self.classifier), images, self.recipe.slice_size, self.team, progress, title))
