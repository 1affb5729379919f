"""How long a running XP has to go, and how long its job may still run."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from ..backends.registry import capabilities_of
from ..config.resources import pack_size_in, seconds_of
from ..errors import RecordError, UsageError
from ..experiment.attempt import SILENT_AFTER_SECONDS, TRAIN, Heartbeat
from ..experiment.state import State
from ..experiment.steps import recent_steps
from .status import History, Status

WHOLE_EPOCHS = 3
"""With so many ends of epochs among the recent steps, their mean pace includes validation."""
STALLED_AFTER = 10
"""After so many times the usual wait for a step, no estimate is given."""


class _Span(NamedTuple):
    """What lies between two logged steps."""

    steps: int
    seconds: float
    crosses_epochs: bool


def seconds_left(status: Status) -> float | None:
    """Estimate how long a running XP has to go, at its attempt's own pace.

    None unless it has a last step to reach, and is getting there.
    """
    heartbeat = _current_heartbeat(status)
    if not (status.attempt and heartbeat and heartbeat.total_steps):
        return None
    if heartbeat.age_seconds > SILENT_AFTER_SECONDS:
        return None
    with suppress(RecordError, OSError):
        # The steps that came with `resume_from` have another run's times.
        first_step = heartbeat.first_step or 0
        rows = [row for row in recent_steps(status.attempt.folder) if row["step"] > first_step]
        if rows:
            return _from_steps(status, heartbeat, rows) or None
    return _from_last_epoch(status, heartbeat) or None


def seconds_to_limit(status: Status) -> float | None:
    """Return how long a running job may go on, by the time limit that it was submitted with."""
    heartbeat = _current_heartbeat(status)
    if not (status.attempt and heartbeat and capabilities_of(status.attempt.spec).is_queued):
        return None
    resources = status.attempt.spec.resources
    if pack_size_in(resources) > 1 and capabilities_of(status.attempt.spec).runs_packs:
        return None  # Its job began before it did.
    limit, extra = resources.get("time"), resources.get("additional_parameters")
    if isinstance(extra, dict):
        limit = extra.get("time") or extra.get("--time") or limit
    if not limit:
        return None
    try:
        seconds = heartbeat.started + seconds_of(limit) - time.time()
    except UsageError:
        return None
    return seconds if 0 < seconds < math.inf else None


def _current_heartbeat(status: Status) -> Heartbeat | None:
    """Return the running attempt's heartbeat. `status.heartbeat` can be an earlier attempt's."""
    with suppress(RecordError):
        if status.state is State.RUNNING and status.attempt:
            return status.attempt.heartbeat()
    return None


def _duration(metrics: Any) -> float | None:
    seconds = metrics.get("duration") if isinstance(metrics, dict) else None
    return seconds if isinstance(seconds, int | float) and 0 <= seconds < math.inf else None


def _other_stages(history: History, epochs_left: int) -> float:
    """Estimate the seconds that the stages other than training take in so many epochs.

    Each takes as long as it last did, and runs as often as it has so far, rounded up.
    """
    durations_by_stage = defaultdict(list)
    for entry in history:
        for stage, metrics in entry.items():
            seconds = _duration(metrics)
            if stage != TRAIN and seconds is not None:
                durations_by_stage[stage].append(seconds)
    return sum(
        durations[-1] * math.ceil(max(0, epochs_left) * len(durations) / len(history))
        for durations in durations_by_stage.values()
    )


def _spans(rows: list[dict[str, Any]], steps_per_epoch: int) -> Iterator[_Span]:
    for before, after in pairwise(rows):
        steps, seconds = after["step"] - before["step"], after["time"] - before["time"]
        epochs = {(row["step"] - 1) // steps_per_epoch for row in (before, after)}
        if steps > 0 and seconds >= 0:
            yield _Span(steps, seconds, crosses_epochs=len(epochs) > 1)


def _from_steps(status: Status, heartbeat: Heartbeat, rows: list[dict[str, Any]]) -> float | None:
    """Estimate the seconds left from the times of the recently logged steps."""
    total_steps, epochs = heartbeat.total_steps or 0, heartbeat.epochs or 1
    spans = list(_spans(rows, max(1, total_steps // epochs)))
    has_whole_epochs = sum(span.crosses_epochs for span in spans) >= WHOLE_EPOCHS
    timed = [span for span in spans if has_whole_epochs or not span.crosses_epochs]
    if not timed:
        return None
    usual_wait = max(span.seconds for span in spans) + _other_stages(status.history, 1)
    if time.time() - rows[-1]["time"] > SILENT_AFTER_SECONDS + STALLED_AFTER * usual_wait:
        return None
    pace = sum(span.seconds for span in timed) / sum(span.steps for span in timed)
    step = max(rows[-1]["step"], heartbeat.step or 0)
    training = max(0, total_steps - step) * pace
    if has_whole_epochs:
        return training
    return training + _other_stages(status.history, epochs - status.epoch)


def _from_last_epoch(status: Status, heartbeat: Heartbeat) -> float | None:
    """Estimate the seconds left of a job that logs no steps, once it has trained a whole epoch."""
    if not (heartbeat.total_steps and heartbeat.epochs and status.history):
        return None
    steps_per_epoch = heartbeat.total_steps / heartbeat.epochs
    epoch_seconds = _duration(status.history[-1].get(TRAIN))
    is_of_this_attempt = (status.epoch - 1) * steps_per_epoch >= (heartbeat.first_step or 0)
    if epoch_seconds is None or not is_of_this_attempt:
        return None
    steps_left = max(0, heartbeat.total_steps - (heartbeat.step or 0))
    training = steps_left * epoch_seconds / steps_per_epoch
    return training + _other_stages(status.history, heartbeat.epochs - status.epoch)
