"""What `orch info` knows of an XP beyond its status, from its folder and its ancestors' alone."""

from dataclasses import asdict
from typing import Any

from ..errors import RecordError
from ..experiment.annotations import notes_of, tags_of
from ..experiment.evaluations import read_evaluations
from ..project.project import Project
from ..states.lineage import lineage_of
from ..states.pace import seconds_left, seconds_to_limit
from ..states.staleness.checker import StalenessChecker
from ..states.status import Status
from ..states.usage import gpu_hours, usage_of
from ..util import records
from .reproduction import reproduce, reproduction_warnings

_USAGE_KEYS = ("kind", "number", "seconds", "gpus")


def details(status: Status, project: Project | None = None) -> dict[str, Any]:
    """Return strict JSON, with None for what isn't known. With a project it marks stale results."""
    usages, command = usage_of(status), reproduce(status)
    hours, missing = gpu_hours(status, usages)
    record = {
        "lineage": [asdict(ancestor) for ancestor in lineage_of(status.xp, status.kind)],
        "after": status.attempt.spec.needed_sigs if status.attempt else [],
        "usage": [{key: getattr(usage, key) for key in _USAGE_KEYS} for usage in usages],
        "gpu_hours": None if missing else hours,
        "gpu_hours_at_least": hours,
        "gpu_hours_missing": missing,
        "seconds_left": seconds_left(status),
        "seconds_to_limit": seconds_to_limit(status),
        "sources": (status.heartbeat and status.heartbeat.sources) or {},
        "step_metrics": status.step_metrics,
        "reproduce": command,
        "reproduce_warnings": reproduction_warnings(status) if command else [],
    }
    return records.strict(record | _annotations(status, project))


def _annotations(status: Status, project: Project | None) -> dict[str, Any]:
    """Read the evaluations, tags and notes. A damaged one is a problem, and spoils nothing else."""
    record: dict[str, Any] = {"evaluations": {}, "tags": [], "notes": [], "problems": []}
    checker = StalenessChecker(project) if project else None
    try:
        record["evaluations"] = {
            name: asdict(task)
            | {"stale": checker.of_evaluation(status.xp, task) if checker else []}
            for name, task in read_evaluations(status.folder).items()
        }
    except RecordError as error:
        record["problems"].append(str(error))
    try:
        record["tags"] = tags_of(status.folder)
        record["notes"] = [asdict(note) for note in notes_of(status.folder)]
    except RecordError as error:
        record["problems"].append(str(error))
    return record
