"""Files that every attempt writes under one name, such as flashy's checkpoint, and that only the newest may replace.

A worker writes a draft in its own attempt's folder, checks its claim, and renames. Its successor deletes that draft
before it reads anything, so the rename fails even if the worker was frozen right after the check.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from ..errors import OrchError
from ..experiment.attempt import Attempt, folder_name

_SUFFIX = ".draft"


def require_claim(attempt: Attempt) -> None:
    if attempt.is_superseded():
        raise OrchError(
            "The XP was cleared or has a newer attempt, so this one stops without writing."
        )


def is_in_xp(attempt: Attempt, path: str | os.PathLike[str]) -> bool:
    return Path(path).parent.resolve().is_relative_to(attempt.xp_folder.resolve())


@contextmanager
def replacing(
    attempt: Attempt, path: str | os.PathLike[str], mode: str = "wb"
) -> Iterator[IO[Any]]:
    """A file that takes the place of `path`, in the XP's folder, once it is whole."""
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
    for number in range(1, attempt.number):
        for draft in attempt.folder.with_name(folder_name(attempt.spec.kind, number)).glob(
            f".*{_SUFFIX}"
        ):
            with suppress(OSError):
                draft.unlink()
