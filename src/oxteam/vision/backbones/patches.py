"""Training a vision transformer on a random part of each image's patches, which costs that part of the time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from timm.layers import PatchDropout
from timm.models.vision_transformer import VisionTransformer
from torch import nn


def patch_size(network: nn.Module) -> int | None:
    """In pixels. None unless the network can do without some of its patches."""
    return int(network.patch_embed.patch_size[0]) if isinstance(network, VisionTransformer) else None


class _VaryingPatchDropout(PatchDropout):
    def __init__(self, kept: Callable[[], float], num_prefix_tokens: int) -> None:
        super().__init__(num_prefix_tokens=num_prefix_tokens)
        self._kept = kept

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.prob = 1 - self._kept()
        return super().forward(x)


@contextmanager
def dropping_patches(network: nn.Module, kept: Callable[[], float]) -> Iterator[None]:
    """In training mode only. `kept` gives the share to keep, pass by pass."""
    if not isinstance(network, VisionTransformer):
        yield
        return
    before, network.patch_drop = network.patch_drop, _VaryingPatchDropout(kept, network.num_prefix_tokens)
    try:
        yield
    finally:
        network.patch_drop = before
