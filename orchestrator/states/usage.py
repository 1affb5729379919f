"""How long each attempt ran, and on how many GPUs."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass

from ..backends.base import submission_of
from ..backends.job_spec import Packing
from ..backends.registry import capabilities_of
from ..config.resources import Resources
from ..errors import RecordError
from ..experiment.attempt import HEARTBEAT_SECONDS, TRAIN, Attempt, Heartbeat
from ..experiment.state import State
from ..text import some
from .status import Status

_LOG_HEAD_BYTES = 1 << 16
_DEVICE_LINE = re.compile(rb"XP [0-9a-f]+, rank 0 of [0-9]+, on ([a-z]+)")


@dataclass
class Usage:
    """What one attempt has used. None stands for unknown."""

    kind: str
    number: int
    seconds: float | None
    gpus: float | None
    unknown: str | None = None
    """Why its GPU hours can't be told."""


def _last_alive(status: Status, attempt: Attempt, heartbeat: Heartbeat) -> float:
    """Return when the attempt last held its resources."""
    exit_record = attempt.exit_record()
    if exit_record is None and attempt is status.attempt and status.state is State.RUNNING:
        return time.time()
    alive = heartbeat.written_at
    if attempt.has_hung():  # A hang can stop the heartbeat long before the job gives up its GPUs.
        alive = max(alive, attempt.stacks.stat().st_mtime)
    # A record that a launcher wrote is dated when that found out, which can be days later.
    if exit_record and alive < exit_record.time < alive + 3 * HEARTBEAT_SECONDS:
        return exit_record.time
    return alive


def _gpus_in_log(attempt: Attempt, ranks: int) -> int | None:
    """Count the GPUs by the device that a solver names at the start of its log."""
    with suppress(OSError), open(attempt.log(), "rb") as log:
        if match := _DEVICE_LINE.search(log.read(_LOG_HEAD_BYTES)):
            return ranks if match[1] == b"cuda" else 0
    return None


def _gpus(attempt: Attempt, heartbeat: Heartbeat) -> int | None:
    """Return how many GPUs the attempt had, if that can be told."""
    if heartbeat.gpus is not None:
        return heartbeat.gpus
    resources, capabilities = attempt.spec.resources, capabilities_of(attempt.spec)
    asked, extra = resources.get("gpus"), resources.get("additional_parameters")
    if capabilities.grants_exact_gpus:
        extra_names = extra if isinstance(extra, dict) else ()
        is_overruled = any(re.match(r"-*(gres$|gpus|nodes$)", name) for name in extra_names)
        return asked if isinstance(asked, int) and not is_overruled else None
    # The local queue grants at most what the machine has, and `orch run` asks for nothing.
    if capabilities.is_queued and isinstance(asked, int):
        if asked == 0:
            return 0
        if resources.get("one_task_per_node"):
            return None
        if heartbeat.ranks < asked:  # Without GPUs, each one asked for would be a CPU rank.
            return heartbeat.ranks
    return _gpus_in_log(attempt, heartbeat.ranks)


def _sharers(attempt: Attempt) -> int:
    """Among how many XPs the attempt's GPUs were divided."""
    spec, capabilities = attempt.spec, capabilities_of(attempt.spec)
    can_share = capabilities.runs_packs or capabilities.divides_gpus
    if not (can_share and spec.resources.get("share_gpus")):
        return 1
    with suppress(RecordError):
        if packing := Packing.read(submission_of(attempt)):
            return packing.sharers(spec.index // packing.xps_per_job) or 1
    return Resources(**spec.resources).most_at_once


def _usage(status: Status, attempt: Attempt) -> Usage:
    kind, number = attempt.spec.kind, attempt.number
    if not capabilities_of(attempt.spec).runs_worker:
        return Usage(kind, number, None, None, "Dora doesn't record when a job ran")
    try:
        heartbeat = attempt.heartbeat()
        if heartbeat is None:
            return Usage(kind, number, 0.0, 0)
        seconds = max(0.0, _last_alive(status, attempt, heartbeat) - heartbeat.started)
    except (RecordError, OSError):
        return Usage(kind, number, None, None, "its records can't be read")
    gpus: float | None = _gpus(attempt, heartbeat)
    if gpus and (sharers := _sharers(attempt)) > 1:
        gpus /= sharers
    unknown = "its GPUs were not recorded" if gpus is None else None
    return Usage(kind, number, seconds, gpus, unknown)


def usage_of(status: Status) -> list[Usage]:
    """Return the usage of each of `status.attempts`."""
    return [_usage(status, attempt) for attempt in status.attempts]


def gpu_hours(status: Status, usages: list[Usage]) -> tuple[float, str | None]:
    """Return the GPU hours that are known, and what they leave out, if anything."""
    hours = sum((usage.seconds or 0) * (usage.gpus or 0) for usage in usages) / 3600
    attempts_by_cause: dict[str, list[str]] = {}
    for usage in usages:
        if usage.unknown:
            attempts_by_cause.setdefault(usage.unknown, []).append(f"{usage.kind} {usage.number}")
    missing = [f"{some(attempts, 3)}: {cause}" for cause, attempts in attempts_by_cause.items()]
    if not usages and status.state is State.UNKNOWN:
        missing.append("its records can't be read")
    elif status.epoch and not any(usage.kind == TRAIN for usage in usages):
        missing.append("it has a history, but no record of the job that trained it")
    return hours, "; ".join(missing) or None
