"""Training and evaluation mode. They are set by calling `train`, which layers may override to do more."""

from collections.abc import Collection

from torch import nn


def left_in_evaluation(model: nn.Module) -> set[nn.Module]:
    """The layers that are to stay so in training. None are if the whole model is, as it is when it has been loaded."""
    return {module for module in model.modules() if not module.training} if model.training else set()


def train(model: nn.Module, apart_from: Collection[nn.Module]) -> None:
    model.train()
    wanted = {module: module.training and module not in apart_from for module in model.modules()}
    for module, training in wanted.items():  # parents come first
        if module.training != training:
            module.train(training)
