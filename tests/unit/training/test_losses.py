"""Telling from a loss whether it is a mean, and of how many things."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from orchestrator import Step
from orchestrator.errors import UsageError
from orchestrator.training.losses import CountWatch, count_in_graph, require_sum


def outputs():
    torch.manual_seed(0)
    return torch.randn(8, 16, requires_grad=True) * 1, torch.arange(8)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: F.cross_entropy(x, y),
        lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1),
        lambda x, y: F.cross_entropy(x.view(8, 8, 2), y[:, None].expand(8, 2)),
        lambda x, y: F.mse_loss(x, x.detach() + 1),
        lambda x, y: F.l1_loss(x, x.detach() + 1),
        lambda x, y: F.binary_cross_entropy_with_logits(x, x.detach().sigmoid()),
        lambda x, y: F.kl_div(x.log_softmax(1), x.detach().softmax(1), reduction="batchmean"),
        lambda x, y: -x.sum(1).mean(),
        lambda x, y: x.sum() / len(x),
        lambda x, y: (F.cross_entropy(x, y) + 0.1 * x.square().mean()).double(),
    ],
)
def test_what_is_plainly_a_mean(loss):
    with pytest.raises(UsageError, match="is a mean"):
        require_sum(Step(loss(*outputs()), 8))
    require_sum(Step(loss(*outputs()), 1))
    require_sum(Step(loss(*outputs()) * 8, 8))
    require_sum(Step.mean(loss(*outputs()), torch.tensor(8)))


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: F.cross_entropy(x, y, reduction="sum"),
        lambda x, y: F.cross_entropy(x, y, reduction="sum", label_smoothing=0.1),
        lambda x, y: F.cross_entropy(x, y, reduction="sum") + x.square().mean(),
        lambda x, y: x.mean(1).sum(),
        lambda x, y: x.sum(0).mean(),
        lambda x, y: x.sum() / 16,
        lambda x, y: x[:, :8].sum() / 8,
        lambda x, y: F.mse_loss(x[:, :8], x.detach()[:, 8:], reduction="sum") / 8,
        lambda x, y: 8 * F.cross_entropy(x, y) + x.mean(),
        lambda x, y: x.sum() / x.abs().sum(),
        lambda x, y: 3 / x.sum(),
    ],
)
def test_what_may_be_a_sum(loss):
    assert require_sum(Step(loss(*outputs()), 8)) is None


@pytest.mark.parametrize(
    ("loss", "count"),
    [
        (lambda x, y: F.cross_entropy(x, y, ignore_index=3), 7),
        (lambda x, y: F.cross_entropy(x, y, ignore_index=3, label_smoothing=0.1), 7),
        (lambda x, y: F.nll_loss(x, y, torch.arange(16.0)), 28),
        (lambda x, y: x[y > 2].mean() + 2 * F.cross_entropy(x, y), 8),
        (lambda x, y: x[y > 2].square().mean().float(), 80),
        (lambda x, y: nn.MSELoss()(x[y > 2], x.detach()[y > 2]), 80),
        (lambda x, y: nn.L1Loss()(x[y > 2], x.detach()[y > 2]), 80),
        (lambda x, y: (x[:, 0] * (y > 2)).sum() / (y > 2).sum(), 5),
        (lambda x, y: F.cross_entropy(x, y, reduction="sum") / 7, 7),
        (lambda x, y: nn.MSELoss()(x, x.detach()), None),
        (lambda x, y: x.square().mean(0).mean(), None),
        (lambda x, y: torch.stack([x.mean(), x.abs().mean()]).mean(), None),
        (lambda x, y: x.square().sum() / 2 / len(x), None),
        (lambda x, y: x.sum(), None),
    ],
)
def test_training_and_validation_weigh_a_bare_loss_alike(loss, count):
    assert count_in_graph(loss(*outputs())) == count
    with torch.no_grad(), CountWatch() as watch:
        result = loss(*outputs())
    assert watch.count(result) == count


def test_a_loss_may_be_added_up_in_a_long_loop():
    logits, targets = outputs()
    assert count_in_graph(sum(F.cross_entropy(logits, targets) for _ in range(3000))) == 8


def test_the_mean_of_no_tokens_counts_for_nothing():
    logits, _ = outputs()
    step = Step.mean(F.cross_entropy(logits, torch.full((8,), -100)), torch.tensor(0))
    assert step.loss == 0
    assert not torch.autograd.grad(step.loss, logits)[0].any()
