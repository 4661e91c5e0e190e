"""The operators as steps of a torchvision pipeline. Targets that follow the image pass through."""

from typing import Any

import torch
from torch import nn

from oxteam.ops import arguments, functions
from oxteam.ops.arguments import Images, PerChannel


class ToTensor(nn.Module):
    """`to_tensor`, in place of torchvision's `ToTensor`."""

    def forward(self, images: Images, *targets: Any) -> Any:
        return _followed_by(functions.to_tensor(images), targets)


class _WithStatistics(nn.Module):
    def __init__(self, mean: PerChannel, std: PerChannel) -> None:
        super().__init__()
        self.mean, self.std = arguments.statistics(mean, std, channels=None)

    def extra_repr(self) -> str:
        return f"mean={self.mean}, std={self.std}"


class Normalize(_WithStatistics):
    """`normalize`, in place of torchvision's `Normalize`."""

    def forward(self, x: torch.Tensor, *targets: Any) -> Any:
        return _followed_by(functions.normalize(x, self.mean, self.std), targets)


class ToNormalized(_WithStatistics):
    """`to_normalized`, in place of both."""

    def forward(self, images: Images, *targets: Any) -> Any:
        return _followed_by(functions.to_normalized(images, self.mean, self.std), targets)


def _followed_by(images: torch.Tensor, targets: tuple[Any, ...]) -> Any:
    return (images, *targets) if targets else images
