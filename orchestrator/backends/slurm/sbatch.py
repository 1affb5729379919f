"""Calling `sbatch` so that what became of the call can be told afterwards, even if the caller was killed.

`sbatch` waits at a gate until its process is on record, and writes its answer straight into the submission's folder.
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
from ..base import SubmitLimit
from .commands import TIMEOUT_SECONDS, NoAnswer, command_environment, failure, reachable, slurm
from .references import command_line_options

DOUBT_SECONDS = 20
"""How long a job may take to show up after `sbatch` has ended without an answer."""

_GATE = [
    "/bin/sh",
    "-c",
    'read go && exec "$@" </dev/null; echo "error: its launcher ended first"',
    "orch",
]
_JOB_ID = re.compile(r"^(?:Submitted batch job )?(\d+)(?:;\S+)?$", re.MULTILINE)
_QUEUE_IS_FULL = re.compile(
    r"temporarily unable to accept job|job queue full|Resource temporarily unavailable"
)
_SUBMIT_LIMIT = re.compile(rf"(Max|Grp)Submit|{_QUEUE_IS_FULL.pattern}")
_ANY_POLICY = "job submit limit"
"""Part of what Slurm says of any breach of a policy. Some sites give no more detail."""
_ODD_VARIABLES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE"}
_NEEDED_VARIABLES = {
    "SBATCH_ARRAY_INX": "makes its own arrays",
    "SBATCH_OUTPUT": "reads a job's output from its own place",
    "SBATCH_ERROR": "reads a job's errors from its output",
    "SBATCH_WAIT": "must not wait for `sbatch`",
}


@dataclass
class _Call:
    process: Process
    size: int
    time: float = field(default_factory=time.time)


@dataclass
class Fate:
    """What became of a submission's last call of `sbatch`."""

    size: int = 0
    job_id: str | None = None
    is_open: bool = False
    """Its job may still turn up."""


def member_ids(job_id: str, size: int) -> list[str]:
    return [f"{job_id}_{index}" for index in range(size)] if size > 1 else [job_id]


def _overriding_variables(script: str) -> tuple[str, ...]:
    """An SBATCH_* variable wins over the script. It may fill in a default, but not undo what was asked for."""
    options = re.findall(r"^#SBATCH --([\w-]+)", script, re.MULTILINE)
    names = [_ODD_VARIABLES.get(option, option.upper().replace("-", "_")) for option in options]
    return tuple(f"SBATCH_{name}" for name in (*names, "ARRAY_INX", "ERROR", "WAIT", "CLUSTERS"))


def refuse_unhonoured_variables(cluster: str) -> None:
    """Refuse what the environment asks of `sbatch` and orch can't do."""
    for name in ("SBATCH_CLUSTERS", "SLURM_CLUSTERS"):
        if os.environ.get(name, "").lower() not in ("", cluster):
            raise UsageError(
                f"{name} is {shorten(os.environ[name])!r}, but orch submits only to the cluster that it runs on, "
                f"{cluster}. Run it on the other one's login node, or unset {name}."
            )
    for name, use in _NEEDED_VARIABLES.items():
        if os.environ.get(name):
            raise UsageError(
                f"{name} is set, but orch {use}. Unset it for this command: env -u {name} orch ..."
            )


def _is_submit_limit(answer: str, size: int) -> bool:
    return bool(_SUBMIT_LIMIT.search(answer)) or (_ANY_POLICY in answer and size > 1)


def _is_refusal(answer: str) -> bool:
    return "error" in answer and not isinstance(failure("sbatch", answer), NoAnswer)


def fate_of(submission: Path) -> Fate:
    call = records.read(submission / "sbatch.json", _Call)
    if call is None:
        return Fate()
    alive = processes.is_alive(
        call.process
    )  # Before its answer is read, so that none can come in between.
    answer, answered = "", call.time
    with suppress(OSError):
        path = submission / "sbatch.out"
        answer, answered = path.read_text(errors="replace"), max(answered, path.stat().st_mtime)
    if match := _JOB_ID.search(answer):
        return Fate(call.size, match[1])
    is_running = (
        alive is not False and time.time() - call.time < (5 if alive else 1) * TIMEOUT_SECONDS
    )
    in_doubt = not _is_refusal(answer) and time.time() - answered < DOUBT_SECONDS
    return Fate(call.size, is_open=is_running or in_doubt)


def _wait(sbatch: "subprocess.Popen[bytes]", output: Path) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            sbatch.wait(0.2)
            return
        if _QUEUE_IS_FULL.search(output.read_text(errors="replace")):
            return  # It sleeps for a second before it tries again, and would go on for minutes.
    raise NoAnswer(f"`sbatch` didn't answer in {TIMEOUT_SECONDS} s.")


def send(submission: Path, script: str, size: int) -> str:
    """Submit the script and return the job's id. Raises NoAnswer if the job may exist."""
    path, output = submission / "job.sbatch", submission / "sbatch.out"
    records.write_text(path, script)
    command = ["sbatch", "--parsable", *command_line_options(script), str(path)]
    environment = command_environment(_overriding_variables(script))
    with open(output, "wb") as answer:
        sbatch = subprocess.Popen(
            [*_GATE, *reachable(command, environment)],
            stdin=subprocess.PIPE,
            stdout=answer,
            stderr=answer,
            env=environment,
            start_new_session=True,  # Ctrl-C must not cut a submission in half.
        )
    try:
        records.write(submission / "sbatch.json", _Call(processes.identify(sbatch.pid), size))
        assert sbatch.stdin
        with sbatch.stdin as gate:
            gate.write(b"go\n")
        _wait(sbatch, output)
    finally:
        processes.kill_group(sbatch)
    words = output.read_text(errors="replace")
    match = _JOB_ID.search(words)
    if masked(words) != words:  # It quotes an option that it refuses.
        records.write_text(output, words := masked(words))
    if match:
        return match[1]
    if _is_submit_limit(words, size):
        raise SubmitLimit(str(failure("sbatch", words)))
    if sbatch.returncode <= 0:
        raise NoAnswer(f"`sbatch` gave no job id: {words.strip()[-300:]!r}.")
    error = failure("sbatch", words)
    if isinstance(error, NoAnswer):
        raise error
    raise BackendError(f"{error}\nThe script is {path}. Change the slurm settings and run again.")


def test_only(script: str) -> None:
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
        test_only(script)
    except BackendError as error:
        if isinstance(error, NoAnswer) or "Unable to contact" in str(error):
            raise
        return not _is_submit_limit(str(error), size)
    return True
