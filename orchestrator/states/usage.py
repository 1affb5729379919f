"""How long each attempt ran, and on how many GPUs."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass

from ..backends.registry import capabilities_of
from ..errors import RecordError
from ..experiment.attempt import HEARTBEAT_SECONDS, TRAIN, Attempt, Heartbeat
from ..experiment.state import State
from ..text import some
from .status import Status

_LOG_HEAD_BYTES = 1 << 16
_DEVICE_LINE = re.compile(rb"XP [0-9a-f]+, rank 0 of [0-9]+, on ([a-z]+)")


@dataclass
class Usage:
    kind: str
    number: int
    seconds: float | None
    gpus: int | None
    unknown: str | None = None
    """Why its GPU hours can't be told."""


def _last_alive(status: Status, attempt: Attempt, heartbeat: Heartbeat) -> float:
    """An ending that a launcher wrote is dated when it found out, which can be days after the job died."""
    exit_record = attempt.exit_record()
    if exit_record is None and attempt is status.attempt and status.state == State.RUNNING:
        return time.time()
    alive = heartbeat.heartbeat
    if attempt.has_hung():  # A hang can stop the heartbeat long before the job gives up its GPUs.
        alive = max(alive, attempt.stacks.stat().st_mtime)
    return (
        exit_record.time
        if exit_record and alive < exit_record.time < alive + 3 * HEARTBEAT_SECONDS
        else alive
    )


def _solvers_device(attempt: Attempt) -> str | None:
    with suppress(OSError), open(attempt.log(), "rb") as log:
        if match := _DEVICE_LINE.search(log.read(_LOG_HEAD_BYTES)):
            return match[1].decode()
    return None


def _gpus(attempt: Attempt, heartbeat: Heartbeat) -> int | None:
    """Slurm grants what was asked for. The local queue grants at most what the machine has, and `orch run` nothing."""
    if heartbeat.gpus is not None:
        return heartbeat.gpus
    spec = attempt.spec
    asked, extra = spec.resources.get("gpus"), spec.resources.get("additional_parameters")
    if capabilities_of(spec).grants_exact_gpus:
        is_overruled = isinstance(extra, dict) and any(
            re.match(r"-*(gres$|gpus|nodes$)", name) for name in extra
        )
        return asked if isinstance(asked, int) and not is_overruled else None
    if capabilities_of(spec).is_queued and isinstance(asked, int):
        if asked == 0:
            return 0
        if spec.resources.get("one_task_per_node"):
            return None
        if (
            heartbeat.ranks < asked
        ):  # Without GPUs, each one asked for would have become a CPU rank.
            return heartbeat.ranks
    device = _solvers_device(attempt)
    return None if device is None else heartbeat.ranks * (device == "cuda")


def _usage(status: Status, attempt: Attempt) -> Usage:
    kind, number = attempt.spec.kind, attempt.number
    if not capabilities_of(attempt.spec).runs_worker:
        return Usage(kind, number, None, None, "Dora doesn't record when a job ran")
    try:
        if (heartbeat := attempt.heartbeat()) is None:
            return Usage(kind, number, 0.0, 0)
        seconds = max(0.0, _last_alive(status, attempt, heartbeat) - heartbeat.started)
    except (RecordError, OSError):
        return Usage(kind, number, None, None, "its records can't be read")
    gpus = _gpus(attempt, heartbeat)
    return Usage(
        kind, number, seconds, gpus, "its GPUs were not recorded" if gpus is None else None
    )


def usage_of(status: Status) -> list[Usage]:
    """One entry for each of `status.attempts`."""
    return [_usage(status, attempt) for attempt in status.attempts]


def gpu_hours(status: Status, usage: list[Usage]) -> tuple[float, str | None]:
    """The hours that are known, and what they leave out, if anything."""
    hours = sum((one.seconds or 0) * (one.gpus or 0) for one in usage) / 3600
    gaps: dict[str, list[str]] = {}
    for one in usage:
        if one.unknown:
            gaps.setdefault(one.unknown, []).append(f"{one.kind} {one.number}")
    missing = [f"{some(names, 3)}: {why}" for why, names in gaps.items()]
    if not usage and status.state == State.UNKNOWN:
        missing.append("its records can't be read")
    elif status.epoch and not any(one.kind == TRAIN for one in usage):
        missing.append("it has a history, but no record of the job that trained it")
    return hours, "; ".join(missing) or None
