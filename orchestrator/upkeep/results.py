"""Whether an XP holds anything that would take training to make again."""

import re
from pathlib import Path

from ..experiment import files
from ..experiment.attempt import Attempt
from ..experiment.state import State
from ..experiment.xp import XP

_DRAFT = re.compile(r"\..+\.tmp")


def _holds_data(path: Path) -> bool:
    """What can't be looked at may."""
    try:
        if path.is_dir() and not path.is_symlink():
            return any(_holds_data(inner) for inner in path.iterdir())
        return path.lstat().st_size > 0 and not _DRAFT.fullmatch(path.name)
    except FileNotFoundError:
        return False
    except OSError:
        return True


def has_results(xp: XP, attempts: list[Attempt]) -> bool:
    """Whether an attempt has completed, or has left more than logs: metrics, a checkpoint, media or any other file."""
    endings = (attempt.exit_record() for attempt in attempts)
    if any(exit_record and exit_record.state == State.COMPLETED for exit_record in endings):
        return True
    paths = [path for path in xp.folder.iterdir() if path.name not in files.BOOKKEEPING]
    paths += [attempt.folder / name for attempt in attempts for name in files.ATTEMPT_RESULTS]
    return any(map(_holds_data, paths))
