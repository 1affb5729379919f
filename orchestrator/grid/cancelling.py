"""`orch cancel`, as a function. What submits jobs is slow to import, and is seldom needed here."""

from collections.abc import Sequence

from ..experiment.reasons import Reason
from ..experiment.state import State
from ..project.discovery import find_project
from ..project.project import Project
from ..scheduling.launches import label_of
from ..scheduling.stopping import cancel_jobs, wait_until_stopped
from ..states.lookup import ProjectLike, launch_names, members
from ..states.staleness.checker import StalenessChecker
from ..states.status import Status, observe


def cancel(*targets: str, project: ProjectLike = None) -> list[Status]:
    """Cancel the jobs of XPs, and wait until they have saved and stopped.

    A grid is stopped as a whole: no job starts any more of its XPs.

    Args:
        targets: Signatures, job ids or names of grids.
        project: The project, or a folder in it. By default, that of the current folder.

    Returns:
        The statuses of the XPs that were cancelled.

    Raises:
        OrchError: If a job is another user's, or the back end can't be asked.
    """
    project = find_project(project)
    store = project.store
    for name in launch_names(targets, project):
        from .launching import stop_launch

        stop_launch(project, name)  # First, or it might add XPs that are not seen here.
    statuses = observe(store, [(store.xp(sig), kind) for sig, kind in members(targets, project)])
    stopped = wait_until_stopped(store, cancel_jobs(store, statuses, Reason.BY_REQUEST))
    wake_others(project, stopped)
    return StalenessChecker(project).mark(stopped)


def wake_others(project: Project, statuses: Sequence[Status]) -> None:
    """Carry on the launches that have these XPs too, since a cancelled job may run no tail."""
    if labels := [label_of(status.key) for status in statuses if status.state is State.CANCELLED]:
        from .tail import BYSTANDER, wake

        wake(project.store, labels, BYSTANDER)
