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
from .history import flatten
from .state import State
from .task import Done, Task
from .xp import XP

FOLDER = "evaluations"
PREFIX = f"{EVAL}."
MAX_NAME_CHARS = 60
_OF_SPEED = re.compile(
    r"\+*(device|num_threads|mp_start_method|efficient_attention_backend|compile|dataset\.num_workers"
    r"|dataset\.(\w+\.)?batch_size|optim\.grad_accumulation|(logging|watchdog|fsdp|parallel)\.\w+)="
)


def read_evaluations(xp_folder: Path | str) -> dict[str, Done]:
    folder = f"{xp_folder}/{FOLDER}"
    names = sorted(
        name.removesuffix(".json") for name in records.names_in(folder) if name.endswith(".json")
    )
    return {name: done for name in names if (done := records.read(f"{folder}/{name}.json", Done))}


def as_metrics(evaluations: dict[str, Done]) -> dict[str, Any]:
    """By the names that `orch ls` takes, such as eval.test.loss."""
    return flatten(
        {name: done.metrics | {"step": done.step} for name, done in evaluations.items()}, PREFIX
    )


def record_evaluation(xp: XP, done: Done) -> None:
    (xp.folder / FOLDER).mkdir(exist_ok=True)
    records.write(xp.folder / FOLDER / f"{done.name}.json", done)


def check_name(name: str) -> str:
    if not re.fullmatch(rf"\w{{1,{MAX_NAME_CHARS}}}", name):
        raise UsageError(
            f"--name is {shorten(name)!r}, but becomes part of a metric's name, as in eval.NAME.loss. "
            f"Use up to {MAX_NAME_CHARS} letters, digits and underscores."
        )
    return name


def default_name(data: Sequence[str], weights: str, step: int | None) -> str:
    """From the files' names. Other weights than the best, and a checkpoint that was picked out, get their own."""
    stems = dict.fromkeys(Path(Path(path).name.removesuffix(".gz")).stem for path in data)
    stem = re.sub(r"\W+", "_", unicodedata.normalize("NFC", "_".join(stems))).strip("_")[
        : MAX_NAME_CHARS - 20
    ]
    parts = [
        stem or "data" * bool(data),
        weights * (weights != "best"),
        f"step{step}" * (step is not None),
    ]
    return "_".join(filter(None, parts)) or "default"


def measured_on(data: Sequence[str], overrides: Sequence[str]) -> list[str]:
    return [*data, *sorted(override for override in overrides if not _OF_SPEED.match(override))]


def require_free_name(xp: XP, task: Task) -> None:
    """A name that orch chose must not put one measurement in the place of another."""
    taken = []
    with suppress(RecordError):
        if done := records.read(xp.folder / FOLDER / f"{task.name}.json", Done):
            taken.append(measured_on(done.data, done.overrides))
    for attempt in {one.spec.kind: one for one in xp.attempts() if one.spec.task}.values():
        other, exit_record = Task.of(attempt), attempt.exit_record()
        if (
            other.name == task.name
            and not attempt.is_cancelled()
            and (exit_record is None or exit_record.state == State.REQUEUED)
        ):
            taken.append(measured_on(other.files, other.overrides))
    for measured in taken:
        if measured != measured_on(task.files, task.overrides):
            raise UsageError(
                f"XP {xp.sig} uses the name {task.name!r} for another evaluation: {some(measured) or 'its own data'}. "
                f"Give this one its own with --name, or replace that one with --name {task.name}."
            )
