"""How long a running XP has to go, and how long its job may."""

import math
import time
from collections import defaultdict
from contextlib import suppress
from itertools import pairwise
from typing import Any

from ..backends.registry import capabilities_of
from ..config.resources import seconds_of
from ..errors import RecordError, UsageError
from ..experiment.attempt import SILENT_AFTER_SECONDS, TRAIN, Heartbeat
from ..experiment.state import State
from ..experiment.steps import recent_steps
from .status import History, Status

WHOLE_EPOCHS = 3
"""With this many ends of epochs among the recent steps, their mean pace includes all that happens between epochs."""
STALLED_AFTER = 10
"""Times the expected wait for a step."""


def newest_steps(status: Status) -> dict[str, Any]:
    """The newest value of each step metric, with the "step" of the last. From the last attempt that logged any."""
    for attempt in reversed(status.attempts):
        with suppress(RecordError, OSError):
            if attempt.spec.kind == status.kind and (rows := recent_steps(attempt.folder, 20)):
                return {key: value for row in rows for key, value in row.items() if key != "time"}
    return {}


def _running_pulse(status: Status) -> Heartbeat | None:
    """`status.pulse` can be an earlier attempt's."""
    with suppress(RecordError):
        if status.state == State.RUNNING and status.attempt:
            return status.attempt.heartbeat()
    return None


def _duration(metrics: Any) -> float | None:
    seconds = metrics.get("duration") if isinstance(metrics, dict) else None
    return seconds if isinstance(seconds, int | float) and 0 <= seconds < math.inf else None


def _other_stages(history: History, epochs_left: int) -> float:
    """Each stage but training takes as long as it last did, as often as it has so far, and after the last epoch."""
    durations = defaultdict(list)
    for entry in history:
        for stage, metrics in entry.items():
            if stage != TRAIN and (seconds := _duration(metrics)) is not None:
                durations[stage].append(seconds)
    return sum(
        each[-1] * math.ceil(epochs_left * len(each) / len(history)) for each in durations.values()
    )


def _from_steps(status: Status, heartbeat: Heartbeat, rows: list[dict[str, Any]]) -> float | None:
    assert heartbeat.total_steps
    epochs = heartbeat.epochs or 1
    per_epoch = max(1, heartbeat.total_steps // epochs)
    spans = [(a, b) for a, b in pairwise(rows) if b["step"] > a["step"] and b["time"] >= a["time"]]
    within = [
        (a, b) for a, b in spans if (a["step"] - 1) // per_epoch == (b["step"] - 1) // per_epoch
    ]
    is_whole = len(spans) - len(within) >= WHOLE_EPOCHS
    if not (timed := spans if is_whole else within):
        return None
    pace = sum(b["time"] - a["time"] for a, b in timed) / sum(
        b["step"] - a["step"] for a, b in timed
    )
    step = max(rows[-1]["step"], heartbeat.step or 0)
    usual_wait = max(b["time"] - a["time"] for a, b in spans) + _other_stages(status.history, 1)
    if time.time() - rows[-1]["time"] > SILENT_AFTER_SECONDS + STALLED_AFTER * usual_wait:
        return None
    stages = 0 if is_whole else _other_stages(status.history, max(0, epochs - status.epoch))
    return (max(0, heartbeat.total_steps - step) * pace + stages) or None


def _from_last_epoch(status: Status, heartbeat: Heartbeat) -> float | None:
    """For a job that records no steps, once this attempt has trained a whole epoch."""
    if not (heartbeat.total_steps and heartbeat.epochs and status.history):
        return None
    per_epoch, seconds = (
        heartbeat.total_steps / heartbeat.epochs,
        _duration(status.history[-1].get(TRAIN)),
    )
    if seconds is None or (status.epoch - 1) * per_epoch < (heartbeat.first_step or 0):
        return None
    training = max(0, heartbeat.total_steps - (heartbeat.step or 0)) * seconds / per_epoch
    return (
        training + _other_stages(status.history, max(0, heartbeat.epochs - status.epoch))
    ) or None


def seconds_left(status: Status) -> float | None:
    """At the running attempt's own pace. None unless it is running, has a last step to reach, and is getting there."""
    heartbeat = _running_pulse(status)
    if (
        not (status.attempt and heartbeat and heartbeat.total_steps)
        or time.time() - heartbeat.heartbeat > SILENT_AFTER_SECONDS
    ):
        return None
    with suppress(RecordError, OSError):
        # The steps that came with `resume_from` have another run's times.
        if rows := [
            row
            for row in recent_steps(status.attempt.folder)
            if row["step"] > (heartbeat.first_step or 0)
        ]:
            return _from_steps(status, heartbeat, rows)
    return _from_last_epoch(status, heartbeat)


def seconds_to_limit(status: Status) -> float | None:
    """Until the back end ends the running job, by the limit that it was submitted with."""
    heartbeat = _running_pulse(status)
    if not (status.attempt and heartbeat and capabilities_of(status.attempt.spec).is_queued):
        return None
    resources = status.attempt.spec.resources
    extra = resources.get("additional_parameters")
    limit = (
        isinstance(extra, dict) and (extra.get("time") or extra.get("--time"))
    ) or resources.get("time")
    with suppress(UsageError):
        if limit and 0 < (left := heartbeat.started + seconds_of(limit) - time.time()) < math.inf:
            return left
    return None
