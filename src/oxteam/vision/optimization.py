"""The loss, the optimizer and the schedule. docs/performance.md says how the defaults were chosen."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from oxteam.train.core.batchnorm_sync import has_batch_norm
from oxteam.train.lr_schedule import one_cycle
from oxteam.vision import backbones
from oxteam.vision.recipe import ClassifierRecipe, ClassWeights, Tune

MOST_GRADIENT_NORM = 1.0
_LABEL_SMOOTHING = 0.1
_WEIGHT_DECAY = 0.01
_NEW_HEAD_SPEED_UP = 5
_LR_OF_HEAD_ALONE = 5e-3
_LR_PER_WEIGHT_SIZE = 0.008
_LR_AFTER_HEAD = 0.5  # of the usual rate, for a transformer at batches of 32
_SHORT_RUN_STEPS = 500
_LAYER_DECAY = 0.85


def default_lr(recipe: ClassifierRecipe, network: nn.Module) -> float:
    if recipe.tune == Tune.head:
        return _LR_OF_HEAD_ALONE
    if not recipe.has_weights:
        return 2e-3 if has_batch_norm(network) else 2e-4
    # Adam moves each weight by about the rate, and published weights differ twentyfold in size.
    typical = torch.stack([weight.detach().std() for weight in network.parameters() if weight.ndim > 1]).nanmedian()
    return float(f"{min(max(_LR_PER_WEIGHT_SIZE * float(typical), 2e-5), 4e-3):.1g}")


def lr_after_head(recipe: ClassifierRecipe, network: nn.Module, steps: int) -> float:
    """The last block's peak rate, when the head has been fitted already."""
    usual = default_lr(recipe, network)
    if has_batch_norm(network) or not recipe.has_weights:
        return float(f"{usual * math.sqrt(max(1, recipe.batch_size / 64)):.2g}")
    # A long run moves the weights far enough at a lower rate, and so forgets less of what they knew.
    for_length = min(1, _SHORT_RUN_STEPS / steps) ** (1 / 3)
    return float(f"{_LR_AFTER_HEAD * usual * math.sqrt(recipe.batch_size / 32) * for_length:.2g}")


def make_loss(recipe: ClassifierRecipe, targets: list[Any], classes: int) -> nn.Module:
    if recipe.multi_label:
        present = torch.tensor(targets).sum(0).clamp(min=1)
        balanced = recipe.class_weights == ClassWeights.balanced
        return nn.BCEWithLogitsLoss(pos_weight=(len(targets) - present).clamp(min=1) / present if balanced else None)
    if recipe.class_weights == ClassWeights.none:
        return nn.CrossEntropyLoss(label_smoothing=_LABEL_SMOOTHING)
    # No smoothing here: torch weights the smoothed part too, which drags every image towards the rarest class.
    sizes = torch.bincount(torch.tensor(targets), minlength=classes).clamp(min=1)
    return nn.CrossEntropyLoss(len(targets) / (classes * sizes))


def make_optimizer(model: nn.Module, new_head: list[nn.Parameter], lr: float, steps: int) -> tuple[Any, LambdaLR]:
    """`new_head` sits on pretrained layers. It starts from zero, so as not to scramble them, and learns faster."""
    for parameter in new_head:
        nn.init.zeros_(parameter)
    trained = (parameter for parameter in model.parameters() if parameter.requires_grad)
    rest = [parameter for parameter in trained if all(parameter is not new for new in new_head)]
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in rest if parameter.ndim > 1]},
        {"params": [parameter for parameter in rest if parameter.ndim <= 1], "weight_decay": 0.0},
        {"params": new_head, "lr": _NEW_HEAD_SPEED_UP * lr},
    ]
    optimizer = torch.optim.AdamW(groups, lr, betas=(0.9, 0.99), weight_decay=_WEIGHT_DECAY, fused=True)
    return optimizer, one_cycle(optimizer, steps)


class PatchAdamW(torch.optim.AdamW):
    """AdamW that also tells each worker what share of the patches to keep.

    A group's "next_patches" arrives with its rate, after the step's passes, so it holds from the following step. The
    share in force is kept in the state, where a checkpoint or a worker that joins finds it.
    """

    def step(self, closure: Any = None) -> Any:
        state: dict[Any, Any] = self.state
        state["patches"] = {"kept": self.param_groups[0]["next_patches"]}
        return super().step(closure)  # type: ignore[no-untyped-call]

    def patches(self) -> float:
        state: dict[Any, Any] = self.state
        return float(state["patches"]["kept"] if "patches" in state else self.param_groups[0]["patches"])


def layerwise_optimizer(network: nn.Module, recipe: ClassifierRecipe, patches: float) -> PatchAdamW:
    """In a pretrained transformer each block learns more slowly than the next, as early ones suit any photographs."""
    assert recipe.lr is not None
    decay = _LAYER_DECAY if recipe.has_weights and not has_batch_norm(network) else 1
    depths, groups = backbones.depths(network), defaultdict(list)
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            groups[recipe.lr * decay ** depths[name], _WEIGHT_DECAY if parameter.ndim > 1 else 0.0].append(parameter)
    settings = [
        {"params": members, "lr": lr, "weight_decay": wd, "patches": patches} for (lr, wd), members in groups.items()
    ]
    return PatchAdamW(settings, betas=(0.9, 0.99), fused=True)


def head_parameters(network: Any) -> list[nn.Parameter]:
    """The final layer's, if it is a plain one: a head with layers of its own would never leave zero."""
    head = network.get_classifier()
    return list(head.parameters()) if isinstance(head, nn.Linear | nn.Conv2d) else []
