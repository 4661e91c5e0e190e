"""Data-parallel training of any PyTorch model. docs/architecture.md describes a step."""
