"""The ways to name XPs in Python: grids, signatures, statuses, listings, frames, or lists."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, Protocol, cast, runtime_checkable

from ..errors import UsageError
from ..experiment.xp import XP
from ..project.discovery import find_project
from ..states.lookup import ProjectLike, find_xp, select
from ..states.status import Status
from ..text import shorten


@runtime_checkable
class XPTable(Protocol):
    """A table that knows its XPs, such as the listing that `ls` returns."""

    def xps(self) -> list[XP]: ...


Target = str | Status | XP | XPTable | Iterable[Any]


def is_table(target: Target) -> bool:
    """Whether it is a listing or a pandas frame, and so has an order."""
    return isinstance(target, XPTable) or hasattr(target, "columns")


def flattened(targets: Iterable[Target]) -> Iterator[str | XP]:
    """Yield names as they are, and the XPs of statuses and listings, which know their project."""
    for target in targets:
        if isinstance(target, str | XP):
            yield target
        elif isinstance(target, Status):
            yield from [target.xp] if target.sig else []
        elif isinstance(target, XPTable):
            yield from target.xps()
        elif isinstance(target, dict):
            if "sig" not in target and "sigs" not in target:
                raise UsageError(
                    "A row without a `sig` names no XP. Give signatures, or the listing itself."
                )
            yield from flattened([target["sig" if "sig" in target else "sigs"] or []])
        elif is_table(target):  # Its items would be the columns' names.
            yield from flattened(cast(Any, target).reset_index().to_dict("records"))
        elif isinstance(target, Iterable) and not isinstance(target, bytes):
            yield from flattened(target)
        else:
            raise UsageError(
                f"{shorten(repr(target))} names no XP. "
                "Give signatures or grids as text, statuses, or a listing."
            )


def words_of(targets: Iterable[Target]) -> list[str]:
    """Return the targets as a command line would have them."""
    return [target.sig if isinstance(target, XP) else target for target in flattened(targets)]


def xps_of(targets: Sequence[Target], project: ProjectLike) -> list[XP]:
    """Return the targets' XPs, each once. Without targets, all the project's."""
    if not targets:
        store = find_project(project).store
        return list(map(store.xp, store.sigs()))
    xps: list[XP] = []
    for are_names, group in groupby(flattened(targets), lambda target: isinstance(target, str)):
        given: list[Any] = list(group)
        xps += select(given, project) if are_names else given
    return list({xp.sig: xp for xp in xps}.values())


def one_xp(target: str | int | Status, project: ProjectLike) -> XP:
    """Return the XP of a status, a signature, the start of one, or a job id."""
    if isinstance(target, Status):
        return target.xp
    return find_xp(find_project(project).store, str(target))
