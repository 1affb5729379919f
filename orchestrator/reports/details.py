"""What `orch info` knows of an XP beyond its status. It reads only that XP's folder and those of its ancestors."""

from dataclasses import asdict
from typing import Any

from ..errors import RecordError
from ..experiment.annotations import notes_of, tags_of
from ..experiment.evaluations import read_evaluations
from ..project.project import Project
from ..states.lineage import lineage_of
from ..states.pace import newest_steps, seconds_left, seconds_to_limit
from ..states.staleness import Today
from ..states.status import Status
from ..states.usage import gpu_hours, usage_of
from ..util import records
from .reproduction import reproduce, reproduction_warnings


def _evaluations(status: Status, project: Project | None) -> dict[str, Any]:
    today = project and Today(project)
    return {
        name: asdict(done) | {"stale": today.of_evaluation(status.sig, done) if today else []}
        for name, done in read_evaluations(status.folder).items()
    }


def _annotations(status: Status, project: Project | None) -> dict[str, Any]:
    found: dict[str, Any] = {"evaluations": {}, "tags": [], "notes": [], "problems": []}
    try:
        found["evaluations"] = _evaluations(status, project)
    except RecordError as error:
        found["problems"].append(str(error))
    try:
        found["tags"] = tags_of(status.folder)
        found["notes"] = [asdict(note) for note in notes_of(status.folder)]
    except RecordError as error:
        found["problems"].append(str(error))
    return found


def details(status: Status, project: Project | None = None) -> dict[str, Any]:
    """Strict JSON, with None for what isn't known. Given the project, it also tells which evaluations are stale."""
    usage, lines = usage_of(status), reproduce(status)
    hours, missing = gpu_hours(status, usage)
    return records.strict(
        {
            "lineage": [asdict(ancestor) for ancestor in lineage_of(status.xp, status.kind)],
            "usage": [
                {key: getattr(one, key) for key in ("kind", "number", "seconds", "gpus")}
                for one in usage
            ],
            "gpu_hours": None if missing else hours,
            "gpu_hours_at_least": hours,
            "gpu_hours_missing": missing,
            "seconds_left": seconds_left(status),
            "seconds_to_limit": seconds_to_limit(status),
            "sources": (status.heartbeat and status.heartbeat.sources) or {},
            "step_metrics": newest_steps(status),
            "reproduce": lines,
            "reproduce_warnings": reproduction_warnings(status) if lines else [],
            **_annotations(status, project),
        }
    )
