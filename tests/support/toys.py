"""Small float64 models and data, and the plain PyTorch loop that the engine must agree with."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BOUND = 1e-9


def points(rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(rows, 6, dtype=torch.float64, generator=generator)
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def seeded(make):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return make().double()


def mlp():
    return seeded(lambda: nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3)))


def noisy_mlp():
    def make():
        return nn.Sequential(nn.Linear(6, 16, bias=False), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 3))

    return seeded(make)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)


def plain_loop(model, dataset, optimizer, *, epochs, batch_size, loss=F.cross_entropy, step=None, **extras):
    losses = []
    for _ in range(epochs):
        for batch in DataLoader(dataset, batch_size, collate_fn=extras.get("collate_fn")):
            optimizer.zero_grad()
            value = step(model, batch) if step else loss(model(batch[0]), batch[1])
            value.backward()
            if "clip_grad_norm" in extras:
                nn.utils.clip_grad_norm_(model.parameters(), extras["clip_grad_norm"])
            optimizer.step()
            if "scheduler" in extras:
                extras["scheduler"].step()
            losses.append(value.item())
    return losses


def assert_same(actual, expected):
    if hasattr(actual, "state_dict"):
        actual, expected = actual.state_dict(), expected.state_dict()
    torch.testing.assert_close(actual, expected, rtol=0, atol=BOUND)
