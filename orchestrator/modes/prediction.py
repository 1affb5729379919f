"""`orch predict`: inputs in batches, and a line of JSON for each."""

import itertools
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ..errors import UsageError
from ..experiment.task import Task
from ..text import count, say
from ..training.stages import evaluating
from ..worker.context import Run
from .outputs import as_json, json_line

if TYPE_CHECKING:
    from ..training.solver import Solver

logger = logging.getLogger(__name__)

LOG_SECONDS = 30


def _lines(solver: "Solver", batch: list[Any]) -> list[str]:
    shown = [
        as_json(one, lenient=True) for one in batch
    ]  # First, since the solver may change them.
    outputs: Any = solver.predict_batch(batch)
    method, wanted = (
        f"{type(solver).__name__}.predict_batch()",
        "Return a list with one output for each input.",
    )
    if (
        isinstance(outputs, str | bytes | Mapping)
        or not isinstance(outputs, Iterable)
        or getattr(outputs, "ndim", 1) == 0
    ):
        raise UsageError(f"{method} returned a {type(outputs).__name__}. {wanted}")
    if len(outputs := list(outputs)) != len(shown):
        raise UsageError(
            f"{method} gave {count(len(outputs), 'output')} for {count(len(shown), 'input')}. {wanted}"
        )
    try:
        return [
            json_line({"input": one, "output": as_json(its)})
            for one, its in zip(shown, outputs, strict=True)
        ]
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"An output of {method} can't be written as JSON: {error}. Return text, numbers, tensors, lists or dicts."
        ) from None


def predict(
    solver: "Solver", run: Run, task: Task, values: Iterable[Any], take: Callable[[list[str]], None]
) -> int:
    """Returns how many inputs there were. No more than a batch of them is in memory."""
    size = task.batch_size or solver.settings.dataset.batch_size_of("generate")
    rest, done, logged = iter(values), 0, time.monotonic()
    with evaluating(solver, "predict"):
        while batch := list(itertools.islice(rest, size)):
            take(lines := _lines(solver, batch))
            done += len(lines)
            run.progressed()
            if (run.attempt or task.output) and time.monotonic() - logged > LOG_SECONDS:
                (logger.info if run.attempt else say)(f"{count(done, 'prediction')} so far.")
                logged = time.monotonic()
    return done
