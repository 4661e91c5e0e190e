"""A timed run from start to end: measure, choose, fit a head, tune, and score."""

import math
from contextlib import ExitStack
from dataclasses import asdict, replace
from statistics import median
from typing import Any

import torch

from oxteam import storage
from oxteam.errors import UserError, count
from oxteam.report.progress import clock, say
from oxteam.report.run_status import current_or_unshown
from oxteam.team.team import Team, handle_of
from oxteam.train.checkpoint.run_folder import CHECKPOINT
from oxteam.train.core.batchnorm_sync import has_batch_norm
from oxteam.train.result import Result
from oxteam.vision import backbones, metrics, optimization
from oxteam.vision.classifier import Classifier
from oxteam.vision.data import images
from oxteam.vision.finetune import FineTuner
from oxteam.vision.outcome import Outcome
from oxteam.vision.recipe import ClassifierRecipe, Precision, Tune
from oxteam.vision.run_setup import FEATURES, ClassifierSetup
from oxteam.vision.scores import last_layer
from oxteam.vision.timed import backbone, planner, scoring
from oxteam.vision.timed.deadline import Deadline
from oxteam.vision.timed.frozen import FrozenStage, shuffled_rows
from oxteam.vision.timed.keep_latest import KeepLatest
from oxteam.vision.timed.plan import Plan
from oxteam.vision.timed.schedule import DeadlineSchedule, scoring_seconds, set_rates

FEATURES_VERSION = 1
_MEASURING_SECONDS = 3
_START_SECONDS = 8  # of the workers, for tuning
_PHOTOS_MEASURED = 9


