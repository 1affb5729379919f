import math

import pytest
import torch

from orchestrator.config.settings import Schedule
from orchestrator.training.optimizers import Scheduler


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.7, 0.4]),
        ("cosine", [0.5, 1, 1, 0.775, 0.325]),
        ("inverse_sqrt", [0.5, 1, 1, math.sqrt(2 / 3), math.sqrt(2 / 4)]),
    ],
)
def test_the_rate_warms_up_and_then_decays(name, expected):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler = Scheduler(optimizer, Schedule(name=name, warmup=2, min_ratio=0.1), lambda: 5)
    rates = []
    for _ in expected:
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    assert rates == pytest.approx(expected)
