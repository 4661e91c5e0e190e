"""Weed maps: a large picture, labelled tile by tile."""
