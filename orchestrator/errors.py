"""Errors that are shown as a message, without a traceback. Each gives the value, the cause and the next step."""

import difflib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager


class OrchError(Exception):
    """Something failed outside the user's command: the scheduler, the disk, a checkpoint."""

    exit_status = 1
    _mask: Callable[[str], str] = str

    def __str__(self) -> str:
        return OrchError._mask(super().__str__())


def mask_with(mask: Callable[[str], str]) -> None:
    """Any error may quote a resolved value, so the secrets of `.env` are taken out of them all."""
    OrchError._mask = mask


class UsageError(OrchError):
    """The command, the config or the grid is wrong. Nothing was submitted."""

    exit_status = 2
    problems: tuple[str, ...] = ()
    """Its parts, if it reports several."""


class BackendError(OrchError):
    """The back end refused a request or didn't answer."""


class RecordError(OrchError):
    """A stored file can't be read."""


class NewerFormat(RecordError):
    """A stored file is whole, but a later release of orch wrote it."""


def nearest(word: str, candidates: Iterable[str], cutoff: float = 0.6) -> str | None:
    matches = difflib.get_close_matches(word[:200], list(candidates), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def did_you_mean(word: str, candidates: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence to append to an error, or nothing when no candidate is close."""
    match = nearest(word, candidates, cutoff)
    return f" Did you mean {match!r}?" if match else ""


def raise_all(problems: list[str]) -> None:
    """Report every problem at once."""
    if len(problems) == 1:
        raise UsageError(problems[0])
    if problems:
        listed = "".join("\n  - " + problem.replace("\n  - ", "\n    - ") for problem in problems)
        error = UsageError(f"{len(problems)} problems:{listed}")
        error.problems = tuple(problems)
        raise error


def problems_of(error: UsageError) -> list[str]:
    return list(error.problems or [str(error)])


@contextmanager
def noting(problems: list[str]) -> Iterator[None]:
    """Add what the block finds wrong to `problems`, and go on after it."""
    try:
        yield
    except UsageError as error:
        problems += problems_of(error)
