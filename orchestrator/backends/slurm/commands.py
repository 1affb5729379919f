"""Running Slurm's commands, and turning their failures into errors."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property

from ...errors import BackendError
from ...text import masked
from ..base import NoAnswer
from ..environment import job_environment
from . import relay

TIMEOUT_SECONDS = 120

_OUTPUT_VARIABLES = ("SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_", "SLURM_TIME_FORMAT")
"""Users set these to change the commands' output and to filter it, which would hide jobs."""
_ANSWER_LOST = re.compile(
    r"timed out|zero bytes were|connection reset|message receive failure", re.IGNORECASE
)


def command_environment(without: tuple[str, ...] = ()) -> dict[str, str]:
    """The environment for Slurm's commands, less the variables named."""
    environment = {
        name: value
        for name, value in job_environment().items()
        if not name.startswith(_OUTPUT_VARIABLES) and name not in without
    }
    return environment | {"SLURM_BITSTR_LEN": "0"}  # Or an array's indices would be cut short.


def reachable(command: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """The command, or in a container one that has the job's script run it outside.

    There it gets the script's variables, less those that `environment` leaves out.
    """
    if relay.VARIABLE not in os.environ:
        return list(command)
    dropped = [f"--unset={name}" for name in os.environ if name not in environment]
    outside = ["env", *dropped, "SLURM_BITSTR_LEN=0", *command]
    return [sys.executable, "-I", "-S", relay.__file__, os.environ[relay.VARIABLE], *outside]


def failure(command: str, output: str) -> BackendError:
    """The error for a command that failed. It is a NoAnswer if the request may have gone out."""
    words = " ".join(masked(output).split())[-600:]
    if _ANSWER_LOST.search(words):
        return NoAnswer(f"`{command}` got no answer: {words}")
    if "Unable to contact" in words:
        words += ". Check `scontrol ping`, or use --backend local to run here."
    return BackendError(f"`{command}` failed: {words}")


def slurm(*command: str, without: tuple[str, ...] = ()) -> str:
    """Run one of Slurm's commands, and return its output.

    Args:
        without: Environment variables to keep from it.

    Raises:
        BackendError: If it fails, with Slurm's own words.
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


class Site:
    """What a cluster offers. Slurm is asked once, and only for what is needed."""

    @cached_property
    def settings(self) -> dict[str, str]:
        """Those of slurm.conf, as the controller has them."""
        config = slurm("scontrol", "show", "config")
        return dict(re.findall(r"^(\w+) *= (.*?) *$", config, re.MULTILINE))

    @cached_property
    def has_pyxis(self) -> bool:
        return "--container-image" in slurm("srun", "--help")

    @property
    def max_array_size(self) -> int:
        parameters = self.settings.get("SchedulerParameters", "")
        limits = re.findall(r"max_array_tasks=(\d+)", parameters)
        limits.append(self.settings.get("MaxArraySize", "1"))
        return max(1, min(map(int, limits)))

    @property
    def hides_others_jobs(self) -> bool:
        """Whether `squeue` leaves out the jobs of other users."""
        return os.getuid() != 0 and "jobs" in self.settings.get("PrivateData", "").split(",")
