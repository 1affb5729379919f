"""Running an attempt, or a notebook's code, in a `Workspace`."""

import atexit
import functools
import logging
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from ..errors import OrchError
from ..experiment import files
from ..experiment.attempt import TRAIN, Attempt
from ..snapshot.contents import RECORD, Contents
from ..snapshot.delivery import Delivery
from ..snapshot.workspace import Workspace
from ..text import printable, some
from ..util import records
from .redirect import active
from .switch import use_workspace

logger = logging.getLogger(__name__)


def enter_workspace(attempt: Attempt, rank: int) -> Workspace | None:
    """Run the snapshot from a workspace, if its code needs one. Rank 0 fills it for all."""
    redirect = active()
    if redirect is None or attempt.spec.snapshot is None:
        return None
    snapshot = Path(redirect.orch_snapshot)
    contents = records.read(snapshot / RECORD, Contents)
    spec = attempt.spec
    if not contents:
        return None
    if not (contents.finds_root or spec.entry.needs_workspace(spec.overrides, snapshot)):
        return None
    # Training has the same paths in every attempt. Other attempts may run beside it.
    home = attempt.xp_folder if attempt.spec.kind == TRAIN else attempt.folder
    workspace = Workspace(home / files.WORKSPACE, Path(redirect.root), snapshot)
    ready = attempt.folder / files.WORKSPACE_READY
    if rank == 0:
        try:
            workspace.fill(contents)
            ready.touch()
        except OSError as error:
            raise OrchError(
                f"The job's code can't be copied to {workspace.folder}: {error.strerror}. "
                "Make room there, and submit the XP again with --retry."
            ) from None
    while not records.exists(ready):  # The monitor ends the wait if rank 0 fails.
        time.sleep(0.05)
    use_workspace(redirect, str(workspace.root))
    return workspace


def _tell(delivery: Delivery) -> None:
    for paths, message in (
        (delivery.beside, "The project has other files by their names, so the job's are"),
        (delivery.replaced, "What the job has replaced is kept, until you delete it"),
        (delivery.left, "These can't be moved to the project, and stay in the XP's folder"),
    ):
        if paths:
            logger.warning("%s: %s", message, some([printable(str(path)) for path in paths]))


def leave_workspace(workspace: Workspace, sig: str, has_completed: bool) -> None:
    """Give the project what a completed attempt wrote. Any other leaves that for the next."""
    try:
        if has_completed:
            _tell(workspace.hand_over(sig))
    except OSError as error:
        logger.warning("Not all in %s can be moved to the project: %s", workspace.folder, error)
    with suppress(OSError):
        workspace.unlink_secrets()


@functools.cache
def temporary_workspace(project: Path, snapshot: Path) -> str | None:
    """The root of a workspace that lasts as long as this process. None if the code needs none."""
    contents = records.read(snapshot / RECORD, Contents)
    if not contents or not contents.finds_root:
        return None
    workspace = Workspace(Path(tempfile.mkdtemp(prefix="orch-")), project, snapshot)

    def remove() -> None:
        with suppress(OSError):
            delivery = workspace.hand_over("notebook")
            _tell(delivery)
            if not delivery.left:
                shutil.rmtree(workspace.folder)

    workspace.fill(contents)
    atexit.register(remove)
    return str(workspace.root)
