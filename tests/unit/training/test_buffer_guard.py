import math

import torch

from orchestrator.training.updates import BufferGuard


def test_buffers_are_put_back_without_reading_the_verdict():
    """On a GPU it is a tensor."""
    model = torch.nn.BatchNorm1d(2)
    guard = BufferGuard(model)
    for is_finite, batches in [(True, 1), (False, 1), (True, 2)]:
        guard.remember()
        model(torch.randn(4, 2) * (1 if is_finite else math.nan))
        guard.restore_unless(torch.tensor(is_finite))
        assert (int(model.num_batches_tracked), bool(model.running_var.isfinite().all())) == (
            batches,
            True,
        )
