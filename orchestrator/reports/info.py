"""One XP in words: what `orch info` prints."""

import time
from typing import Any

from ..backends.base import scheduler_log
from ..config.drift import describe
from ..experiment.attempt import mode_of
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.task import TaskRecord
from ..project.project import Project
from ..states.logs import tail
from ..states.pace import newest_steps
from ..states.status import Status
from ..text import count, printable
from .details import details
from .reproduction import join
from .table import progress


def metrics_text(metrics: Any) -> str:
    if not isinstance(metrics, dict):
        return f"{metrics:.4g}" if isinstance(metrics, float) else str(metrics)
    return " ".join(
        f"{key}={metrics_text(value)}" for key, value in metrics.items() if key != "duration"
    )


def failure_text(status: Status) -> str:
    """Why the XP failed, with the first failing rank's traceback, and what to do next."""
    exit_record, attempt = status.exit_record, status.attempt
    assert attempt is not None
    if exit_record and exit_record.traceback:
        cause = f"Rank {exit_record.rank} failed first:\n{exit_record.traceback.rstrip()}"
    elif status.message:
        cause = (
            f"error: {status.message}" if status.reason is Reason.BAD_CONFIG else status.message
        )  # As any refusal.
    else:
        output = "\n".join(filter(None, [tail(attempt.log(), 5), tail(scheduler_log(attempt), 25)]))
        cause = f"The job left no exit record ({status.reason})." + (
            f" Its output ends:\n{output}" if output else ""
        )
    log = attempt.log((exit_record and exit_record.rank) or 0)
    where = f"Log: {log}\n" if log.exists() else ""
    advice = status.policy.mode_advice if mode_of(status.kind) else status.policy.advice
    return f"{cause}\n{where}Next: {advice.replace('{sig}', status.sig)}"


def duration_text(seconds: float) -> str:
    """In its two largest units."""
    minutes, whole = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 24:
        return f"{hours // 24}d {hours % 24}h"
    return (
        f"{hours}h {minutes:02}m"
        if hours
        else f"{minutes}m {whole:02}s"
        if minutes
        else f"{whole}s"
    )


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def _attempt_line(attempt: dict[str, Any], usage: dict[str, Any]) -> str:
    when = _date(attempt["start"] or attempt["submitted"])
    if attempt["start"] and usage["seconds"] is not None:
        when += f" for {duration_text(usage['seconds'])}"
    parts = [f"{attempt['kind']} {attempt['number']}", when, attempt["backend"]]
    if attempt["job_id"]:
        parts.append(f"job {attempt['job_id']}")
    if attempt["hosts"]:
        parts.append(
            f"{attempt['ranks']} rank{'s' * (attempt['ranks'] > 1)} on {','.join(attempt['hosts'])}"
        )
    if usage["gpus"]:
        parts.append(count(usage["gpus"], "GPU"))
    parts.append(attempt["state"] + (f" ({attempt['reason']})" if attempt["reason"] else ""))
    if attempt["avoided_nodes"]:
        parts.append(f"kept off {','.join(attempt['avoided_nodes'])}")
    if attempt["container"]:
        parts.append(f"in {attempt['container']}")
    if attempt["commit"]:
        parts.append(f"commit {attempt['commit'][:10]}" + " with changes" * bool(attempt["dirty"]))
    if attempt["accepted_drift"]:
        parts.append(f"accepted that {describe(attempt['accepted_drift'])}")
    if attempt["loaded"]:
        parts.append(f"{attempt['loaded']['why']} {attempt['loaded']['checkpoint']}")
    if attempt["result"]:
        parts.append(metrics_text(attempt["result"]))
    return ", ".join(parts)


def _ancestor_line(ancestor: dict[str, Any]) -> str:
    name = f" ({ancestor['name']})" if ancestor["name"] else ""
    parts = [f"{ancestor['how']} {ancestor['sig'] or ancestor['source']}{name}"]
    parts += [f"{key} {ancestor[key]}" for key in ("epoch", "step") if ancestor[key] is not None]
    parts += [f"with the best weights, of epoch {ancestor['best_epoch']}"] * bool(
        ancestor["best_epoch"]
    )
    parts += ["unfinished then"] * ancestor["unfinished"]
    parts += ["as the config says, with no record of loading it"] * (not ancestor["loaded"])
    return ", ".join(parts) + (f": {ancestor['note']}" if ancestor["note"] else "")


def _gpu_text(more: dict[str, Any]) -> str | None:
    hours, missing = more["gpu_hours_at_least"], more["gpu_hours_missing"]
    text = f"{hours:,.1f}" if hours >= 10 else f"{hours:.3g}"
    if missing:
        return f"at least {text} (without {missing})" if hours else f"unknown ({missing})"
    return text if any(one["seconds"] for one in more["usage"]) else None


