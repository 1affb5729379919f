"""The results of `orch eval`: one record for each name, beside the XP's history."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import RecordError, UsageError
from ..text import shorten, some
from ..util import records
from .attempt import EVAL
from .files import EVALUATIONS
from .history import flatten
from .state import State
from .task import Task, TaskRecord
from .xp import XP

PREFIX = f"{EVAL}."
MAX_NAME_CHARS = 60
_OF_SPEED = re.compile(
    r"\+*(device|num_threads|mp_start_method|efficient_attention_backend|compile"
    r"|dataset\.num_workers|dataset\.(\w+\.)?batch_size|optim\.grad_accumulation"
    r"|(logging|watchdog|fsdp|parallel)\.\w+)="
)
"""Overrides that change how fast an evaluation is, and not what it measures."""


def read_evaluations(xp_folder: Path) -> dict[str, TaskRecord]:
    """Return an XP's results of `orch eval`, by name."""
    folder = xp_folder / EVALUATIONS
    file_names = [name for name in records.names_in(folder) if name.endswith(".json")]
    names = sorted(name.removesuffix(".json") for name in file_names)
    return {
        name: done for name in names if (done := records.read(folder / f"{name}.json", TaskRecord))
    }


def as_metrics(evaluations: dict[str, TaskRecord]) -> dict[str, Any]:
    """Return the evaluations' metrics by the names that `orch ls` takes, as in eval.test.loss."""
    return flatten(
        {name: done.metrics | {"step": done.step} for name, done in evaluations.items()}, PREFIX
    )


def record_evaluation(xp: XP, done: TaskRecord) -> None:
    """Store a result of `orch eval`, in place of any earlier one with its name."""
    (xp.folder / EVALUATIONS).mkdir(exist_ok=True)
    records.write(xp.folder / EVALUATIONS / f"{done.name}.json", done)


def check_name(name: str) -> str:
    """Return the `--name` of an evaluation, or raise `UsageError` if it is not valid."""
    if not re.fullmatch(rf"\w{{1,{MAX_NAME_CHARS}}}", name):
        raise UsageError(
            f"--name is {shorten(name)!r}, but becomes part of a metric's name, "
            f"as in eval.NAME.loss. Use up to {MAX_NAME_CHARS} letters, digits and underscores."
        )
    return name


def default_name(data: Sequence[str], weights: str, step: int | None) -> str:
    """Name an evaluation after its files, and its weights or step unless those are the usual."""
    stems = dict.fromkeys(Path(Path(path).name.removesuffix(".gz")).stem for path in data)
    stem = re.sub(r"\W+", "_", unicodedata.normalize("NFC", "_".join(stems))).strip("_")
    parts = [stem[: MAX_NAME_CHARS - 20] or "data"] if data else []
    if weights != "best":
        parts.append(weights)
    if step is not None:
        parts.append(f"step{step}")
    return "_".join(parts) or "default"


def measured_on(data: Sequence[str], overrides: Sequence[str]) -> list[str]:
    """Return what decides an evaluation's result, besides the weights."""
    return [*data, *sorted(override for override in overrides if not _OF_SPEED.match(override))]


def require_free_name(xp: XP, task: Task) -> None:
    """Raise `UsageError` if a name that orch chose would put one result in another's place."""
    taken = []
    with suppress(RecordError):
        if done := records.read(xp.folder / EVALUATIONS / f"{task.name}.json", TaskRecord):
            taken.append(measured_on(done.data, done.overrides))
    latest_by_kind = {attempt.spec.kind: attempt for attempt in xp.attempts() if attempt.spec.task}
    for attempt in latest_by_kind.values():
        other, exit_record = Task.of(attempt), attempt.exit_record()
        has_ended = exit_record is not None and exit_record.state != State.REQUEUED
        if other.name == task.name and not has_ended and not attempt.is_cancelled():
            taken.append(measured_on(other.files, other.overrides))
    for measured in taken:
        if measured != measured_on(task.files, task.overrides):
            raise UsageError(
                f"XP {xp.sig} uses the name {task.name!r} for another evaluation: "
                f"{some(measured) or 'its own data'}. Give this one its own with --name, "
                f"or replace that one with --name {task.name}."
            )
