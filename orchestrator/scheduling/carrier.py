"""What has to be in place for a launch to go on once its command has ended."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ..backends.base import Backend, Keeper, SubmitLimit
from ..config.resources import Resources
from ..errors import BackendError, UsageError
from .launches import Launch, LaunchContext

FIRST_DELAY_SECONDS = 120
"""When a new keeper runs if its launcher is killed before it has said which jobs to wait for."""


@dataclass
class Carrier:
    """Has jobs carry a launch on: their tails, and where tails can be lost, a keeper."""

    launch: Launch
    context: LaunchContext
    backend: Backend
    is_in_job: bool = False
    """Whether this process is a tail or a keeper, and not a command of the user's."""
    has_keeper: bool = False
    """Whether this process has seen one in the queue."""
    refusal: str | None = None
    """Why the site takes no keeper, if that is not for its submit limit."""
    expects_more: bool = False

    @cached_property
    def keeper(self) -> Keeper | None:
        return self.backend.keeper(self.launch.folder) if self.launch.is_unattended else None

    @property
    def uses_keeper(self) -> bool:
        """Whether the launch has asked for a keeper. It then has one until its end."""
        return self.keeper is not None and self.keeper.is_wanted()

    def expect_completions(self) -> None:
        """Have the tails of jobs that complete look after the launch too."""
        if self.launch.is_unattended:
            self.launch.set_awaited(self.context)

    def expect_more(self, resources: Resources) -> None:
        """Prepare for XPs that are submitted later. Call it before the submit limit is used up."""
        if not self.expects_more:
            self.expects_more = True
            self.expect_completions()
            self._arm(resources, None, FIRST_DELAY_SECONDS)

    def keep(self, resources: Resources, job_ids: Sequence[str], delay_seconds: float) -> None:
        """Have the keeper run once one of these jobs has ended, and no sooner than the delay."""
        self.expect_completions()
        self._arm(resources, job_ids, delay_seconds)

    def dismiss_keeper(self) -> None:
        self.has_keeper = False
        if self.keeper:
            self.keeper.dismiss()

    def _arm(self, resources: Resources, job_ids: Sequence[str] | None, seconds: float) -> None:
        if self.keeper is None:
            return
        self.has_keeper, self.refusal = False, None
        try:
            self.keeper.arm(resources, job_ids, seconds)
            self.has_keeper = True
        except SubmitLimit:
            pass
        except (BackendError, UsageError) as error:  # The tails may well do without it.
            self.refusal = str(error).partition("\n")[0]
