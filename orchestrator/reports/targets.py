"""What a notebook names XPs by: grids, signatures, statuses, listings, their frames, or lists of these."""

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
    """A listing, or a frame of pandas'."""
    return isinstance(target, XPTable) or hasattr(target, "columns")


def flattened(targets: Iterable[Target]) -> Iterator[str | XP]:
    """Statuses and listings give XPs, since they know their own project."""
    for target in targets:
        if isinstance(target, str | XP):
            yield target
        elif isinstance(target, Status):
            yield target.xp
        elif isinstance(target, XPTable):
            yield from target.xps()
        elif isinstance(target, dict):
            if "sig" not in target and "sigs" not in target:
                raise UsageError(
                    "A row without a `sig` names no XP. Give signatures, or the listing itself."
                )
            yield from flattened([target["sig" if "sig" in target else "sigs"]])
        elif is_table(target):  # Its items would be the columns' names.
            yield from flattened(cast(Any, target).reset_index().to_dict("records"))
        elif isinstance(target, Iterable) and not isinstance(target, bytes):
            yield from flattened(target)
        else:
            raise UsageError(
                f"{shorten(repr(target))} names no XP. Give signatures or grids as text, statuses, or a listing."
            )


def words_of(targets: Iterable[Target]) -> list[str]:
    return [one.sig if isinstance(one, XP) else one for one in flattened(targets)]


def xps_of(targets: Sequence[Target], project: ProjectLike) -> list[XP]:
    """Each once. Without targets, all the project's."""
    if not targets:
        store = find_project(project).store
        return list(map(store.xp, store.sigs()))
    found = (
        xp
        for is_word, run in groupby(flattened(targets), lambda one: isinstance(one, str))
        for xp in (select(list(map(str, run)), project) if is_word else cast(Iterable[XP], run))
    )
    return list({xp.sig: xp for xp in found}.values())


def one_xp(target: str | int | Status, project: ProjectLike) -> XP:
    """By status, signature, the start of one, or job id."""
    return (
        target.xp
        if isinstance(target, Status)
        else find_xp(find_project(project).store, str(target))
    )
