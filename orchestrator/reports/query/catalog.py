"""The XPs that a query is about: read once for a command, or kept fresh for the dashboard. Nothing is stored."""

import os
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ...errors import RecordError
from ...experiment.attempt import TRAIN
from ...experiment.state import State
from ...experiment.store import Membership
from ...experiment.xp import XP
from ...project.discovery import find_project
from ...project.project import Project
from ...states.counts import Glance, take_census
from ...states.lookup import ProjectLike, census, named
from ...util.memory import collecting_seldom
from ..targets import Target, flattened, words_of, xps_of
from .listing import Listing
from .query import Conditions, Names, Query, answer
from .rows import Row

FRESH_SECONDS = 3
IDLE_SHARE = 5
"""After reading all XPs, the catalog rests at least this many times as long: a login node is shared."""
_ENDED = (State.COMPLETED, State.FAILED, State.CANCELLED)


def _targets(query: Query) -> list[str]:
    return [query.grid] if isinstance(query.grid, str) else list(query.grid or ())


@collecting_seldom()
def ls(
    *targets: Target,
    where: Conditions = None,
    sort: Names = (),
    limit: int | None = None,
    columns: Names = (),
    best: bool = False,
    mean_over: Names = (),
    project: ProjectLike = None,
) -> Listing:
    """The XPs of these grids or signatures, or all the project's, as `orch ls` shows them.

    ls("my_grid", where="optim.lr<1e-3 and state==completed", sort="valid.loss", limit=5).to_frame()
    """
    project = find_project(project)
    store = project.store
    found = (
        take_census(project, named(words_of(targets), project))
        if targets
        else census(project=project)
    )
    xps = str(store.folder / "xps")
    rows = [Row(xps, glance) for glance in found.glances]
    return answer(project, rows, Query(None, where, sort, columns, best, mean_over, limit))


def matching(
    targets: Sequence[Target], where: Conditions, sort: Names, project: ProjectLike
) -> list[XP]:
    """The XPs of the targets, or with none all the project's, that meet the conditions."""
    given = [list(flattened(targets))] if targets else []  # A generator gives its items only once.
    xps = {xp.sig: xp for xp in xps_of(given, project)}
    if not xps or not (where or sort):
        return list(xps.values())
    sigs = dict.fromkeys(ls(*given, where=where, sort=sort, columns="sig", project=project).sigs)
    return [xps[sig] for sig in (sigs if sort else xps) if sig in sigs and sig in xps]


def _history_stamp(xps: str, sig: str) -> tuple[int, int] | None:
    """`dora run` trains an XP further without leaving a record of the attempt."""
    with suppress(OSError):
        stat = os.stat(f"{xps}/{sig}/history.json")
        return stat.st_size, stat.st_mtime_ns
    return None


def _is_as_before(before: Glance, now: Glance) -> bool:
    return (
        before.state in _ENDED
        and not before.live
        and (before.state, before.attempt) == (now.state, now.attempt)
    )


class Catalog:
    """Answers many queries, from any thread. What it has read of an XP that has ended is kept until that runs again."""

    def __init__(self, project: Project) -> None:
        self.project, self._lock = project, threading.Lock()
        self._rows: dict[tuple[str, str | None], Row] = {}
        self._stamps: dict[str, tuple[int, int] | None] = {}
        self._grids: dict[str, Membership] = {}
        self._fresh_until = 0.0

    def _refresh(self, wanted: Sequence[tuple[str, str | None]] = ()) -> None:
        """A grid may want a stage of an XP other than training, or an XP that has no folder."""
        started, store = time.monotonic(), self.project.store
        if started < self._fresh_until and all(self._row(*key) for key in wanted):
            return
        self._grids = {}
        for name in store.grid_names():
            with suppress(RecordError):
                self._grids[name] = store.membership(name) or Membership([], [])
        keys: dict[tuple[str, str | None], None] = {(sig, None): None for sig in store.sigs()}
        for sig, kind in [
            *wanted,
            *(
                pair
                for one in self._grids.values()
                for pair in zip(one.sigs, one.kinds, strict=False)
            ),
        ]:
            if kind not in (TRAIN, None) or (sig, None) not in keys:
                keys[sig, kind] = None
        xps, before, self._rows = os.fspath(store.folder / "xps"), self._rows, {}
        stamps, self._stamps = self._stamps, {sig: _history_stamp(xps, sig) for sig, _ in keys}
        for key, glance in zip(keys, take_census(self.project, list(keys)).glances, strict=True):
            row = before.get(key) if stamps.get(glance.sig) == self._stamps[glance.sig] else None
            if row and _is_as_before(row.glance, glance) and not row.damage:
                row.renew(glance)
            else:
                row = Row(xps, glance)
            self._rows[key] = row
        self._fresh_until = time.monotonic() + max(
            FRESH_SECONDS, IDLE_SHARE * (time.monotonic() - started)
        )

    def _row(self, sig: str, kind: str | None) -> Row | None:
        return self._rows.get((sig, kind)) or (
            self._rows.get((sig, None)) if kind in (TRAIN, None) else None
        )

    def grids(self) -> list[dict[str, Any]]:
        """Each grid that has been run: its `name`, `size`, `states` with their counts, and when it was `updated`."""
        with self._lock:
            self._refresh()
            found = []
            for name, grid in self._grids.items():
                rows = filter(None, map(self._row, grid.sigs, grid.kinds))
                states = Counter(str(row.glance.state) for row in rows)
                found.append(
                    {
                        "name": name,
                        "size": len(grid.sigs),
                        "states": dict(states),
                        "updated": grid.updated,
                    }
                )
            return found

    def query(self, query: Query) -> Listing:
        wanted = named(targets, self.project) if (targets := _targets(query)) else []
        with self._lock:
            self._refresh(wanted)
            if targets:
                rows = [row for key in wanted if (row := self._row(*key))]
            else:
                rows = [row for (_, kind), row in self._rows.items() if kind is None]
                rows.sort(key=lambda row: row.glance.created)
            return answer(self.project, rows, query)
