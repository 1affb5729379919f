"""Calling `sbatch` so that its outcome can be told afterwards, even if the caller was killed.

`sbatch` waits at a gate until its process is on record, and writes its answer straight into the
submission's folder.
"""

import os
import re
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import BackendError, UsageError
from ...text import masked, shorten
from ...util import processes, records
from ...util.processes import Process
from ..base import NoAnswer, SubmitLimit
from .commands import TIMEOUT_SECONDS, command_environment, failure, reachable, slurm
from .script import command_line_options

SCRIPT = "job.sbatch"
DOUBT_SECONDS = 20
"""How long a job may take to show up after `sbatch` has ended without an answer."""

_GATE = 'read go && exec "$@" </dev/null; echo "error: its launcher ended first"'
_JOB_ID = re.compile(r"^(?:Submitted batch job )?(\d+)(?:;\S+)?$", re.MULTILINE)
_QUEUE_IS_FULL = re.compile(
    r"temporarily unable to accept job|job queue full|Resource temporarily unavailable"
)
_SUBMIT_LIMIT = re.compile(rf"(Max|Grp)Submit|{_QUEUE_IS_FULL.pattern}")
_ANY_POLICY = "job submit limit"
"""Part of what Slurm says of any breach of a policy. Some sites give no more detail."""
_ODD_VARIABLES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE"}
"""The options whose SBATCH_* variable has another name."""
_RESERVED_VARIABLES = {
    "SBATCH_ARRAY_INX": "makes its own arrays",
    "SBATCH_OUTPUT": "reads a job's output from its own place",
    "SBATCH_ERROR": "reads a job's errors from its output",
    "SBATCH_WAIT": "must not wait for `sbatch`",
}


@dataclass
class _SbatchCall:
    """The record that is written before the gate opens."""

    process: Process
    size: int
    time: float = field(default_factory=time.time)


@dataclass
class Fate:
    """What became of a submission's last call of `sbatch`."""

    size: int = 0
    """How many jobs it asked for. 0 if there was no call."""
    job_id: str | None = None
    is_open: bool = False
    """It gave no id, and its job may still turn up."""


def member_ids(job_id: str, size: int) -> list[str]:
    """The id of each job of a submission."""
    return [f"{job_id}_{index}" for index in range(size)] if size > 1 else [job_id]


def refuse_unhonoured_variables(cluster: str) -> None:
    """Refuse what the environment asks of `sbatch` and orch can't do."""
    for name in ("SBATCH_CLUSTERS", "SLURM_CLUSTERS"):
        if os.environ.get(name, "").lower() not in ("", cluster):
            raise UsageError(
                f"{name} is {shorten(os.environ[name])!r}, but orch submits only to the cluster "
                f"that it runs on, {cluster}. Run it on the other one's login node, "
                f"or unset {name}."
            )
    for name, use in _RESERVED_VARIABLES.items():
        if os.environ.get(name):
            raise UsageError(
                f"{name} is set, but orch {use}. Unset it for this command: env -u {name} orch ..."
            )


def send(submission: Path, script: str, size: int) -> str:
    """Submit the script, and return the job's id.

    Raises:
        SubmitLimit: If the site doesn't take `size` more jobs.
        NoAnswer: If the job may exist.
        BackendError: If it was refused.
    """
    path, output = submission / SCRIPT, submission / "sbatch.out"
    records.write_text(path, script)
    command = ["sbatch", "--parsable", *command_line_options(script), str(path)]
    environment = command_environment(_overriding_variables(script))
    with open(output, "wb") as file:
        sbatch = subprocess.Popen(
            ["/bin/sh", "-c", _GATE, "orch", *reachable(command, environment)],
            stdin=subprocess.PIPE,
            stdout=file,
            stderr=file,
            env=environment,
            start_new_session=True,  # Ctrl-C must not cut a submission in half.
        )
    try:
        records.write(submission / "sbatch.json", _SbatchCall(processes.identify(sbatch.pid), size))
        assert sbatch.stdin
        with sbatch.stdin as gate:
            gate.write(b"go\n")
        _wait(sbatch, output)
    finally:
        processes.kill_group(sbatch)
    answer = output.read_text(errors="replace")
    job_id = _JOB_ID.search(answer)
    if masked(answer) != answer:  # It quotes an option that it refuses.
        answer = masked(answer)
        records.write_text(output, answer)
    if job_id:
        return job_id[1]
    raise _error_for(answer, sbatch.returncode, size, path)


