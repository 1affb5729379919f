"""One XP in words: what `orch info` prints, and the lines that other commands end with."""

import time
from collections.abc import Iterator
from typing import Any

from ..backends.base import scheduler_log
from ..config.drift import describe
from ..experiment.attempt import Attempt, mode_of
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.task import TaskRecord
from ..project.project import Project
from ..states.logs import tail
from ..states.status import Status
from ..text import count, printable
from .details import details
from .reproduction import join
from .table import progress

Record = dict[str, Any]
Fact = tuple[str, Any]
"""A label and a value. A fact without a label continues the one before."""


def full_record(status: Status, project: Project | None = None) -> Record:
    """Return what `orch info --json` prints."""
    return status.record() | details(status, project)


def report(status: Status, project: Project | None = None) -> str:
    """Return what `orch info` prints."""
    lines = [printable(f"{label:<9} {value}") for label, value in facts(status, project)]
    if status.state == State.FAILED:
        lines += ["", printable(failure_text(status), keep="\n\t")]
    return "\n".join(lines)


def facts(status: Status, project: Project | None = None) -> list[Fact]:
    """Return the lines of `orch info`, less those that have no value."""
    more = details(status, project)
    sections = (_identity(status, more), _results(status, more), _origins(status, more))
    return [(label, value) for section in sections for label, value in section if value]


def outcome_text(status: Status) -> str:
    """Return the XP's state in a line, followed by why it is stale or has failed."""
    mode = mode_of(status.kind)
    state = state_text(status.state, status.reason)
    parts = [f"XP {status.sig}: {mode} {state}" if mode else f"XP {status.sig}: {state}"]
    if status.job_id:
        parts.append(f"job {status.job_id}")
    lines = [", ".join([*parts, f"in {status.folder}"])]
    lines += [f"Stale: {cause}" for cause in status.stale]
    if status.state == State.FAILED:
        lines.append(failure_text(status))
    return printable("\n".join(lines), keep="\n\t")


def failure_text(status: Status) -> str:
    """Say why the XP failed, with the first failing rank's traceback, and what to do next."""
    assert status.attempt is not None
    lines = [_cause_of_failure(status, status.attempt)]
    failed_rank = status.exit_record.rank if status.exit_record else None
    log = status.attempt.log(failed_rank or 0)
    if log.exists():
        lines.append(f"Log: {log}")
    advice = status.policy.mode_advice if mode_of(status.kind) else status.policy.advice
    return "\n".join([*lines, f"Next: {advice.replace('{sig}', status.sig)}"])


def _cause_of_failure(status: Status, attempt: Attempt) -> str:
    exit_record = status.exit_record
    if exit_record and exit_record.traceback:
        return f"Rank {exit_record.rank} failed first:\n{exit_record.traceback.rstrip()}"
    if status.message:
        is_refusal = status.reason is Reason.BAD_CONFIG
        return f"error: {status.message}" if is_refusal else status.message
    cause = f"The job left no exit record ({status.reason})."
    output = "\n".join(filter(None, [tail(attempt.log(), 5), tail(scheduler_log(attempt), 25)]))
    return f"{cause} Its output ends:\n{output}" if output else cause


def state_text(state: str, reason: str | None) -> str:
    return f"{state} ({reason})" if reason else str(state)


def metrics_text(metrics: Any) -> str:
    """Return such as `loss=0.1235 accuracy=0.9`, without durations."""
    if not isinstance(metrics, dict):
        return f"{metrics:.4g}" if isinstance(metrics, float) else str(metrics)
    return " ".join(
        f"{key}={metrics_text(value)}" for key, value in metrics.items() if key != "duration"
    )


def in_order(attempts: list[Record]) -> list[Record]:
    """Put the attempts of modes last, and by time, since their kinds are hashes."""
    return sorted(attempts, key=lambda row: row["submitted"] if mode_of(row["kind"]) else 0)


def _identity(status: Status, more: Record) -> Iterator[Fact]:
    """Which XP it is, its state, and what users have said of it."""
    yield "sig", status.sig
    yield "name", status.name
    yield "state", state_text(status.state, status.reason)
    yield "why", status.state is State.PRUNED and status.message
    yield from _block("stale", status.stale)
    yield "mixed", status.mixed and f"from {status.mixed}"
    yield "job", status.job_id
    yield "folder", status.folder
    yield "overrides", join(status.overrides)
    yield "tags", ", ".join(more["tags"])
    for note in more["notes"]:
        text = f"{note['number']}, {_date(note['time'])}, {note['author']}: {note['text']}"
        yield from _block("note", text.split("\n"))


def _results(status: Status, more: Record) -> Iterator[Fact]:
    """How far it has come, and its metrics."""
    has_both = status.step and progress(status)
    yield "epoch", f"{progress(status)}, step {status.step}" if has_both else progress(status)
    if status.state == State.RUNNING:
        yield "time-left", _time_left_text(more["seconds_left"], more["seconds_to_limit"])
    step_metrics = dict(status.step_metrics)
    step = step_metrics.pop("step", None)
    if step_metrics:
        yield "step", f"{step}: {metrics_text(step_metrics)}"
    for stage, metrics in status.metrics.items():
        if stage != "step" or status.epoch:
            yield stage, metrics_text(metrics) + _source_text(more["sources"].get(stage))
    best = status.heartbeat.best if status.heartbeat else None
    if best and best.get("epoch"):
        yield "best", f"{best['metric']}={best['value']:.4g} at epoch {best['epoch']}"
    for name, evaluation in more["evaluations"].items():
        yield "eval", _evaluation_line(name, evaluation)


