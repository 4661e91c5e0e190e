"""Sharing a call out in tiles."""
