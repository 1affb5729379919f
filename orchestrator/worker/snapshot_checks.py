"""Checking that an attempt has the code it was submitted with, and explaining what that lacks."""

import os
import re
import socket
import sys
from collections.abc import Iterator
from importlib.machinery import all_suffixes
from pathlib import Path

from ..errors import RecordError
from ..experiment.attempt import Attempt
from ..experiment.reasons import Reason
from ..experiment.store import Store
from ..experiment.xp import XP
from ..project.git import pattern_for
from ..snapshot.contents import RECORD, Contents, damaged_files
from ..text import printable, some
from ..util import records
from .exits import RunFailure
from .redirect import Redirect, active
from .switch import use_snapshot

_RETRY = "Submit the XP again with --retry, which takes a new snapshot."


def _require_whole(folder: Path, every_file: bool) -> None:
    try:
        contents = records.read(folder / RECORD, Contents)
        damaged = damaged_files(folder, contents) if contents and every_file else []
    except (RecordError, AttributeError, LookupError, TypeError) as error:
        message = f"The job's code snapshot is damaged: {error}. {_RETRY}"
        raise RunFailure(Reason.SNAPSHOT_DAMAGED, message) from None
    if contents is None:
        node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        raise RunFailure(
            Reason.SNAPSHOT_MISSING,
            f"The job's code snapshot {folder} is missing: it was deleted, or {node} doesn't see "
            f"it. {_RETRY}",
        )
    if damaged:
        raise RunFailure(
            Reason.SNAPSHOT_DAMAGED,
            f"In the job's code snapshot {folder}, {some(map(printable, damaged))} changed or went "
            "missing after the submission. Code must write to its XP's folder, not beside its own "
            f"files. {_RETRY}",
        )


def require_snapshot(attempt: Attempt, rank: int) -> None:
    """Raise unless this process imports the attempt's snapshot, whole, if it has one."""
    spec = attempt.spec
    if spec.snapshot is None:
        return
    folder = Store.of(XP(attempt.xp_folder)).snapshot(spec.snapshot)
    _require_whole(folder, every_file=rank == 0)
    if active() is None:  # A shared file system may have been late to show the snapshot.
        use_snapshot(Redirect(spec.project, str(folder)))
    source = os.path.join(spec.project, "src")  # The project itself may have lost this folder.
    if (folder / "src").is_dir() and source not in sys.path:
        sys.path.insert(0, source)


def _paths_sought(error: BaseException, redirect: Redirect) -> Iterator[str]:
    """The paths in the project that might have spared this error."""
    if isinstance(error, FileNotFoundError) and isinstance(error.filename, str | Path):
        yield redirect.original_of(os.path.normpath(error.filename)) or ""
    if not (isinstance(error, ImportError) and error.name):
        return
    member = re.match(r"cannot import name '(\w+)'", str(error))
    module = f"{error.name}.{member[1]}" if member else error.name
    package, _, name = module.rpartition(".")
    searched = getattr(sys.modules.get(package), "__path__", sys.path)
    folders = [os.path.abspath(redirect.original_of(folder) or folder) for folder in searched]
    if package:  # If its own import has failed, it isn't among the modules.
        folders += [os.path.join(folder, *package.split(".")) for folder in sys.path]
    for folder in folders:
        for suffix in (*all_suffixes(), ""):
            yield os.path.join(folder, name + suffix)


def _with_causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain


def left_out_advice(error: BaseException) -> str | None:
    """What to do if the error is about a file that the project has and the snapshot hasn't."""
    redirect = active()
    if redirect is None:
        return None
    for cause in _with_causes(error):
        for path in _paths_sought(cause, redirect):
            copy = redirect.copy_of(path) if os.path.exists(path) else None
            if copy and not os.path.lexists(copy):
                name = os.path.relpath(copy, redirect.orch_snapshot)
                return (
                    f"{printable(name)} is in the project but not in the job's code snapshot. "
                    f"If it is ignored, put include = [{pattern_for(name)!r}] under "
                    f"[tool.orch.snapshot] in pyproject.toml. {_RETRY}"
                )
    return None
