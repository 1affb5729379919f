"""Telling a user of failures, and of a grid's end."""

from collections.abc import Sequence

from ..project.project import Project
from ..scheduling.launches import Launch
from ..states.status import Status


def are_on(project: Project) -> bool:
    """Whether the project or the user has asked for alerts."""
    return False


def send_due(project: Project, launch: Launch, statuses: Sequence[Status], has_ended: bool) -> None:
    """Send the alerts that these statuses call for, unless they have been sent."""
