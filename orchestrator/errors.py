"""Errors that are shown as a message, without a traceback.

A message gives the value, the cause and the next step.
"""

import difflib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from .text import masked


class OrchError(Exception):
    """The base of orch's errors. Itself, it means that something outside the command failed.

    That may be the scheduler, the disk or a checkpoint.

    Attributes:
        exit_status: What the `orch` command exits with.
    """

    exit_status = 1

    def __str__(self) -> str:
        return masked(super().__str__())  # Any message may quote a value that holds a secret.


class UsageError(OrchError):
    """The command, the config or the grid is wrong. Nothing was submitted."""

    exit_status = 2
    problems: tuple[str, ...] = ()
    """Its parts, if it reports several."""


class NeedsCode(OrchError):
    """Only running the project's code could tell, which a command that only reads doesn't do."""


class BackendError(OrchError):
    """The back end refused a request or didn't answer."""


class RecordError(OrchError):
    """A stored file can't be read."""


class NewerFormat(RecordError):
    """A stored file is whole, but a later release of orch wrote it."""


def nearest(word: str, candidates: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the candidate that is most like a mistyped word, if any is as alike as `cutoff`."""
    matches = difflib.get_close_matches(word[:200], list(candidates), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def did_you_mean(word: str, candidates: Iterable[str], cutoff: float = 0.6) -> str:
    """Return a sentence to append to an error, or nothing when no candidate is close."""
    match = nearest(word, candidates, cutoff)
    return f" Did you mean {match!r}?" if match else ""


def raise_all(problems: list[str]) -> None:
    """Raise one UsageError that lists every problem, if there are any."""
    if len(problems) == 1:
        raise UsageError(problems[0])
    if problems:
        listed = "".join("\n  - " + problem.replace("\n  - ", "\n    - ") for problem in problems)
        error = UsageError(f"{len(problems)} problems:{listed}")
        error.problems = tuple(problems)
        raise error


def problems_of(error: UsageError) -> list[str]:
    """Return the problems that an error reports, whether one or several."""
    return list(error.problems or [str(error)])


@contextmanager
def noting(problems: list[str]) -> Iterator[None]:
    """Add a UsageError of the block to `problems`, and go on after it."""
    try:
        yield
    except UsageError as error:
        problems += problems_of(error)


def last_line_in(error: BaseException, is_users: Callable[[str], bool]) -> str | None:
    """The last "FILE, line N" of an error's traceback whose file is the user's, if there is one."""
    import traceback

    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if is_users(frame.filename):
            return f"{frame.filename}, line {frame.lineno}"
    return None
