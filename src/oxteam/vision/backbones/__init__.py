"""The networks that `--model` can name: finding them, loading their weights and dividing their layers."""

from oxteam.vision.backbones.attention import fastest_attention
from oxteam.vision.backbones.layers import blocks, depths, freeze_all_but_last
from oxteam.vision.backbones.patches import dropping_patches, patch_size
from oxteam.vision.backbones.sources import download, is_cached

__all__ = [
    "blocks",
    "depths",
    "download",
    "dropping_patches",
    "fastest_attention",
    "freeze_all_but_last",
    "is_cached",
    "patch_size",
]