def fate_of(submission: Path) -> Fate:
    """What became of a submission, by the files in its folder."""
    call = records.read(submission / "sbatch.json", _SbatchCall)
    if call is None:
        return Fate()
    # Asked before the answer is read, so that none can come in between. None on another host.
    is_alive = processes.is_alive(call.process)
    answer, answered_at = "", call.time
    with suppress(OSError):
        output = submission / "sbatch.out"
        answer = output.read_text(errors="replace")
        answered_at = max(answered_at, output.stat().st_mtime)
    if job_id := _JOB_ID.search(answer):
        return Fate(call.size, job_id[1])
    patience = 5 * TIMEOUT_SECONDS if is_alive else TIMEOUT_SECONDS
    is_running = is_alive is not False and time.time() - call.time < patience
    is_refusal = "error" in answer and not isinstance(failure("sbatch", answer), NoAnswer)
    is_in_doubt = not is_refusal and time.time() - answered_at < DOUBT_SECONDS
    return Fate(call.size, is_open=is_running or is_in_doubt)


def try_script(script: str) -> None:
    """Have Slurm judge the script without queueing it. Raises BackendError if it would refuse."""
    with tempfile.NamedTemporaryFile(
        "w", encoding="utf-8", errors="surrogateescape", suffix=".sbatch"
    ) as file:
        file.write(script)
        file.flush()
        options = command_line_options(script)
        slurm("sbatch", "--test-only", *options, file.name, without=_overriding_variables(script))


def is_within_limit(script: str, size: int) -> bool:
    """Whether no submit limit stands in the way. Any other objection is left to the real call."""
    try:
        try_script(script)
    except BackendError as error:
        if isinstance(error, NoAnswer) or "Unable to contact" in str(error):
            raise
        return not _is_submit_limit(str(error), size)
    return True


def _overriding_variables(script: str) -> tuple[str, ...]:
    """The SBATCH_* variables that would win over the script, and undo what it asks for."""
    options = re.findall(r"^#SBATCH --([\w-]+)", script, re.MULTILINE)
    names = [_ODD_VARIABLES.get(option, option.upper().replace("-", "_")) for option in options]
    return tuple(f"SBATCH_{name}" for name in (*names, "ARRAY_INX", "ERROR", "WAIT", "CLUSTERS"))


def _is_submit_limit(answer: str, size: int) -> bool:
    return bool(_SUBMIT_LIMIT.search(answer)) or (_ANY_POLICY in answer and size > 1)


def _wait(sbatch: "subprocess.Popen[bytes]", output: Path) -> None:
    """Wait until `sbatch` has ended, or has said that the queue is full."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            sbatch.wait(0.2)
            return
        if _QUEUE_IS_FULL.search(output.read_text(errors="replace")):
            return  # It would sleep and try again, for minutes.
    raise NoAnswer(f"`sbatch` didn't answer in {TIMEOUT_SECONDS} s.")


def _error_for(answer: str, exit_status: int, size: int, script: Path) -> BackendError:
    """The error for an `sbatch` that gave no job id."""
    error = failure("sbatch", answer)
    if _is_submit_limit(answer, size):
        return SubmitLimit(str(error))
    if exit_status <= 0:
        return NoAnswer(f"`sbatch` gave no job id: {answer.strip()[-300:]!r}.")
    if isinstance(error, NoAnswer):
        return error
    return BackendError(
        f"{error}\nThe script is {script}. Change the slurm settings and run again."
    )
