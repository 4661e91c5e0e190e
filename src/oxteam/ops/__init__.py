"""Fused operators, for images and for graphs."""

from oxteam.ops.functions import normalize, to_normalized, to_tensor
from oxteam.ops.modules import Normalize, ToNormalized, ToTensor
from oxteam.ops.segments import segment_sum
from oxteam.ops.vegetation import vegetation_mask

__all__ = [
    "Normalize",
    "ToNormalized",
    "ToTensor",
    "normalize",
    "segment_sum",
    "to_normalized",
    "to_tensor",
    "vegetation_mask",
]
