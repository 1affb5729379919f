"""The options of the commands that submit XPs. Each object checks its values as it is made."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import UsageError
from ..experiment.task import check_code_choice


@dataclass(kw_only=True)
class Rules:
    """What to do with an XP that has already been submitted."""

    retry: bool = False
    """Submit it again if it has failed or was cancelled."""
    replace: bool = False
    """Cancel its pending or running job, and submit a new one."""
    replace_done: bool = False
    """Submit it again although it has completed."""
    on_drift: str | None = None
    """If its defaults have changed: "keep" the frozen config, or "accept" the new one."""
    on_stale: str | None = None
    """If its result is stale: "redo" it, or "keep" it as current."""
    code: str | None = None
    """Which code its saved work goes on with: its "own", or that of "today". By default its own,
    unless that has failed."""

    def __post_init__(self) -> None:
        if self.on_drift not in (None, "keep", "accept"):
            raise UsageError(f"--on-drift is {self.on_drift!r}, but must be keep or accept.")
        if self.on_stale not in (None, "redo", "keep"):
            raise UsageError(f"--on-stale is {self.on_stale!r}, but must be redo or keep.")
        check_code_choice(self.code)

    @property
    def accepts_drift(self) -> bool:
        return self.on_drift == "accept"

    @property
    def redoes(self) -> bool:
        """Whether an XP whose inputs have changed may be trained again."""
        return self.accepts_drift or self.on_stale == "redo"


@dataclass(kw_only=True)
class SubmitOptions(Rules):
    """The flags that `orch launch` and `orch grid` share."""

    backend: str | None = None
    """The back end's name. None for the project's default."""
    slurm: Mapping[str, Any] | None = None
    """Values for the `slurm.*` settings."""
    snapshot: bool = True
    """Run a snapshot of the code. Otherwise the jobs run the project's files as they then are."""
    cancel: bool = False
    """Cancel the XPs' jobs, and submit nothing."""
    clear: bool = False
    """Delete the XPs, and start them again."""
    dry_run: bool = False
    """Say what would be done, and change nothing."""
    yes: bool = False
    """Don't ask before deleting an XP or cancelling a running job."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cancel and self.clear:
            raise UsageError(
                "--cancel stops the XPs and --clear starts them again. Use one of the two."
            )
        if self.clear and self.dry_run:
            raise UsageError(
                "--clear can't be part of a dry run. Leave one out: --clear asks before it deletes."
            )
        if not self.snapshot:
            self.code = self.code or "today"

    @property
    def only_creates(self) -> bool:
        """Whether just the XPs' folders are wanted, so that the back end needn't take the jobs."""
        return False
