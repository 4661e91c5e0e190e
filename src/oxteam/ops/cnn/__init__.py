"""The layers of convolutional networks, on a CPU. docs/architecture.md describes the kernels."""
