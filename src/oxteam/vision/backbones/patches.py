"""Training a vision transformer on a random part of each image's patches, which costs that part of the time."""

from collections.abc import Iterator
from contextlib import contextmanager

from timm.layers import PatchDropout
from timm.models.vision_transformer import VisionTransformer
from torch import nn


def patch_size(network: nn.Module) -> int | None:
    """In pixels. None unless the network can do without some of its patches."""
    return int(network.patch_embed.patch_size[0]) if isinstance(network, VisionTransformer) else None


@contextmanager
def dropping_patches(network: nn.Module, kept: float) -> Iterator[None]:
    """In training mode only."""
    if kept == 1 or not isinstance(network, VisionTransformer):
        yield
        return
    before, network.patch_drop = network.patch_drop, PatchDropout(1 - kept, network.num_prefix_tokens)
    try:
        yield
    finally:
        network.patch_drop = before
