"""What `orch grid` and `orch launch` share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from ..text import say
from . import options

MAX_REQUESTS_SHOWN = 2


@dataclass
class LaunchFlags(options.JobFlags):
    """What to do with XPs that exist already, and how to submit the others."""

    retry: Annotated[
        bool, Option("--retry", "-r", help="Submit failed and cancelled XPs again.")
    ] = False
    replace: Annotated[
        bool, Option("--replace", "-R", help="Replace pending and running jobs with new ones.")
    ] = False
    replace_done: Annotated[
        bool, Option("--replace-done", "-D", help="Submit completed XPs again.")
    ] = False
    cancel: Annotated[
        bool, Option("--cancel", "-C", help="Cancel the jobs, and submit nothing.")
    ] = False
    clear: options.Clear = False
    on_drift: options.OnDrift = None
    on_stale: options.OnStale = None
    code: options.Code = None
    dry_run: options.DryRun = False
    script: Annotated[
        bool,
        Option("--script", help="A dry run that prints the jobs' scripts in place of the table."),
    ] = False
    yes: options.Yes = False
    no_git_save: Annotated[
        bool, Option("--no-git-save", help="Take no snapshot: jobs run the live code.")
    ] = False
    dev: Annotated[bool, Option("--dev", hidden=True)] = False
    """Dora's flag for the partition `devlab`."""

    def __post_init__(self) -> None:
        self.dry_run = self.dry_run or self.script
        if self.dev:
            self.partition = "devlab"

    @property
    def submits(self) -> bool:
        """Whether there can be jobs to wait for afterwards."""
        return not (self.dry_run or self.cancel)

    def keywords(self) -> dict[str, Any]:
        """Return the flags as keyword arguments of `run_grid` and `launch`."""
        return {
            "backend": self.backend,
            "slurm": self.slurm(),
            "retry": self.retry,
            "replace": self.replace,
            "replace_done": self.replace_done,
            "cancel": self.cancel,
            "clear": self.clear,
            "on_drift": self.on_drift,
            "on_stale": self.on_stale,
            "code": self.code,
            "dry_run": self.dry_run,
            "yes": self.yes,
            "snapshot": not self.no_git_save,
        }


def print_requests(requests: Sequence[str], flags: LaunchFlags) -> None:
    """Print what a dry run would submit: all of it with --script, and else a few as a message."""
    if flags.script:
        print("\n".join(requests), end="")
    elif flags.dry_run:
        for request in requests[:MAX_REQUESTS_SHOWN]:
            say(f"\n{request}")
        if len(requests) > MAX_REQUESTS_SHOWN:
            say(f"... and {len(requests) - MAX_REQUESTS_SHOWN} more. --script prints them all.")
