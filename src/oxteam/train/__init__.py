"""Data-parallel training of any PyTorch model. docs/architecture.md describes a step."""

# What a trainer imports, named here so that it can be loading before the driver has imported torch.
# Optimizers import torch._dynamo on first use, which takes seconds.
TRAINER_IMPORTS = ("oxteam.train.worker.main", "torch._dynamo")
