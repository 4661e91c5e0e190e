"""Getting the network that a timed run starts from. Downloads do not count against its time."""

from pathlib import Path

from oxteam.errors import UserError
from oxteam.report.progress import say
from oxteam.vision import backbones
from oxteam.vision.classifier import Classifier
from oxteam.vision.data.splits import DataSplits
from oxteam.vision.recipe import ClassifierRecipe
from oxteam.vision.timed import planner
from oxteam.vision.timed.deadline import Deadline


def first_choice(recipe: ClassifierRecipe, deadline: Deadline) -> str:
    """The model on which the team is measured, when the user names none."""
    if recipe.weights or not recipe.pretrained:
        return recipe.model  # a small convolutional network, which learns fastest from nothing
    try:
        with deadline.paused():
            backbones.download(planner.SMALL)
    except UserError:
        if not (cached := next(filter(backbones.is_cached, planner.STAND_INS), None)):
            raise
        say(f"{planner.SMALL} cannot be downloaded, so this run uses {cached}, which is cached on this machine.")
        return cached
    return planner.SMALL


def build(recipe: ClassifierRecipe, splits: DataSplits, out: Path, deadline: Deadline) -> Classifier:
    if recipe.pretrained and not recipe.weights and not Path(recipe.model).is_dir():
        with deadline.paused():
            backbones.download(recipe.model)
    classifier = Classifier.build(recipe, splits.classes, True, splits.scale, out)
    if recipe.last_blocks:
        backbones.freeze_all_but_last(classifier.network, recipe.last_blocks)  # which refuses too many
    return classifier
