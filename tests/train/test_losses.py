"""Every loss of torch's, over the rows that have a target, against a plain loop."""

import pytest
import torch
import torch.nn.functional as F
from plain_fit import Job, assert_as_in_a_plain_loop, warnings_in
from torch.utils.data import TensorDataset
from toys import points

from oxteam.train.worker import divisors

pytestmark = pytest.mark.usefixtures("one_thread")

CLASS_WEIGHTS = torch.tensor([0.2, 1, 5], dtype=torch.float64)


def signs(y):
    return y[:, 0].sign()


def ctc(o, y):
    lengths = torch.full((len(o),), 3), torch.ones(len(o), dtype=torch.int64)
    return torch.stack([o, -o, 2 * o]).log_softmax(2), 1 + (y[:, :1] > 0).long(), *lengths


# From outputs and real numbers of the same shape, each loss's arguments.
ARGUMENTS = {
    **dict.fromkeys([F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss], lambda o, y: (o, y)),
    **dict.fromkeys([F.soft_margin_loss, F.hinge_embedding_loss], lambda o, y: (o, y.sign())),
    **dict.fromkeys([F.cross_entropy, F.multi_margin_loss], lambda o, y: (o, y.argmax(1))),
    **dict.fromkeys([F.binary_cross_entropy_with_logits, F.multilabel_soft_margin_loss], lambda o, y: (o, y.sigmoid())),
    **dict.fromkeys([F.triplet_margin_loss, F.triplet_margin_with_distance_loss], lambda o, y: (o, y, -y)),
    F.nll_loss: lambda o, y: (o.log_softmax(1), y.argmax(1), CLASS_WEIGHTS),
    F.binary_cross_entropy: lambda o, y: (o.sigmoid(), y.sigmoid()),
    F.kl_div: lambda o, y: (o.log_softmax(1), y.softmax(1)),
    F.poisson_nll_loss: lambda o, y: (o, y.abs()),
    F.gaussian_nll_loss: lambda o, y: (o, y, torch.ones_like(y)),
    F.margin_ranking_loss: lambda o, y: (o[:, 0], o[:, 1], signs(y)),
    F.cosine_embedding_loss: lambda o, y: (o, y, signs(y)),
    F.multilabel_margin_loss: lambda o, y: (o, torch.stack([y.argmax(1), *[-signs(y).abs().long()] * 2], 1)),
    F.ctc_loss: ctc,
}
if hasattr(F, "linear_cross_entropy"):
    ARGUMENTS[F.linear_cross_entropy] = lambda o, y: (o, CLASS_WEIGHTS.diag(), y.argmax(1))


def job(loss):
    x = points(100).tensors[0]
    y = x[:, 3:].clone()
    y[16:37], y[x[:, 0] > 0.5] = torch.nan, torch.nan
    assert not y[96:].isnan().all()  # or the plain loop would take a loss over nothing

    def over_known(output, target):
        known = ~target[:, 0].isnan()
        return loss(output[known], target[known]) if known.any() or loss.takes_none else output[known].sum()

    return lambda: Job(dataset=TensorDataset(x, y), loss=over_known)


def test_none_is_left_out():
    assert ARGUMENTS.keys() == divisors._LOSSES.keys()


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("function", ARGUMENTS, ids=lambda function: function.__name__)
def test_over_masked_targets(capsys, function, reduction):
    def loss(output, target):
        return function(*ARGUMENTS[function](output, target), reduction=reduction) / (1 if reduction == "mean" else 30)

    loss.takes_none = function is not F.ctc_loss
    assert_as_in_a_plain_loop(job(loss), None)
    assert warnings_in(capsys) == []


@pytest.mark.parametrize("function", [F.multi_margin_loss, F.multilabel_margin_loss])
def test_a_sum_over_nothing_is_zero_where_torch_leaves_it_unset(function):
    scores = torch.zeros(0, 3, dtype=torch.float64)
    for _ in range(20):
        torch.full((), 7.0, dtype=torch.float64)  # leaves memory for the next result
        with divisors.Divisors():
            assert function(*ARGUMENTS[function](scores, scores), reduction="sum") == 0


@pytest.mark.parametrize(
    "loss",
    [
        lambda o, y: F.mse_loss(o, y, weight=y.abs()),
        lambda o, y: F.l1_loss(o, y, weight=y.abs()),
        lambda o, y: F.huber_loss(o, y, weight=y.abs()),
        lambda o, y: F.kl_div(o.log_softmax(1), y.softmax(1), reduction="batchmean"),
        lambda o, y: F.cross_entropy(o, y.softmax(1), CLASS_WEIGHTS),
        lambda o, y: {"first": F.mse_loss(o, y), "second": F.l1_loss(o[:, 0], y[:, 0])},
    ],
    ids=["weighted mse", "weighted l1", "weighted huber", "batchmean", "probabilities", "two terms"],
)
def test_with_options(capsys, loss):
    def summed(output, target):
        return sum(value.values()) if isinstance(value := loss(output, target), dict) else value

    summed.takes_none = True
    assert_as_in_a_plain_loop(job(summed), None)
    assert warnings_in(capsys) == []


def test_a_summed_loss_is_validated_as_for_one_batch():
    def make():
        return Job(loss=torch.nn.CrossEntropyLoss(reduction="sum"), options={"validation": points(70)})

    trained, result = assert_as_in_a_plain_loop(make, None, epochs=3)
    inputs, targets = points(70).tensors
    assert result.history[-1]["val_loss"] == pytest.approx(48 * F.cross_entropy(trained.model(inputs), targets).item())
