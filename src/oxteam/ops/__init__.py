"""Fused operators, for images, convolutional networks and graphs."""

from oxteam.ops.cnn.api import accelerate, conv2d
from oxteam.ops.functions import normalize, to_normalized, to_tensor
from oxteam.ops.modules import Normalize, ToNormalized, ToTensor
from oxteam.ops.segments import segment_sum
from oxteam.ops.vegetation import vegetation_mask

__all__ = [
    "Normalize",
    "ToNormalized",
    "ToTensor",
    "accelerate",
    "conv2d",
    "normalize",
    "segment_sum",
    "to_normalized",
    "to_tensor",
    "vegetation_mask",
]
