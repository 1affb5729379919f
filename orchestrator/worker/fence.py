"""Fencing: only the newest attempt may replace a file that all attempts write under one name.

flashy's checkpoint is one. A worker writes a draft in its own attempt's folder, checks its claim,
and renames. Its successor deletes that draft before it reads anything, so the rename fails even if
the worker was frozen right after the check.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from ..errors import OrchError
from ..experiment.attempt import Attempt, folder_name

SUPERSEDED = "The XP was cleared or has a newer attempt, so this one stops without writing."
_SUFFIX = ".draft"


def require_claim(attempt: Attempt) -> None:
    """Raise unless this is still the XP's newest attempt."""
    if attempt.is_superseded():
        raise OrchError(SUPERSEDED)


def is_in_xp(attempt: Attempt, path: str | os.PathLike[str]) -> bool:
    """Whether a file is in the folder of the attempt's XP."""
    return Path(path).parent.resolve().is_relative_to(attempt.xp_folder.resolve())


@contextmanager
def replacing(
    attempt: Attempt, path: str | os.PathLike[str], mode: str = "wb"
) -> Iterator[IO[Any]]:
    """Open a file that takes the place of `path`, in the XP's folder, once it is whole."""
    require_claim(attempt)
    draft = attempt.folder / f".{os.urandom(6).hex()}{_SUFFIX}"
    try:
        with open(draft, mode) as file:
            yield file
        with open(draft, "rb") as written:  # The caller may have closed its own.
            os.fsync(written.fileno())
        require_claim(attempt)
        os.replace(draft, path)
    except FileNotFoundError:
        require_claim(attempt)
        raise
    finally:
        draft.unlink(missing_ok=True)


def revoke_earlier_drafts(attempt: Attempt) -> None:
    """Delete the drafts of earlier attempts, so that their workers can't rename them."""
    for number in range(1, attempt.number):
        folder = attempt.folder.with_name(folder_name(attempt.spec.kind, number))
        for draft in folder.glob(f".*{_SUFFIX}"):
            with suppress(OSError):
                draft.unlink()
