"""What a training's log says: first what it will read and which weights it will judge, then how far it is."""

import logging
import time
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from ..errors import UsageError
from ..experiment.attempt import TRAIN
from ..text import count
from .data import length, stage_of

if TYPE_CHECKING:
    from .solver import Solver

logger = logging.getLogger(__name__)


def _size(solver: "Solver", name: str) -> str:
    source = solver.datasets.get(name)
    size = length(source.dataset if isinstance(source, DataLoader) else source)
    limit = solver.settings.dataset.num_samples_of(stage_of(name))
    if size is None:
        return f"{name} is a stream" + (
            f", cut to {count(limit, 'sample')}" if limit else " of unknown length"
        )
    if limit and limit < size:
        return f"{name} has {count(limit, 'sample')} (num_samples, of {size:,})"
    return f"{name} has {count(size, 'sample')}"


def _extent(solver: "Solver") -> str:
    feed, optim = solver.orch_feeds.get(TRAIN, trains=True), solver.settings.optim
    in_a_pass, epochs = feed.expected_steps(), count(optim.epochs, "epoch")
    steps = optim.updates_per_epoch or in_a_pass
    length = count(steps, "update") if steps else "one pass each"
    if not optim.updates_per_epoch:
        passes = f"{optim.epochs} {'pass' if optim.epochs == 1 else 'passes'} over the train split"
    elif in_a_pass:
        share = optim.epochs * optim.updates_per_epoch / in_a_pass
        passes = f"{share:.3g} {'pass' if share == 1 else 'passes'} over the train split"
        passes += f", so only {share:.1%} of it is ever seen" * (share < 1)
    else:
        passes = "as much of the stream as that takes"
    return f"Training: {epochs} of {length}: {passes}."


def _judging(solver: "Solver") -> str:
    ema, best = solver.settings.optim.ema, solver.settings.best
    if not solver.has_stage("valid") or solver.settings.valid.every == 0:
        return f"No validation, so the {'EMA' if ema.use else 'last'} weights are the result."
    weights = (
        f"the EMA of the weights (decay {ema.decay:g})"
        if ema.use
        else "the model's own weights, with no EMA"
    )
    extreme = "lowest" if best.direction == "min" else "highest"
    return f"Validation uses {weights}. The best state has the {extreme} {best.name}."


def log_overview(solver: "Solver") -> None:
    """All ranks call it together."""
    if solver.datasets:
        logger.info("Data: %s.", "; ".join(_size(solver, name) for name in solver.datasets))
    has_own_loop = solver.overrides(TRAIN) or solver.overrides("run")
    with (
        suppress(UsageError) if has_own_loop else nullcontext()
    ):  # That may read its data in its own way.
        logger.info("%s", _extent(solver))
    logger.info("%s", _judging(solver))


class ProgressLines:
    """Those of one epoch."""

    def __init__(self, solver: "Solver", steps: int | None) -> None:
        self._solver, self._steps = solver, steps
        self._started, self._first = time.monotonic(), solver.progress.epoch_step

    def is_due(self) -> bool:
        """The same on all ranks. An epoch of unknown length has one every 10 steps, then every 100, then 1,000."""
        lines, step = self._solver.settings.logging.log_updates, self._solver.progress.epoch_step
        if not lines:
            return False
        every = (
            -(-self._steps // lines)
            if self._steps
            else min(1000, max(10, 10 ** (len(str(step)) - 1)))
        )
        return step % every == 0 and step != self._steps

    def log(self, metrics: dict[str, Any]) -> None:
        solver, step = self._solver, self._solver.progress.epoch_step
        speed = (step - self._first) / (time.monotonic() - self._started)
        parts = [
            f"Epoch {solver.epoch}",
            f"{step}/{self._steps or '?'}",
            f"{speed:{'.1f' if speed >= 1 else '.2g'}} steps/s",
        ]
        parts += [f"{key} {value}" for key, value in solver.formatter(metrics).items()]
        logger.info("Train | %s", " | ".join(parts))
