"""What a training's log says: first what it will read and validate, then how far it is."""

import logging
import time
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.utils.data import DataLoader

from ..errors import UsageError
from ..experiment.attempt import TRAIN
from ..text import count
from .data import length, stage_of
from .stages import is_on

if TYPE_CHECKING:
    from .solver import Solver

logger = logging.getLogger(__name__)


def print_model(model: nn.Module) -> None:
    """Print a model's modules and its size."""
    parameters = list(model.parameters())
    total = sum(parameter.numel() for parameter in parameters)
    trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    megabytes = sum(parameter.nbytes for parameter in parameters) / 1e6
    print(f"{model}\n{total:,} parameters, {trained:,} trained, {megabytes:,.3f} MB")


def log_rank(solver: "Solver") -> None:
    """Log which XP and rank this process is, and where it computes."""
    rank = f"rank {solver.rank} of {solver.world_size}"
    logger.info("XP %s, %s, on %s in %s", solver.xp.sig, rank, solver.device, solver.dtype)


def log_overview(solver: "Solver") -> None:
    """Log the data, the length of training and what is validated. All ranks call it together."""
    if solver.datasets:
        logger.info("Data: %s.", "; ".join(_split_size(solver, name) for name in solver.datasets))
    has_own_loop = solver.overrides(TRAIN) or solver.overrides("run")
    with suppress(UsageError) if has_own_loop else nullcontext():  # It may read in its own way.
        logger.info("%s", _training_length(solver))
    logger.info("%s", _validation(solver))


def _split_size(solver: "Solver", name: str) -> str:
    source = solver.datasets.get(name)
    size = length(source.dataset if isinstance(source, DataLoader) else source)
    limit = solver.settings.dataset.num_samples_of(stage_of(name))
    if size is None and limit:
        return f"{name} is a stream, cut to {count(limit, 'sample')}"
    if size is None:
        return f"{name} is a stream of unknown length"
    if limit and limit < size:
        return f"{name} has {count(limit, 'sample')} (num_samples, of {size:,})"
    return f"{name} has {count(size, 'sample')}"


def _training_length(solver: "Solver") -> str:
    optim = solver.settings.optim
    steps_per_pass = solver.orch_feeds.get(TRAIN, trains=True).expected_steps()
    steps = optim.updates_per_epoch or steps_per_pass
    epoch_length = count(steps, "update") if steps else "one pass each"
    if not optim.updates_per_epoch:
        data = f"{optim.epochs} {'pass' if optim.epochs == 1 else 'passes'} over the train split"
    elif steps_per_pass:
        passes = optim.epochs * optim.updates_per_epoch / steps_per_pass
        data = f"{passes:.3g} {'pass' if passes == 1 else 'passes'} over the train split"
        if passes < 1:
            data += f", so only {passes:.1%} of it is ever seen"
    else:
        data = "as much of the stream as that takes"
    return f"Training: {count(optim.epochs, 'epoch')} of {epoch_length}: {data}."


def _validation(solver: "Solver") -> str:
    ema, best = solver.settings.optim.ema, solver.settings.best
    if not is_on(solver, "valid"):
        return f"No validation, so the {'EMA' if ema.use else 'last'} weights are the result."
    weights = "the model's own weights, with no EMA"
    if ema.use:
        weights = f"the EMA of the weights (decay {ema.decay:g})"
    extreme = "lowest" if best.direction == "min" else "highest"
    return f"Validation uses {weights}. The best state has the {extreme} {best.name}."


class ProgressLines:
    """The log lines that tell how far one epoch is. `steps` is its length, if that is known."""

    def __init__(self, solver: "Solver", steps: int | None) -> None:
        self._solver = solver
        self._steps = steps
        self._first_step = solver.progress.epoch_step
        self._started = time.monotonic()

    def is_due(self) -> bool:
        """Whether this step gets a line. The answer is the same on all ranks."""
        lines, step = self._solver.settings.logging.log_updates, self._solver.progress.epoch_step
        if not lines or step == self._steps:
            return False
        if self._steps:
            return step % -(-self._steps // lines) == 0
        power_of_ten = 10 ** (len(str(step)) - 1)
        return step % min(1000, max(10, power_of_ten)) == 0

    def log(self, metrics: dict[str, Any]) -> None:
        solver, step = self._solver, self._solver.progress.epoch_step
        speed = (step - self._first_step) / (time.monotonic() - self._started)
        parts = [
            f"Epoch {solver.epoch}",
            f"{step}/{self._steps or '?'}",
            f"{speed:{'.1f' if speed >= 1 else '.2g'}} steps/s",
            *(f"{key} {value}" for key, value in solver.formatter(metrics).items()),
        ]
        logger.info("Train | %s", " | ".join(parts))