def _origins(status: Status, more: Record) -> Iterator[Fact]:
    """What it was made from, what that cost, and how to make it again."""
    yield "drift", describe(status.drift)
    yield "after", ", ".join(more["after"])
    for ancestor in more["lineage"]:
        yield "lineage", _ancestor_line(ancestor)
    yield "GPU-hours", _gpu_hours_text(more)
    attempts = in_order(status["attempts"])
    of_its_kind = [attempt for attempt in attempts if attempt["kind"] == status.kind]
    for key in ("snapshot", "diff", "packages"):
        yield key, of_its_kind and of_its_kind[-1][key]
    usages = {(usage["kind"], usage["number"]): usage for usage in more["usage"]}
    for attempt in attempts:
        yield "attempt", _attempt_line(attempt, usages[attempt["kind"], attempt["number"]])
    yield from _block("reproduce", more["reproduce"])
    for text in more["reproduce_warnings"]:
        yield "caveat", text
    for text in more["problems"]:
        yield "warning", text


def _block(label: str, lines: list[str]) -> list[Fact]:
    return [("" if index else label, line) for index, line in enumerate(lines)]


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def _duration_text(seconds: float) -> str:
    """Write a duration in its two largest units."""
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 24:
        return f"{hours // 24}d {hours % 24}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {whole_seconds:02}s" if minutes else f"{whole_seconds}s"


def _time_left_text(left: float | None, to_limit: float | None) -> str:
    text = "unknown" if left is None else f"about {_duration_text(left)}"
    if to_limit is None:
        return text
    comes = "comes first," if left is not None and left > to_limit else "comes"
    return f"{text}; the job's time limit {comes} in {_duration_text(to_limit)}"


def _source_text(source: dict[str, str] | None) -> str:
    """Say which weights and which split a stage's metrics are of."""
    if not source:
        return ""
    split = f", on the {source['split']} split" if source["split"] else ""
    return f", {source['weights']}{split}"


def _evaluation_line(name: str, evaluation: Record) -> str:
    task = TaskRecord(**{key: value for key, value in evaluation.items() if key != "stale"})
    parts = [f"{name}: {metrics_text(task.metrics)}", task.source_text]
    if task.overrides:
        parts.append(f"with {join(task.overrides)}")
    return ", ".join([*parts, *(f"stale: {cause}" for cause in evaluation["stale"])])


def _ancestor_line(ancestor: Record) -> str:
    name = f" ({ancestor['name']})" if ancestor["name"] else ""
    parts = [f"{ancestor['how']} {ancestor['sig'] or ancestor['source']}{name}"]
    parts += [f"{key} {ancestor[key]}" for key in ("epoch", "step") if ancestor[key] is not None]
    if ancestor["best_epoch"]:
        parts.append(f"with the best weights, of epoch {ancestor['best_epoch']}")
    if ancestor["unfinished"]:
        parts.append("unfinished then")
    if not ancestor["loaded"]:
        parts.append("as the config says, with no record of loading it")
    note = f": {ancestor['note']}" if ancestor["note"] else ""
    return ", ".join(parts) + note


def _gpu_hours_text(more: Record) -> str | None:
    hours, missing = more["gpu_hours_at_least"], more["gpu_hours_missing"]
    text = f"{hours:,.1f}" if hours >= 10 else f"{hours:.3g}"
    if missing:
        return f"at least {text} (without {missing})" if hours else f"unknown ({missing})"
    return text if any(usage["seconds"] for usage in more["usage"]) else None


def _attempt_line(attempt: Record, usage: Record) -> str:
    when = _date(attempt["start"] or attempt["submitted"])
    if attempt["start"] and usage["seconds"] is not None:
        when += f" for {_duration_text(usage['seconds'])}"
    parts = [f"{attempt['kind']} {attempt['number']}", when, attempt["backend"]]
    if attempt["job_id"]:
        parts.append(f"job {attempt['job_id']}")
    if attempt["hosts"]:
        parts.append(f"{count(attempt['ranks'], 'rank')} on {','.join(attempt['hosts'])}")
    if usage["gpus"]:
        parts.append(count(usage["gpus"], "GPU"))
    parts.append(state_text(attempt["state"], attempt["reason"]))
    if attempt["avoided_nodes"]:
        parts.append(f"kept off {','.join(attempt['avoided_nodes'])}")
    if attempt["container"]:
        parts.append(f"in {attempt['container']}")
    if attempt["commit"]:
        changes = " with changes" if attempt["dirty"] else ""
        parts.append(f"commit {attempt['commit'][:10]}{changes}")
    if attempt["accepted_drift"]:
        parts.append(f"accepted that {describe(attempt['accepted_drift'])}")
    if attempt["loaded"]:
        parts.append(f"{attempt['loaded']['why']} {attempt['loaded']['checkpoint']}")
    if attempt["result"]:
        parts.append(metrics_text(attempt["result"]))
    return ", ".join(parts)
