"""The loss, the optimizer and the schedule. docs/performance.md says how the defaults were chosen."""

from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from oxteam.train.core.batchnorm_sync import has_batch_norm
from oxteam.train.lr_schedule import one_cycle
from oxteam.vision.recipe import ClassifierRecipe, ClassWeights, Tune

_LABEL_SMOOTHING = 0.1
_WEIGHT_DECAY = 0.01
_NEW_HEAD_SPEED_UP = 5
_LR_OF_HEAD_ALONE = 5e-3
_LR_PER_WEIGHT_SIZE = 0.008


def default_lr(recipe: ClassifierRecipe, network: nn.Module) -> float:
    if recipe.tune == Tune.head:
        return _LR_OF_HEAD_ALONE
    if not recipe.has_weights:
        return 2e-3 if has_batch_norm(network) else 2e-4
    # Adam moves each weight by about the rate, and published weights differ twentyfold in size.
    typical = torch.stack([weight.detach().std() for weight in network.parameters() if weight.ndim > 1]).nanmedian()
    return float(f"{min(max(_LR_PER_WEIGHT_SIZE * float(typical), 2e-5), 4e-3):.1g}")


def make_loss(recipe: ClassifierRecipe, targets: list[int], classes: int) -> nn.Module:
    if recipe.class_weights == ClassWeights.none:
        return nn.CrossEntropyLoss(label_smoothing=_LABEL_SMOOTHING)
    # No smoothing here: torch weights the smoothed part too, which drags every image towards the rarest class.
    sizes = torch.bincount(torch.tensor(targets), minlength=classes).clamp(min=1)
    return nn.CrossEntropyLoss(len(targets) / (classes * sizes))


def make_optimizer(model: nn.Module, new_head: list[nn.Parameter], lr: float, steps: int) -> tuple[Any, LambdaLR]:
    """`new_head` sits on pretrained layers. It starts from zero, so as not to scramble them, and learns faster."""
    for parameter in new_head:
        nn.init.zeros_(parameter)
    rest = [parameter for parameter in model.parameters() if all(parameter is not new for new in new_head)]
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in rest if parameter.ndim > 1]},
        {"params": [parameter for parameter in rest if parameter.ndim <= 1], "weight_decay": 0.0},
        {"params": new_head, "lr": _NEW_HEAD_SPEED_UP * lr},
    ]
    optimizer = torch.optim.AdamW(groups, lr, betas=(0.9, 0.99), weight_decay=_WEIGHT_DECAY, fused=True)
    return optimizer, one_cycle(optimizer, steps)


def head_parameters(network: Any) -> list[nn.Parameter]:
    """The final layer's, if it is a plain one: a head with layers of its own would never leave zero."""
    head = network.get_classifier()
    return list(head.parameters()) if isinstance(head, nn.Linear | nn.Conv2d) else []
