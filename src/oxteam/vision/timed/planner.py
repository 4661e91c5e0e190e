"""What a team can afford in its time. Pure functions of numbers; docs/architecture.md gives the reasons.

Work is counted in forward passes of one image, as that is what the team is measured on.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from oxteam.train.core.slice_size import AtMost
from oxteam.train.planner.cost_model import Candidate, StepSpec, efficient_batch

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
_FEWEST_STEPS_ON_A_NETWORK = 150  # with 60, the warm-up was too short for the larger rate, and the loss tripled
_SLICE_ON_A_NETWORK, _LARGEST_BATCH = 16, 256
_UPDATE_COST = 0.5  # of sending the gradient over loopback, which is how a worker's memory speed is known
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
    passes_an_image: float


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
    return Tuning(tuned, kept, epochs, kept * (1 + backward))


def epochs_seen(tuning: Tuning) -> float:
    """Fewer than it affords on its share of the patches, since it ends on whole images."""
    return tuning.epochs * (1 - WHOLE_IMAGES_SHARE * (1 - tuning.patches))


def is_worth_tuning(images: float, batch_size: int) -> bool:
    return images >= _FEWEST_STEPS * batch_size


def batch_and_slice(images: float, workers: int, batch_norm: bool) -> tuple[int, int]:
    """For a run that sees `images`, on `workers` of one machine."""
    least = 32 if batch_norm else 8  # BatchNorm needs that many for its statistics
    wanted = max(64 if batch_norm else 32, images / _MOST_STEPS)
    batch = max(2 ** round(math.log2(max(16, min(wanted, images / _ENOUGH_STEPS, _LARGEST_BATCH)))), least * workers)
    return batch, least if batch_norm else min(64, max(least, 2 ** int(math.log2(max(1, batch / max(2, workers))))))


def batch_and_slice_on_a_network(
    images: float, scoring: Sequence[Candidate], passes_an_image: float, gradient_bytes: int, batch_norm: bool
) -> tuple[int, int]:
    """For a team of machines, whose speeds are those of a forward pass.

    A larger batch spreads the exchange over more images, and lets unequal machines take fairer shares. It also leaves
    fewer steps, so it grows only as far as it must.
    """
    batch, slice_size = batch_and_slice(images, 1, batch_norm)
    slice_size = slice_size if batch_norm else AtMost(max(slice_size, _SLICE_ON_A_NETWORK))
    team = [
        replace(
            each,
            seconds_per_sample=each.seconds_per_sample * passes_an_image,
            update_seconds=each.on_cpu * _UPDATE_COST * gradient_bytes / each.loopback,
        )
        for each in scoring
    ]
    most = int(min(images / _FEWEST_STEPS_ON_A_NETWORK, max(_LARGEST_BATCH, 4 * slice_size * len(team))))
    step = StepSpec(batch, slice_size, gradient_bytes, by_sample=not batch_norm)
    larger = range(batch + slice_size, most + 1, slice_size)
    return efficient_batch(team, step, larger) if team else batch, slice_size
