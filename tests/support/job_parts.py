"""Layers, losses, optimizers and datasets of the kinds that users write."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, TensorDataset
from toys import points


def with_layer(layer, width=6):
    return nn.Sequential(nn.Linear(6, width), layer, nn.Tanh(), nn.Linear(width, 3)).double()


def partly_known():
    """Regression targets, of which the second slice has none and the others have different numbers."""
    x = points(100).tensors[0]
    y = x[:, 3:].clone()
    y[16:37], y[x[:, :3] > 0.5] = torch.nan, torch.nan
    return TensorDataset(x, y)


def tokens():
    ids = torch.arange(100) * 7 % 41
    return TensorDataset(ids, ids % 3)


class Adapter(nn.Linear):
    """Merges its low-rank part into its weight for evaluation."""

    def __init__(self):
        super().__init__(6, 6)
        self.requires_grad_(False)
        self.down, self.up, self.merged = nn.Parameter(torch.randn(2, 6)), nn.Parameter(torch.zeros(6, 2)), False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data.add_(self.up.data @ self.down.data, alpha=-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.down.T @ self.up.T)


class Stateful(nn.Module):
    """`update(self, x)` changes its buffer, on which its output depends."""

    def __init__(self, start, update, persistent=True):
        super().__init__()
        self.update = update
        self.register_buffer("kept", start, persistent)

    def forward(self, x):
        shift = 0 if self.kept is None else self.kept.double().sum().sin()
        if self.training:
            self.update(self, x.detach())
        return x + shift


def assigning(function):
    return lambda layer, x: setattr(layer, "kept", function(layer.kept, x))


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3, dtype=torch.float64))

    def forward(self, output, target):
        loss = F.cross_entropy(output - self.centre, target)
        self.centre = 0.9 * self.centre + 0.1 * output.detach().mean(0)
        return loss


class WithTeacher(nn.Module):
    """The teacher follows the student by `follow(teacher's, student's)`, from step `start` on."""

    def __init__(self, follow, start=0, width=6):
        super().__init__()
        self.follow, self.start = follow, start
        self.student, self.teacher = nn.Linear(width, width), nn.Linear(width, width).requires_grad_(False)
        self.teacher.load_state_dict(self.student.state_dict())
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        with torch.no_grad():
            if self.steps >= self.start:
                self.follow(self.teacher.weight, self.student.weight)
            self.steps += 1
        return self.student(x) + self.teacher(x)


FOLLOWING = {
    "in place": lambda slow, fast: slow.lerp_(fast, 0.1),
    "through data": lambda slow, fast: slow.data.lerp_(fast.data, 0.1),
    "by assigning data": lambda slow, fast: setattr(slow, "data", slow.data.lerp(fast.data, 0.1)),
}


class Averaging:
    """A wrapper that is no torch Optimizer, passes attributes on, and keeps state that no state_dict has."""

    def __init__(self, inner):
        self.inner, self.steps = inner, 0
        self.slow = {each: each.detach().clone() for group in inner.param_groups for each in group["params"]}

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def zero_grad(self):
        self.inner.zero_grad()

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.steps += 1
        for parameter, slow in self.slow.items() if self.steps % 2 == 0 else ():
            parameter.copy_(slow.lerp_(parameter, 0.5))


class Sharing(torch.optim.Optimizer):
    """A wrapper that shares its inner optimizer's groups, and counts in an attribute."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.param_groups, self.steps = inner, inner.param_groups, 0

    def step(self):
        self.steps += 1
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.grad.div_(self.steps)
        self.inner.step()


class ByEpoch(Dataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 100

    def __getitem__(self, row):
        x = torch.from_numpy(np.random.default_rng([self.epoch, row]).normal(size=6))
        return x, x[:3].argmax()


class OwnGenerator(ByEpoch):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __getitem__(self, row):
        return torch.from_numpy(self.generator.normal(size=6)), row % 3


def batch_dice(output, target):
    predicted, truth = output.sigmoid(), F.one_hot(target, 3)
    return 1 - (2 * (predicted * truth).sum(0) / (predicted + truth).sum(0)).mean()


def in_batch_negatives(output, target):
    return F.cross_entropy(output @ output.flip(1).T, torch.arange(len(output)))
