"""`orch predict`: inputs in batches, and a line of JSON for each."""

import itertools
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..errors import UsageError
from ..experiment.task import Task
from ..text import count, say
from ..training.solver import Solver
from ..training.stages import evaluating
from ..worker.context import Run
from .outputs import as_json, json_line

logger = logging.getLogger(__name__)

LOG_SECONDS = 30
_ADVICE = "Return a list with one output for each input."


def _is_sequence(value: Any) -> bool:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        return False
    return getattr(value, "ndim", 1) != 0


def _predict_batch(solver: Solver, batch: list[Any]) -> list[str]:
    """The lines for a batch."""
    inputs = [as_json(value, lenient=True) for value in batch]  # The solver may change them.
    returned: Any = solver.predict_batch(batch)
    method = f"{type(solver).__name__}.predict_batch()"
    if not _is_sequence(returned):
        raise UsageError(f"{method} returned a {type(returned).__name__}. {_ADVICE}")
    outputs = list(returned)
    if len(outputs) != len(inputs):
        numbers = f"{count(len(outputs), 'output')} for {count(len(inputs), 'input')}"
        raise UsageError(f"{method} gave {numbers}. {_ADVICE}")
    try:
        return [
            json_line({"input": value, "output": as_json(output)})
            for value, output in zip(inputs, outputs, strict=True)
        ]
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"An output of {method} can't be written as JSON: {error}. "
            "Return text, numbers, tensors, lists or dicts."
        ) from None


def predict(
    solver: Solver, run: Run, task: Task, values: Iterable[Any], write: Callable[[list[str]], None]
) -> int:
    """Call `write` with the lines of each batch, and return how many inputs there were."""
    batch_size = task.batch_size or solver.settings.dataset.batch_size_of("generate")
    remaining = iter(values)
    total = 0
    last_report = time.monotonic()
    report = logger.info if run.attempt else say
    with evaluating(solver, "predict"):
        while batch := list(itertools.islice(remaining, batch_size)):
            lines = _predict_batch(solver, batch)
            write(lines)
            total += len(lines)
            run.progressed()
            if (run.attempt or task.output) and time.monotonic() - last_report > LOG_SECONDS:
                report(f"{count(total, 'prediction')} so far.")
                last_report = time.monotonic()
    return total
