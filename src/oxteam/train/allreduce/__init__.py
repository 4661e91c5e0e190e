"""Summing gradients across workers."""
