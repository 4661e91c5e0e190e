"""What a team can afford in its time. Pure functions of numbers; docs/architecture.md gives the reasons.

Work is counted in forward passes of one image, as that is what the team is measured on.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

SMALL, BASE = "facebook/dinov2-small", "facebook/dinov2-base"
USUAL_SIZE = 224
# Offline, the first of these that is cached stands in for SMALL.
STAND_INS = ("microsoft/resnet-50", "resnet50", "resnet18", BASE, "google/vit-base-patch16-224")
SCORING_SLICE = 16
FEWEST_SCORED = 160  # validation or test images, however short the time
# For this last share of its time, tuning sees every patch, as predictions will.
WHOLE_IMAGES_SHARE = 0.2
MOST_EPOCHS = {True: 30, False: 200}  # by whether the network starts from trained weights

_BASE_COST = 3.7  # in passes of SMALL
_LARGE_SIZE = 336
_PASSES_FOR_A_LARGER_NETWORK = 40  # over the training images
_LEAST_IMAGES_A_CLASS = 30
_HEAD_SHARE = 0.3
_LEAST_PASSES_TO_TUNE = 2
_FEWEST_STEPS, _ENOUGH_STEPS, _MOST_STEPS = 20, 300, 2000
_STEP_SECONDS_ON_A_NETWORK = 3  # so that exchanging gradients takes a small part of a step
# The share of the blocks to tune, the share of the patches to keep, and the epochs that make them worth their cost.
_TUNINGS = ((1, 0.7, 15), (1, 0.5, 6), (1, 0.35, 3), (2 / 3, 0.35, 1.5), (1 / 3, 0.35, 0))


@dataclass(frozen=True)
class Workload:
    train: int
    scored: int  # the validation and test images
    classes: int
    photo_side: int  # of a typical photograph, in pixels


class Tuning(NamedTuple):
    blocks: int
    patches: float
    epochs: float


def networks(
    model: str | None, size: int | None, own_size: int, patch: int, work: Workload, passes: float
) -> list[tuple[str | None, int]]:
    """Models and image sizes, the best first. None stands for the measured model, of which `passes` are affordable.

    The `model` and `size` that the user chose, if any, are kept.
    """

    def spare(side: int, cost: float = 1) -> float:
        return passes / cost / (side / own_size) ** 2 - work.scored

    larger = [size] if size else [_LARGE_SIZE] * (work.photo_side >= _LARGE_SIZE) + [USUAL_SIZE]
    enough = _PASSES_FOR_A_LARGER_NETWORK * work.train
    options: list[tuple[str | None, int]] = []
    if model is None:
        options += [(BASE, side) for side in larger if spare(side, _BASE_COST) >= enough]
    # Detail matters more than the number of images, so the size falls only when little else would fit.
    needed = min(work.train, _LEAST_IMAGES_A_CLASS * work.classes)
    sides = [size] if size else [own_size, *(max(1, round(own_size * share / patch)) * patch for share in (0.75, 0.5))]
    side = next((side for side in sides if spare(side) >= needed), sides[-1])
    return list(dict.fromkeys([*options, (None, side), (None, own_size)]))


def monitored(train: int, val: int) -> int:
    """How many validation images are scored after each epoch."""
    return min(val, max(FEWEST_SCORED, train // 16))


def head_share(train: int, passes: float) -> float:
    """The share of the remaining `passes` that frozen features may take."""
    return _HEAD_SHARE if passes >= _LEAST_PASSES_TO_TUNE * train else 1


def tuning(passes: float, train: int, monitored: int, blocks: int, drops_patches: bool, chosen: int | None) -> Tuning:
    """The most blocks and patches that leave enough epochs. `chosen` is the user's number of blocks, if any."""
    for share, patches, enough in _TUNINGS:
        tuned, kept = math.ceil(share * blocks) if chosen is None else chosen, patches if drops_patches else 1
        backward = 2 * tuned / blocks if blocks else 2
        if (epochs := passes / (train * kept * (1 + backward) + monitored)) >= enough:
            break
    return Tuning(tuned, kept, epochs)


def epochs_seen(tuning: Tuning) -> float:
    """Fewer than it affords on its share of the patches, since it ends on whole images."""
    return tuning.epochs * (1 - WHOLE_IMAGES_SHARE * (1 - tuning.patches))


def is_worth_tuning(images: float, batch_size: int) -> bool:
    return images >= _FEWEST_STEPS * batch_size


def batch_and_slice(
    images: float, per_second: float, workers: int, networked: bool, batch_norm: bool
) -> tuple[int, int]:
    """For a run that sees `images`, `per_second`, on `workers` of one machine or of a `networked` team."""
    least = 32 if batch_norm else 8  # BatchNorm needs that many for its statistics
    wanted = max(64 if batch_norm else 32, images / _MOST_STEPS, networked * per_second * _STEP_SECONDS_ON_A_NETWORK)
    batch = max(2 ** round(math.log2(max(16, min(wanted, images / _ENOUGH_STEPS, 256)))), least * workers)
    # Machines of unequal speeds need several slices each to share a step well, and more machines may come.
    slices = max(2, workers) * (3 if networked else 1)
    return batch, least if batch_norm else min(64, max(least, 2 ** int(math.log2(max(1, batch / slices)))))
