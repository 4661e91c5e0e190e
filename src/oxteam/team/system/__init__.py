"""This machine: its cores, memory and GPUs, and the limits that its owner sets."""
