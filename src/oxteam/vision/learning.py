"""The two ways in which a classifier learns from a catalog: all of its layers, or its head alone."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

from oxteam.team.team import Team
from oxteam.train.callbacks import EarlyStopping, Run
from oxteam.train.fit import fit
from oxteam.train.inference import infer
from oxteam.train.progress import Progress
from oxteam.train.result import Result
from oxteam.vision import head, optimization, scores
from oxteam.vision.catalog import Catalog
from oxteam.vision.classifier import Classifier
from oxteam.vision.dataset import Photographs
from oxteam.vision.images import ImageStore
from oxteam.vision.recipe import Recipe, Tune
from oxteam.vision.request import Request

_DEFAULT_EPOCHS = {Tune.all: 20, Tune.head: 30}


@dataclass(frozen=True)
class Learnt:
    result: Result
    best_epoch: int | None
    val_logits: torch.Tensor
    test_logits: torch.Tensor | None


class KeepBest(EarlyStopping):
    """Keeps the best epoch's validation logits too, so that the report need not score those images again."""

    def __init__(self, patience: int | None, on_best: Callable[[], None]) -> None:
        super().__init__("val_accuracy", patience=patience)
        self._on_best = on_best
        self._latest = self.logits = torch.empty(0)

    def accuracy(self, logits: torch.Tensor, targets: torch.Tensor) -> float:
        self._latest = logits
        return scores.accuracy(logits, targets)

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
class Learner:
    classifier: Classifier
    catalog: Catalog
    recipe: Recipe
    request: Request
    team: Team

    def learn(self) -> Learnt:
        """Leaves the best epoch's weights in the classifier."""
        return self._tune_head() if self.recipe.tune == Tune.head else self._tune_all()

    def _tune_all(self) -> Learnt:
        train, val, test = self.catalog.train, self.catalog.val, self.catalog.test
        store = ImageStore([*train.paths, *val.paths], self.classifier.card.image_size, self.request.cache_mb * 10**6)
        datasets = (
            Photographs(store, range(len(train)), train.targets, self.recipe.augment),
            Photographs(store, range(len(train), len(train) + len(val)), val.targets),
        )
        new_head = optimization.head_parameters(self.classifier.network) if self.recipe.has_weights else []
        best = KeepBest(self._patience(), on_best=lambda: self.classifier.save(self.request.out))
        result = self._fit(self.classifier, new_head, datasets, best)
        test_logits = self._infer(self.classifier, test.paths, "testing") if test else None
        return Learnt(result, best.best_epoch, best.logits, test_logits)

    def _tune_head(self) -> Learnt:
        train, val, test = self.catalog.train, self.catalog.val, self.catalog.test
        features = self._features([*train.paths, *val.paths, *test.paths])
        of_train, of_val, of_test = features.split([len(train), len(val), len(test)])
        datasets = (
            TensorDataset(of_train, torch.tensor(train.targets)),
            TensorDataset(of_val, torch.tensor(val.targets)),
        )
        model = head.Head(of_train, len(self.catalog.classes.labels))
        best = KeepBest(self._patience(), on_best=lambda: None)
        result = self._fit(model, [], datasets, best)
        model.fold_into(self.classifier)
        return Learnt(result, best.best_epoch, best.logits, model.eval()(of_test).detach() if test else None)

    def _fit(
        self,
        model: nn.Module,
        new_head: list[nn.Parameter],
        datasets: tuple[Any, Any],
        best: KeepBest,
    ) -> Result:
        recipe, catalog = self.recipe, self.catalog
        assert recipe.lr is not None
        steps_per_epoch = -(-len(catalog.train) // recipe.batch_size)
        epochs = recipe.epochs or max(
            _DEFAULT_EPOCHS[recipe.tune], -(-(self.request.max_steps or 0) // steps_per_epoch)
        )
        optimizer, scheduler = optimization.make_optimizer(model, new_head, recipe.lr, epochs * steps_per_epoch)
        return fit(
            model,
            datasets[0],
            loss=optimization.make_loss(recipe, catalog.train.targets, len(catalog.classes.labels)),
            optimizer=optimizer,
            scheduler=scheduler,
            epochs=epochs,
            max_steps=self.request.max_steps,
            batch_size=recipe.batch_size,
            slice_size=recipe.slice_size,
            seed=recipe.seed,
            validation=datasets[1],
            metrics={"accuracy": best.accuracy},
            callbacks=[best],
            team=self.team,
            out=self.request.out,
            resume=self.request.resume,
        )

    def _patience(self) -> int | None:
        """A run of a length that the user chose is not cut short unasked: its rate falls, and its best comes last."""
        if self.recipe.patience or self.recipe.epochs or self.request.max_steps:
            return self.recipe.patience
        return _DEFAULT_EPOCHS[self.recipe.tune] // 2

    def _features(self, paths: list[Path]) -> torch.Tensor:
        model = head.Features(self.classifier)
        return head.cached_features(
            self.classifier, paths, lambda: self._infer(model, paths, "computing features"), Progress().note
        )

    def _infer(self, model: nn.Module, paths: list[Path], title: str) -> torch.Tensor:
        images = Photographs(ImageStore(paths, self.classifier.card.image_size, 0), range(len(paths)))
        with Progress() as progress:
            outputs: torch.Tensor = infer(model, images, self.recipe.slice_size, self.team, progress, title)
        return outputs
