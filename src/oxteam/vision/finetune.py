"""The two ways in which a classifier learns from the data splits: all of its layers, or its head alone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

from oxteam.report.progress import Progress
from oxteam.team.team import Team
from oxteam.train.callbacks import EarlyStopping, Run
from oxteam.train.core.batches import generators_kept
from oxteam.train.fit import fit
from oxteam.train.inference import infer
from oxteam.train.result import Result
from oxteam.vision import linear_probe, metrics, optimization
from oxteam.vision.classifier import Classifier
from oxteam.vision.data.cache import ImageCache
from oxteam.vision.data.dataset import PhotoDataset
from oxteam.vision.data.splits import DataSplits
from oxteam.vision.outcome import Outcome
from oxteam.vision.recipe import ClassifierRecipe, Tune
from oxteam.vision.run_setup import ClassifierOptions
from oxteam.vision.scores import Scorer, Scores

_DEFAULT_EPOCHS = {Tune.all: 20, Tune.head: 30}


class KeepBest(EarlyStopping):
    """Keeps the best epoch's validation logits too, so that the report need not score those images again."""

    def __init__(self, patience: int | None, on_best: Callable[[], None]) -> None:
        super().__init__("val_accuracy", patience=patience)
        self._on_best = on_best
        self._latest = self.logits = torch.empty(0)

    def accuracy(self, logits: torch.Tensor, targets: torch.Tensor) -> float:
        self._latest = logits
        return metrics.accuracy(logits, targets)

    def on_epoch(self, run: Run) -> None:
        super().on_epoch(run)
        if self.best_epoch == run.epoch:
            self.logits = self._latest
            self._on_best()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"logits": self.logits}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.logits = state["logits"]


@dataclass
class FineTuner:
    classifier: Classifier
    splits: DataSplits
    recipe: ClassifierRecipe
    options: ClassifierOptions
    team: Team
    _shown: bool = True

    def fit_with_validation(self) -> Outcome:
        """Validates each epoch, checkpoints, and leaves the best epoch's weights in the classifier."""
        out, whole = self.options.out, self.recipe.tune == Tune.all
        best = KeepBest(self._patience(), on_best=lambda: self.classifier.save(out) if whole else None)
        tune, resume = self._tune_all if whole else self._tune_head, self.options.resume
        result, test_logits = tune(metrics={"accuracy": best.accuracy}, callbacks=[best], out=out, resume=resume)
        val = Scores(*self._infer(Scorer(self.classifier), self.splits.val.paths, "scoring"))
        test = None if test_logits is None else Scores(test_logits, test_logits)
        return Outcome(result, best.best_epoch, val, test)

    def fit_without_validation(self, on_step: Callable[[Run], None]) -> torch.Tensor:
        """The test images' logits after the last epoch. Choosing the best epoch by them would bias a fold's score."""
        self._shown = False
        tune = self._tune_all if self.recipe.tune == Tune.all else self._tune_head
        logits = tune(callbacks=[on_step])[1]
        assert logits is not None
        return logits

    def _tune_all(self, **fit_options: Any) -> tuple[Result, torch.Tensor | None]:
        train, val, test = self.splits.train, self.splits.val, self.splits.test
        store = ImageCache([*train.paths, *val.paths], self.classifier.config.image_size, self.options.cache_mb * 10**6)
        training = PhotoDataset(store, range(len(train)), train.targets, self.recipe.augment)
        validation = PhotoDataset(store, range(len(train), len(train) + len(val)), val.targets)
        new_head = optimization.head_parameters(self.classifier.network) if self.recipe.has_weights else []
        new_head = [] if self.classifier.inherited else new_head  # which would be set to zero
        result = self._fit(self.classifier, new_head, training, validation, **fit_options)
        return result, self._infer(self.classifier, test.paths, "testing") if test else None

    def _tune_head(self, **fit_options: Any) -> tuple[Result, torch.Tensor | None]:
        train, val, test = self.splits.train, self.splits.val, self.splits.test
        features = self.features([*train.paths, *val.paths, *test.paths])
        of_train, of_val, of_test = features.split([len(train), len(val), len(test)])
        training = TensorDataset(of_train, torch.tensor(train.targets))
        with generators_kept():
            model = linear_probe.LinearProbe(of_train, len(self.splits.classes.labels))
        result = self._fit(model, [], training, TensorDataset(of_val, torch.tensor(val.targets)), **fit_options)
        model.fold_into(self.classifier)
        return result, model.eval()(of_test).detach() if test else None

    def _fit(
        self, model: nn.Module, new_head: list[nn.Parameter], training: Any, validation: Any, **fit_options: Any
    ) -> Result:
        recipe, splits, options = self.recipe, self.splits, self.options
        assert recipe.lr is not None
        steps_per_epoch = -(-len(splits.train) // recipe.batch_size)
        epochs = recipe.epochs or max(_DEFAULT_EPOCHS[recipe.tune], -(-(options.max_steps or 0) // steps_per_epoch))
        optimizer, scheduler = optimization.make_optimizer(model, new_head, recipe.lr, epochs * steps_per_epoch)
        return fit(
            model,
            training,
            loss=optimization.make_loss(recipe, splits.train.targets, len(splits.classes.labels)),
            optimizer=optimizer,
            scheduler=scheduler,
            epochs=epochs,
            max_steps=options.max_steps,
            batch_size=recipe.batch_size,
            slice_size=recipe.slice_size,
            precision=str(recipe.precision),
            seed=recipe.seed,
            validation=validation if len(validation) else None,
            team=self.team,
            sync_every=options.sync_config.every,
            compress=options.sync_config.compress,
            transport=options.sync_config.transport,
            progress=self._shown,
            **fit_options,
        )

    def _patience(self) -> int | None:
        """No early stopping by default if the user set the length: as the rate decays, the best epoch comes last."""
        if self.recipe.patience or self.recipe.epochs or self.options.max_steps:
            return self.recipe.patience
        return _DEFAULT_EPOCHS[self.recipe.tune] // 2

    def features(self, paths: list[Path]) -> torch.Tensor:
        """Kept by sorted path, so that any division of the same images finds them in the cache."""
        model, ordered = linear_probe.FeatureExtractor(self.classifier), sorted(set(paths))
        compute = partial(self._infer, model, ordered, "computing features")
        features = linear_probe.cached_features(self.classifier, ordered, compute, Progress(self._shown))
        rows = {path: row for row, path in enumerate(ordered)}
        return features[[rows[path] for path in paths]]

    def _infer(self, model: nn.Module, paths: list[Path], title: str) -> torch.Tensor:
        images = PhotoDataset(ImageCache(paths, self.classifier.config.image_size, 0), range(len(paths)))
        with Progress(self._shown) as progress:
            outputs: torch.Tensor = infer(model, images, self.recipe.slice_size, self.team, progress, title)
        return outputs
