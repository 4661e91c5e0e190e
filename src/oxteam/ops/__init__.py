"""Fused tensor operators."""

from oxteam.ops.normalized import to_normalized

__all__ = ["to_normalized"]
