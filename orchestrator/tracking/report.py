"""One XP in words: what `orch info` prints."""

import shlex
import time
from typing import Any

from ..backends.base import State, scheduler_log
from ..experiment.drift import describe
from ..experiment.setbacks import MAX_AUTOMATIC_RETRIES
from ..text import printable
from .logs import tail
from .status import Status
from .table import progress

_RETRIED = f"`orch grid` tries again by itself, on other nodes, up to {MAX_AUTOMATIC_RETRIES} times without progress."
_NEXT_STEPS = {
    "GPU out of memory": "Raise optim.grad_accumulation, ask for more GPUs, or set fsdp.use=true.",
    "host out of memory": "Raise slurm.mem_per_gpu, or lower dataset.num_workers.",
    "time limit": "Raise slurm.time, then add --retry.",
    "diverged": "Lower optim.lr, or set optim.max_norm.",
    "killed": "Running the grid or `orch run -f {sig}` again goes on from the last checkpoint.",
    "node failure": f"{_RETRIED} Past that, add --retry, and keep off a bad node with slurm.exclude.",
    "hang": f"{_RETRIED} If it hangs at the same place on each, look at the stacks, mend it, then add --retry.",
    "preempted": "Running the grid again goes on from the last checkpoint.",
    "too many requeues": "Raise slurm.max_num_timeout, then add --retry.",
    "never started": "Mend what the job's output shows, then add --retry.",
}
_NEXT_STEP = "Mend it, then add --retry to the grid, or debug it here with `orch run -f {sig}`."


def metrics_text(metrics: Any) -> str:
    if not isinstance(metrics, dict):
        return f"{metrics:.4g}" if isinstance(metrics, float) else str(metrics)
    return " ".join(f"{key}={metrics_text(value)}" for key, value in metrics.items() if key != "duration")


def failure_text(status: Status) -> str:
    """Why the XP failed, with the first failing rank's traceback, and what to do next."""
    ending, attempt = status.ending, status.attempt
    assert attempt is not None
    if ending and ending.traceback:
        cause = f"Rank {ending.rank} failed first:\n{ending.traceback.rstrip()}"
    elif ending and ending.message:
        cause = ending.message
    else:
        output = "\n".join(filter(None, [tail(attempt.log(), 5), tail(scheduler_log(attempt), 25)]))
        cause = f"The job left no exit record ({status.reason})." + (f" Its output ends:\n{output}" if output else "")
    log = attempt.log((ending and ending.rank) or 0)
    where = f"Log: {log}\n" if log.exists() else ""
    return f"{cause}\n{where}Next: {_NEXT_STEPS.get(status.reason or '', _NEXT_STEP).format(sig=status.sig)}"


def _attempt_line(attempt: dict[str, Any]) -> str:
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(attempt["start"] or attempt["submitted"]))
    parts = [f"{attempt['kind']} {attempt['number']}", when, attempt["backend"]]
    if attempt["job_id"]:
        parts.append(f"job {attempt['job_id']}")
    if attempt["hosts"]:
        parts.append(f"{attempt['ranks']} rank{'s' * (attempt['ranks'] > 1)} on {','.join(attempt['hosts'])}")
    parts.append(attempt["state"] + (f" ({attempt['reason']})" if attempt["reason"] else ""))
    if attempt["avoided_nodes"]:
        parts.append(f"kept off {','.join(attempt['avoided_nodes'])}")
    if attempt["commit"]:
        parts.append(f"commit {attempt['commit'][:10]}" + " with changes" * bool(attempt["dirty"]))
    if attempt["accepted_drift"]:
        parts.append(f"accepted that {describe(attempt['accepted_drift'])}")
    if attempt["loaded"]:
        parts.append(f"{attempt['loaded']['why']} {attempt['loaded']['checkpoint']}")
    if attempt["result"]:
        parts.append(metrics_text(attempt["result"]))
    return ", ".join(parts)


def report(status: Status) -> str:
    best = (status.pulse and status.pulse.best) or {}
    attempts = status["attempts"]
    facts = [
        ("sig", status.sig),
        ("name", status.name),
        ("state", status.state + (f" ({status.reason})" if status.reason else "")),
        ("job", status.job_id),
        ("folder", status.folder),
        ("overrides", shlex.join(status.overrides)),
        ("epoch", progress(status) + (f", step {status.step}" if status.step else "")),
        *((stage, metrics_text(metrics)) for stage, metrics in status.metrics.items()),
        ("best", best.get("epoch") and f"{best['metric']}={best['value']:.4g} at epoch {best['epoch']}"),
        ("drift", describe(status.drift)),
        *((key, attempts[-1][key]) for key in ("snapshot", "diff", "packages") if attempts),
        *(("attempt", _attempt_line(attempt)) for attempt in attempts),
    ]
    lines = [printable(f"{label:<9} {value}") for label, value in facts if value]
    if status.state == State.FAILED:
        lines += ["", printable(failure_text(status), keep="\n\t")]
    return "\n".join(lines)


def outcome_text(status: Status) -> str:
    """The XP in a line, and if it failed, why."""
    job = f", job {status.job_id}" if status.job_id else ""
    reason = f" ({status.reason})" if status.reason else ""
    text = f"XP {status.sig}: {status.state}{reason}{job}, in {status.folder}"
    return printable(f"{text}\n{failure_text(status)}" if status.state == State.FAILED else text, keep="\n\t")
