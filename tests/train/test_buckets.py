import numpy as np
import pytest
import torch
from torch import nn

from oxteam.train.allreduce.buckets import Gradients


@pytest.mark.parametrize("staged", [False, True], ids=["in place", "through the host, as on a GPU"])
def test_buckets_leave_whole_while_the_backward_pass_still_runs(staged):
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(3)))
    x = torch.randn(2, 1024, requires_grad=True)
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    gradients, events = Gradients(list(model.parameters()), torch.device("cpu"), staged), []

    def send(bucket):
        events.append(bucket)
        span = gradients.buckets[bucket]
        gradients.total[span] = gradients.own[span]

    model[0].register_full_backward_pre_hook(lambda *_: events.append("first layer begins"))
    gradients.send_when_whole(send)
    model(x).sum().backward()
    gradients.send_the_rest()
    gradients.hand_to_optimizer(2.0, np.ones(6, dtype=bool), exchanged=True)

    assert events.index(0) < events.index("first layer begins")
    torch.testing.assert_close([parameter.grad / 2 for parameter in model.parameters()], list(expected))
