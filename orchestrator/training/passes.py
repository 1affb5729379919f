"""One pass over a split, without training."""

from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from typing import TYPE_CHECKING, Any

import torch

from ..worker.context import Run
from .data import Feed, Position, to_device
from .metrics import Meter, means, merge
from .randomness import derive, seed_all
from .stepping import Stepper

if TYPE_CHECKING:
    from .solver import Solver


def own_batches(
    solver: "Solver", feed: Feed, run: Run, is_alone: bool = False
) -> Iterator[tuple[Any, int | None]]:
    """This rank's batches of one pass, each with its size, which is 0 for a filler.

    With `is_alone`, the ranks need not keep in step, if the feed allows that.
    """
    shares = feed.shares_alone() if is_alone else feed.shares(Position(), None)
    with closing(shares):
        for share in shares:
            seed_all(
                derive(solver.settings.seed, feed.plan.split, share.after.offset, feed.plan.rank),
                solver.device,
            )
            for batch, size in zip(share.batches, share.sizes, strict=True):
                run.progressed()
                yield to_device(batch, solver.device), size


def run_steps(
    solver: "Solver",
    feed: Feed,
    run: Run,
    stepper: Stepper,
    check_in: Callable[[], None],
    seed: int = 0,
) -> dict[str, float]:
    """The means of `step` over one pass and all ranks. A `seed` gives it other random numbers than usual."""
    meter, mesh = Meter(), solver.runtime.mesh
    # torch's compiler would trace the code that watches a bare loss.
    is_eager = solver.settings.compile and stepper.is_bare is not False
    with torch.compiler.set_stance("force_eager") if is_eager else nullcontext():
        for batch, size in own_batches(solver, feed, run):
            if seed:
                seed_all(derive(torch.initial_seed(), seed), solver.device)
            step = mesh.run_step(
                lambda batch, size=size: stepper.run(solver.step, batch, size),  # type: ignore[misc]
                batch,
            )
            if size != 0 and mesh.counts:
                meter.add(step)
            check_in()
    return means(merge(solver.runtime.control_group.gather(meter.totals())))
