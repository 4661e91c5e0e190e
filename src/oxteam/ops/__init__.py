"""Fused image operators."""

from oxteam.ops.functions import normalize, to_normalized, to_tensor
from oxteam.ops.modules import Normalize, ToNormalized, ToTensor
from oxteam.ops.vegetation import vegetation_mask

__all__ = ["Normalize", "ToNormalized", "ToTensor", "normalize", "to_normalized", "to_tensor", "vegetation_mask"]