def _time_left_text(status: Status, more: dict[str, Any]) -> str | None:
    if status.state != State.RUNNING:
        return None
    left, limit = more["seconds_left"], more["seconds_to_limit"]
    text = "unknown" if left is None else f"about {duration_text(left)}"
    if limit is None:
        return text
    return f"{text}; the job's time limit comes {'first, ' * ((left or 0) > limit)}in {duration_text(limit)}"


def _step_text(metrics: dict[str, Any]) -> str | None:
    values = {key: value for key, value in metrics.items() if key != "step"}
    return f"{metrics['step']}: {metrics_text(values)}" if values else None


def _source_text(source: dict[str, str] | None) -> str:
    if not source:
        return ""
    return f", {source['weights']}" + (
        f", on the {source['split']} split" if source["split"] else ""
    )


def _evaluation_line(name: str, evaluation: dict[str, Any]) -> str:
    stale = "".join(f", stale: {cause}" for cause in evaluation["stale"])
    done = TaskRecord(**{key: value for key, value in evaluation.items() if key != "stale"})
    overrides = f", with {join(done.overrides)}" if done.overrides else ""
    return f"{name}: {metrics_text(done.metrics)}, {done.source_text}{overrides}{stale}"


def in_order(attempts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Those of the modes come last, by time: their kinds are hashes."""
    return sorted(attempts, key=lambda one: one["submitted"] if mode_of(one["kind"]) else 0)


def _block(label: str, lines: list[str]) -> list[tuple[str, str]]:
    return [("" if index else label, line) for index, line in enumerate(lines)]


def _note_lines(note: dict[str, Any]) -> list[tuple[str, str]]:
    return _block(
        "note",
        f"{note['number']}, {_date(note['time'])}, {note['author']}: {note['text']}".split("\n"),
    )


def full_record(status: Status, project: Project | None = None) -> dict[str, Any]:
    """What `orch info --json` prints."""
    return status.record() | details(status, project)


def report(status: Status, project: Project | None = None) -> str:
    best = (status.heartbeat and status.heartbeat.best) or {}
    attempts, more = in_order(status["attempts"]), details(status, project)
    usage = {(one["kind"], one["number"]): one for one in more["usage"]}
    own = [one for one in attempts if one["kind"] == status.kind]
    facts = [
        ("sig", status.sig),
        ("name", status.name),
        ("state", status.state + (f" ({status.reason})" if status.reason else "")),
        *_block("stale", status.stale),
        ("mixed", status.mixed and f"from {status.mixed}"),
        ("job", status.job_id),
        ("folder", status.folder),
        ("overrides", join(status.overrides)),
        ("tags", ", ".join(more["tags"])),
        *(line for note in more["notes"] for line in _note_lines(note)),
        ("epoch", progress(status) + (f", step {status.step}" if status.step else "")),
        ("time-left", _time_left_text(status, more)),
        ("step", _step_text(newest_steps(status))),
        *(
            (stage, metrics_text(metrics) + _source_text(more["sources"].get(stage)))
            for stage, metrics in status.metrics.items()
        ),
        (
            "best",
            best.get("epoch") and f"{best['metric']}={best['value']:.4g} at epoch {best['epoch']}",
        ),
        *(("eval", _evaluation_line(*one)) for one in more["evaluations"].items()),
        ("drift", describe(status.drift)),
        *(("lineage", _ancestor_line(ancestor)) for ancestor in more["lineage"]),
        ("GPU-hours", _gpu_text(more)),
        *((key, own[-1][key]) for key in ("snapshot", "diff", "packages") if own),
        *(("attempt", _attempt_line(one, usage[one["kind"], one["number"]])) for one in attempts),
        *_block("reproduce", more["reproduce"]),
        *(("caveat", text) for text in more["reproduce_warnings"]),
        *(("warning", text) for text in more["problems"]),
    ]
    lines = [printable(f"{label:<9} {value}") for label, value in facts if value]
    if status.state == State.FAILED:
        lines += ["", printable(failure_text(status), keep="\n\t")]
    return "\n".join(lines)


def outcome_text(status: Status) -> str:
    """The XP in a line, and if it failed, why."""
    job = f", job {status.job_id}" if status.job_id else ""
    reason = f" ({status.reason})" if status.reason else ""
    mode = f"{name} " if (name := mode_of(status.kind)) else ""
    text = f"XP {status.sig}: {mode}{status.state}{reason}{job}, in {status.folder}"
    text += "".join(f"\nStale: {cause}" for cause in status.stale)
    return printable(
        f"{text}\n{failure_text(status)}" if status.state == State.FAILED else text, keep="\n\t"
    )
