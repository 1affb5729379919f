"""Running Slurm's commands."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence

from ...errors import BackendError
from ...text import masked
from ..environment import job_environment
from . import relay

TIMEOUT_SECONDS = 120


class NoAnswer(BackendError):
    """The command gave up waiting, so what it asked for may or may not have happened."""


def command_environment(without: tuple[str, ...] = ()) -> dict[str, str]:
    # Users set these to change the default output and to filter it, which would hide jobs from us.
    hidden = ("SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_", "SLURM_TIME_FORMAT")
    environment = {
        name: value for name, value in job_environment().items() if not name.startswith(hidden)
    }
    for name in without:
        environment.pop(name, None)
    return environment | {"SLURM_BITSTR_LEN": "0"}


def reachable(command: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """In a container it runs outside, in the environment of the job's script, less what `environment` leaves out."""
    if relay.VARIABLE not in os.environ:
        return list(command)
    dropped = [f"--unset={name}" for name in os.environ if name not in environment]
    outside = ["env", *dropped, "SLURM_BITSTR_LEN=0", *command]
    return [sys.executable, "-I", "-S", relay.__file__, os.environ[relay.VARIABLE], *outside]


def failure(command: str, output: str) -> BackendError:
    words = " ".join(masked(output).split())[-600:]
    # The request went out, and the answer didn't come back.
    if re.search(
        r"timed out|zero bytes were|connection reset|message receive failure", words, re.IGNORECASE
    ):
        return NoAnswer(f"`{command}` got no answer: {words}")
    advice = (
        ". Check `scontrol ping`, or use --backend local to run here."
        if "Unable to contact" in words
        else ""
    )
    return BackendError(f"`{command}` failed: {words}{advice}")


def slurm(*command: str, without: tuple[str, ...] = ()) -> str:
    """The command's output. Raises BackendError with Slurm's own words if it fails.

    `without` are environment variables to keep from it.
    """
    environment = command_environment(without)
    try:
        done = subprocess.run(
            reachable(command, environment),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment,
            timeout=TIMEOUT_SECONDS,
            start_new_session=True,  # Ctrl-C must not cut a cancellation in half.
        )
    except FileNotFoundError:
        raise BackendError(
            f"`{command[0]}` is not on the path. Load Slurm, or use --backend local."
        ) from None
    except subprocess.TimeoutExpired:
        raise NoAnswer(
            f"`{command[0]}` didn't answer in {TIMEOUT_SECONDS} s. Check `scontrol ping`."
        ) from None
    if done.returncode:
        raise failure(command[0], done.stderr or done.stdout)
    return done.stdout


def without_advice(error: BackendError) -> str:
    """The text of an error of `slurm`, less the advice to load Slurm, which suits a login node."""
    return str(error).partition(". Load Slurm")[0]


def site_settings() -> dict[str, str]:
    """Those of slurm.conf, as the controller has them."""
    return dict(
        re.findall(r"^(\w+) *= (.*?) *$", slurm("scontrol", "show", "config"), re.MULTILINE)
    )


def own_job_id() -> str:
    """The id of the job that this process runs in. An array's bare id would name all its members."""
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]
