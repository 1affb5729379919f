"""One pass over a split, without training."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from ..errors import UsageError
from ..worker.context import Run
from .attention import attention_backend
from .data import Feed, Position, to_device
from .layers import eval_mode
from .metrics import Meter, means_over_ranks
from .randomness import derive, preserved_rng, seed_all
from .stepping import StepRunner

if TYPE_CHECKING:
    from .solver import Solver


@contextmanager
def evaluating(solver: "Solver", stage: str) -> Iterator[None]:
    """Eval mode, no gradients, and the same random numbers each time, so that results compare."""
    with (
        eval_mode(solver.model),
        torch.no_grad(),
        preserved_rng(solver.device),
        attention_backend(solver.settings.efficient_attention_backend),
        solver.runtime.autocast(),
    ):
        solver.runtime.seed(solver.settings.seed, stage)
        yield


def _batches(
    solver: "Solver", feed: Feed, run: Run, is_alone: bool = False
) -> Iterator[tuple[Any, int | None]]:
    """Yield this rank's batches of one pass, each with its size, which is 0 for a filler.

    With `is_alone`, the ranks need not keep in step, if the feed allows that.
    """
    shares = feed.shares_alone() if is_alone else feed.shares(Position(), None)
    with closing(shares):
        for share in shares:
            seed = derive(solver.settings.seed, feed.plan.split, share.after.offset, feed.plan.rank)
            seed_all(seed, solver.device)
            for batch, size in zip(share.batches, share.sizes, strict=True):
                run.progressed()
                yield to_device(batch, solver.device), size


def batches_without_fillers(solver: "Solver", split: str, run: Run) -> Iterator[Any]:
    """Yield this rank's batches of one pass, for the user's own loop."""
    runs_together = solver.strategy.orch_runs_together
    for batch, size in _batches(solver, solver.orch_feeds.get(split), run, not runs_together):
        if size != 0:
            yield batch
        elif runs_together:
            raise UsageError(
                f"The last {split} batch has nothing for rank {solver.rank}, and with shards all "
                f"ranks must run the model together. Use self.measure({split!r}), or change "
                f"dataset.{split}.batch_size."
            )


def run_steps(
    solver: "Solver",
    feed: Feed,
    run: Run,
    runner: StepRunner,
    check_in: Callable[[], None],
    seed: int = 0,
) -> dict[str, float]:
    """The means of `step` over one pass and all ranks. A `seed` gives it other random numbers."""
    meter, mesh = Meter(), solver.runtime.mesh
    # torch's compiler would trace the code that watches a bare loss.
    is_eager = solver.settings.compile and runner.is_bare is not False
    with torch.compiler.set_stance("force_eager") if is_eager else nullcontext():
        for batch, size in _batches(solver, feed, run):
            if seed:
                seed_all(derive(torch.initial_seed(), seed), solver.device)
            with mesh.sharded_loss():
                step = mesh.take_step(partial(runner.run, solver.step, size=size), batch)
            if size != 0 and mesh.is_counted:
                meter.add(step)
            check_in()
    return means_over_ranks(meter.totals(), solver.runtime.control_group)
