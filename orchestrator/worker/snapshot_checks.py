"""Checking that an attempt has the code that it was submitted with, and explaining what its snapshot lacks."""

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
from ..snapshot.code.record import RECORD, Contents, damaged_files
from ..text import printable, some
from ..util import records
from .exits import RunFailure
from .redirect import Redirect, active
from .switch import use_snapshot

_RETRY = "Submit the XP again with --retry, which takes a new snapshot."


def _check(folder: Path, every_file: bool) -> None:
    try:
        contents = records.read(folder / RECORD, Contents)
        damaged = damaged_files(folder, contents) if contents and every_file else []
    except (RecordError, AttributeError, LookupError, TypeError) as error:
        raise RunFailure(
            Reason.SNAPSHOT_DAMAGED, f"The job's code snapshot is damaged: {error}. {_RETRY}"
        ) from None
    if contents is None:
        raise RunFailure(
            Reason.SNAPSHOT_MISSING,
            f"The job's code snapshot {folder} is missing: it was deleted, or "
            f"{os.environ.get('SLURMD_NODENAME') or socket.gethostname()} doesn't see it. {_RETRY}",
        )
    if damaged:
        raise RunFailure(
            Reason.SNAPSHOT_DAMAGED,
            f"In the job's code snapshot {folder}, {some(map(printable, damaged))} changed or went missing after the "
            f"submission. Code must write to its XP's folder, not beside its own files. {_RETRY}",
        )


def require_snapshot(attempt: Attempt, rank: int) -> None:
    """Raise unless this process imports the attempt's snapshot, whole. An attempt without one needs nothing."""
    spec = attempt.spec
    if spec.snapshot is None:
        return
    folder = Store.of(XP(attempt.xp_folder)).snapshot(spec.snapshot)
    _check(folder, every_file=rank == 0)
    if active() is None:  # A shared file system may show the snapshot only now.
        use_snapshot(Redirect(spec.project, str(folder)))
    source = os.path.join(spec.project, "src")
    if (
        folder / "src"
    ).is_dir() and source not in sys.path:  # Even if the project no longer has it.
        sys.path.insert(0, source)


def _sought(error: BaseException, redirect: Redirect) -> Iterator[str]:
    """The paths in the project that might have spared this error."""
    if isinstance(error, FileNotFoundError) and isinstance(error.filename, str | Path):
        yield redirect.original_of(os.path.normpath(error.filename)) or ""
    elif isinstance(error, ImportError) and error.name:
        member = re.match(r"cannot import name '(\w+)'", str(error))
        parent, _, name = (f"{error.name}.{member[1]}" if member else error.name).rpartition(".")
        for entry in getattr(sys.modules.get(parent), "__path__", sys.path):
            folder = os.path.abspath(redirect.original_of(entry) or entry)
            yield from (os.path.join(folder, name + suffix) for suffix in (*all_suffixes(), ""))
        # A package whose own import failed is no longer loaded.
        for folder in sys.path if parent else ():
            yield from (
                os.path.join(folder, *parent.split("."), name + suffix)
                for suffix in (*all_suffixes(), "")
            )


def left_out_advice(error: BaseException) -> str | None:
    """What to do if the error is about a file that the project has and the snapshot hasn't."""
    redirect, chain = active(), [error]
    if redirect is None:
        return None
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    for path in (path for one in chain for path in _sought(one, redirect)):
        copy = redirect.copy_of(path) if os.path.exists(path) else None
        if copy and not os.path.lexists(copy):
            name = os.path.relpath(copy, redirect.orch_snapshot)
            return (
                f"{printable(name)} is in the project but not in the job's code snapshot. If it is ignored, put "
                f"include = [{pattern_for(name)!r}] under [tool.orch.snapshot] in pyproject.toml. {_RETRY}"
            )
    return None
