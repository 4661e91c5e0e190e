"""`oxteam plan`: measuring a team on a network and pictures of noise, without training it."""

from typing import Any

import torch

from oxteam.report.progress import Progress
from oxteam.team.team import Team
from oxteam.train.core.batches import cut
from oxteam.train.core.batchnorm_sync import has_batch_norm
from oxteam.train.core.slice_size import AtMost
from oxteam.train.core.spec import TRAINING, TrainSpec
from oxteam.train.core.sync_config import SyncConfig
from oxteam.train.driver.many_machines import ManyMachines
from oxteam.train.driver.replicas.group import ReplicaGroup
from oxteam.train.planner import what_if
from oxteam.train.planner.local_sizing import RunSize
from oxteam.vision import optimization
from oxteam.vision.classifier import Classifier
from oxteam.vision.data.splits import Classes
from oxteam.vision.recipe import ClassifierRecipe

_CLASSES = [str(number) for number in range(10)]


def plan_training(recipe: ClassifierRecipe, sync_config: SyncConfig, team: Team) -> dict[str, Any]:
    classifier = Classifier.build(recipe, Classes(_CLASSES, _CLASSES), load_weights=False)
    size, samples = classifier.config.image_size, min(recipe.slice_size, recipe.batch_size)
    noise = torch.randint(256, (size, size, 3), dtype=torch.uint8)
    optimizer, _ = optimization.make_optimizer(classifier, [], 1e-3, 1)
    datasets = {TRAINING: [(noise, 0)] * samples}
    spec = TrainSpec(classifier, datasets, optimizer, torch.nn.CrossEntropyLoss(), sync_config=sync_config)
    run_size = RunSize(recipe.batch_size, recipe.slice_size, 1, spec.gradient_bytes())
    with Progress() as progress, ReplicaGroup(team, spec, lambda text: None) as replicas:
        progress.status("Measuring speeds, memory and links.")
        scaling = ManyMachines(replicas, TRAINING, cut(range(samples), samples)[0], run_size)
        may_cut = isinstance(recipe.slice_size, AtMost) and sync_config.every == 1
        scaling.gather(lambda: may_cut and not has_batch_norm(classifier))
        return what_if.outline(scaling.compressions, *scaling.measured(more_timings=2))
