"""Kernels: a function of one cell, compiled for CPUs, GPUs and browsers, and shared out in tiles."""