class TimedTrainer:
    """`recipe` fills up with what is chosen. `splits` loses any images that there was no time to score."""

    classifier: Classifier
    _plan: Plan

    def __init__(self, setup: ClassifierSetup, team: Team, deadline: Deadline) -> None:
        self.recipe, self.splits = setup.recipe, setup.splits
        self._setup, self._team, self._deadline = setup, team, deadline
        self._out, self._undecided = setup.options.out, setup.undecided
        train, val = self.splits.train, self.splits.val
        self._train_rows = shuffled_rows(train, self.recipe.seed)
        monitored = scoring.random_order(val, self.recipe.seed)[: planner.monitored(len(train), len(val))]
        self._monitored = val.select(sorted(monitored))
        self._scored = len(val) + len(self.splits.test)
        self._features: torch.Tensor | None = None
        self._kept = KeepLatest(
            lambda: self.classifier.save(self._out), len(self._monitored), self.recipe.patience, deadline
        )

    def run(self, start: Classifier | None = None) -> Outcome:
        """`start` is the recipe's network, if it has been built already."""
        if self._setup.options.resume and (self._out / CHECKPOINT).exists():
            self._recall()
        else:
            self._fit_head_and_plan(start)
        result = self._tune() if self._plan.last_step else Result(precision=str(self.recipe.precision))
        paused = bool(self._plan.last_step) and not result.stopped_early
        result.stopped_early &= len(result.losses) < self._plan.last_step
        self._plan.write(self._out)
        if result.history and self._kept.epoch != len(result.history):
            self.classifier = Classifier.load(self._out)
        self.splits, val, test, unscored = scoring.score(
            self.classifier, self.splits, self.recipe, self._team, self._deadline
        )
        record = {
            "plan": asdict(self._plan) | {"repeat": ["--repeat", str(self._out)]},
            "timeline": self._kept.timeline,
            "unscored": unscored,
        }
        rows = self._train_rows[: self._plan.head_images]
        return Outcome(result, self._kept.epoch, val, test, paused, self._features, rows, record)

    def _recall(self) -> None:
        self._plan = Plan.read(self._out)
        self.classifier = Classifier.build(self.recipe, self.splits.classes, False, self.splits.scale, self._out)
        if (self._out / FEATURES).exists():
            self._features = storage.read_tensors(self._out / FEATURES, FEATURES_VERSION)[0]["features"]

    def _fit_head_and_plan(self, start: Classifier | None) -> None:
        repeated = self._setup.repeated
        with ExitStack() as workers:
            stage = workers.enter_context(self._frozen_stage(start or self._build(self.recipe)))
            self.recipe = replace(self.recipe, precision=Precision(stage.inference.precision))
            speed = stage.measure(_MEASURING_SECONDS)
            if not repeated and (better := self._better_network(stage.classifier, speed)):
                workers.close()
                stage = workers.enter_context(self._frozen_stage(better))
                speed = stage.measure(_MEASURING_SECONDS)
            self.classifier, current_or_unshown().model = stage.classifier, self.recipe.model
            self.recipe = replace(self.recipe, image_size=self.classifier.config.image_size)
            self._plan = replace(repeated, is_repeat=True) if repeated else Plan(0, None, 1.0, speed)
            if self.recipe.tune == Tune.head or (self.recipe.has_weights and last_layer(self.classifier)):
                self._fit_head(stage)
            if not repeated:
                self._plan.images_per_second = stage.inference.rows_per_second
                self._plan_tuning(stage)
        say(self._plan.text)
        self._plan.write(self._out)
        self.classifier.save_start(self._out)
        self._setup.write_recipe(self.recipe, undecided=())

    def _build(self, recipe: ClassifierRecipe) -> Classifier:
        return backbone.build(recipe, self.splits, self._out, self._deadline)

    def _frozen_stage(self, classifier: Classifier) -> FrozenStage:
        train = self.splits.train.select(self._train_rows)
        return FrozenStage(classifier, train, self._monitored, self._team, str(self.recipe.precision))

    def _better_network(self, measured: Classifier, speed: float) -> Classifier | None:
        """Another model or image size, if one suits the time better and can be had."""
        splits, recipe, own_size = self.splits, self.recipe, measured.config.image_size
        sides = [
            min(images.load_within(splits.train.paths[row], 1000).shape[:2])
            for row in self._train_rows[:_PHOTOS_MEASURED]
        ]
        work = planner.Workload(len(splits.train), self._scored, len(splits.classes.labels), int(median(sides)))
        is_open = "model" in self._undecided and recipe.model == planner.SMALL
        passes = speed * (self._deadline.left - scoring_seconds(0, speed))
        patch = backbones.patch_size(measured.network) or 32
        chosen = None if is_open else recipe.model
        for model, size in planner.networks(chosen, recipe.image_size, own_size, patch, work, passes):
            if (model, size) == (None, own_size):
                break
            other = replace(recipe, model=model or recipe.model, image_size=size)
            try:
                classifier = self._build(other)
            except UserError as error:
                say(f"{other.model} at {size} px would suit the time, but cannot be used. {error}")
            else:
                self.recipe = other
                return classifier
        return None

    def _passes_left(self, speed: float) -> float:
        return speed * max(0.0, self._deadline.left - scoring_seconds(self._scored, speed))

    def _fit_head(self, stage: FrozenStage) -> None:
        plan, train, speed = self._plan, self.splits.train, stage.inference.rows_per_second
        passes = self._passes_left(speed)
        share = 1 if self.recipe.tune == Tune.head else planner.head_share(len(train), passes)
        self._features = stage.features(plan.head_images or len(train), share * passes / speed)
        plan.head_images = len(self._features)
        loss = optimization.make_loss(self.recipe, train.targets, len(self.splits.classes.labels))
        plan.head_penalty, accuracy = stage.fit_head(self._features, loss, plan.head_penalty)
        self._kept.consider(accuracy, None)
        current_or_unshown().validation = {"accuracy": accuracy}
        storage.write_tensors(self._out / FEATURES, {"features": self._features}, {"version": FEATURES_VERSION})
        say(
            f"A first model is saved after {clock(self._deadline.used)}: a head on frozen features, "
            f"with accuracy {accuracy:.3f} on {count(len(self._monitored), 'validation image')}."
        )

    def _plan_tuning(self, stage: FrozenStage) -> None:
        plan, recipe, network, train = self._plan, self.recipe, self.classifier.network, len(self.splits.train)
        speed, blocks, has_head = plan.images_per_second, len(backbones.blocks(network)), bool(plan.head_images)
        passes = max(0.0, self._passes_left(speed) - _START_SECONDS * speed)
        is_open = "tune" in self._undecided and has_head
        chosen = None if is_open else recipe.last_blocks or blocks
        drops_patches = recipe.has_weights and backbones.patch_size(network) is not None
        tuning = planner.tuning(passes, train, len(self._monitored), blocks, drops_patches, chosen)
        epochs = min(tuning.epochs, self._most_epochs())
        sizes = self._batch_and_slice(stage, tuning, epochs * train, blocks)
        choices: dict[str, Any] = dict(zip(("batch_size", "slice_size"), sizes, strict=True))
        recipe = replace(recipe, **{name: value for name, value in choices.items() if name in self._undecided})
        affords = planner.is_worth_tuning(tuning.epochs * train, recipe.batch_size)
        if recipe.tune == Tune.head or (is_open and not affords):
            recipe = replace(recipe, tune=Tune.head)
        else:
            if is_open:
                recipe = replace(recipe, tune=Tune.all if tuning.blocks == blocks else f"last:{tuning.blocks}")
            if "augment" in self._undecided and has_head:
                recipe = replace(recipe, augment=stage.augmentation())
            plan.patches = tuning.patches
            plan.ends = [(0, max(1, round(epochs * math.ceil(train / recipe.batch_size))))]
            recipe = replace(recipe, lr=recipe.lr or optimization.lr_after_head(recipe, network, plan.last_step))
        self.recipe = recipe
        plan.text = self._describe(min(planner.epochs_seen(tuning), self._most_epochs()), blocks)

    def _batch_and_slice(self, stage: FrozenStage, tuning: planner.Tuning, seen: float, blocks: int) -> tuple[int, int]:
        network, team = self.classifier.network, handle_of(self._team)
        if team.local or team.only:
            return planner.batch_and_slice(seen, stage.inference.workers, has_batch_norm(network))
        size = int(sum(each.nbytes for each in network.parameters()) * (tuning.blocks / blocks if blocks else 1))
        return planner.batch_and_slice_on_a_network(
            seen, stage.inference.candidates(), tuning.passes_an_image, size, has_batch_norm(network)
        )

    def _most_epochs(self) -> int:
        return self.recipe.epochs or planner.MOST_EPOCHS[self.recipe.has_weights]

    def _describe(self, epochs: float, blocks: int) -> str:
        plan, recipe = self._plan, self.recipe
        text = (
            f"For {recipe.time}, on a team that scores {plan.images_per_second:,.1f} images a second "
            f"in precision {recipe.precision}: {recipe.model} at {recipe.image_size} px"
        )
        if plan.head_images:
            text += f"; a head on the frozen features of {count(plan.head_images, 'image')}"
        if plan.last_step:
            layers = f"the last {recipe.last_blocks} of its {blocks} blocks" if recipe.last_blocks else "all its layers"
            text += f"; about {epochs:.1f} epochs of {layers}, with {recipe.augment} augmentation"
        if plan.patches < 1:
            text += f" and {plan.patches:.0%} of each image's patches, then all of them to finish"
        if plan.last_step:
            text += f"; batches of {recipe.batch_size}, at a peak rate of {recipe.lr:g}"
        return text + "."

    def _tune(self) -> Result:
        recipe, plan, options, network = self.recipe, self._plan, self._setup.options, self.classifier.network
        steps_per_epoch = math.ceil(len(self.splits.train) / recipe.batch_size)
        most_steps = max(end for _, end in plan.ends) if plan.is_repeat else self._most_epochs() * steps_per_epoch
        monitored = len(self._monitored)
        schedule = DeadlineSchedule(
            plan, self._deadline, most_steps, options.max_steps, self._scored + monitored, monitored / steps_per_epoch
        )
        tuner = FineTuner(self.classifier, replace(self.splits, val=self._monitored), recipe, options, self._team)
        tuner.freeze()
        optimizer = optimization.layerwise_optimizer(network, recipe, plan.patches)
        set_rates(optimizer, plan.ends, 0)
        with backbones.dropping_patches(network, optimizer.patches):
            return tuner.fit(
                self.classifier,
                *tuner.datasets(),
                optimizer=optimizer,
                clip_grad_norm=optimization.MOST_GRADIENT_NORM,
                max_steps=min(most_steps, options.max_steps or most_steps),
                metrics={"accuracy": metrics.accuracy},
                callbacks=[schedule, self._kept, *([tuner.pause_in_time()] if plan.is_repeat else [])],
                out=self._out,
                resume=options.resume,
            )
