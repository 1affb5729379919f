"""The XPs that a query is about: read once for `ls`, or kept fresh for the dashboard."""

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
from ...states.lookup import ProjectLike, named, state_counts, unsigned_in
from ...states.state_counts import BriefStatus, count_states
from ...util.memory import collecting_seldom
from ..targets import Target, flattened, words_of, xps_of
from .answers import answer
from .listing import Listing
from .query import Conditions, Names, Query
from .rows import Row

FRESH_SECONDS = 3
IDLE_SHARE = 5
"""After reading all XPs, the catalog rests this many times as long: a login node is shared."""
_ENDED = (State.COMPLETED, State.PRUNED, State.FAILED, State.CANCELLED)

Key = tuple[str, str | None]
"""An XP's signature, and a kind of attempt or None for its main kind."""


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
    """Filter, sort and tabulate XPs, as `orch ls` does.

        ls("my_grid", where="optim.lr<1e-3", sort="valid.loss", limit=5).to_frame()

    Args:
        *targets: Grids, signatures, statuses or listings. By default, all the project's XPs.
        where: A condition such as "optim.lr<1e-3 and state==completed", or several that must hold.
        sort: The settings or metrics to sort by. `-name` sorts from the largest down.
        limit: The most rows to return.
        columns: The columns to show in place of the usual ones. `+name` adds to those.
        best: Whether metrics are of each XP's best epoch, and not of its last.
        mean_over: Settings such as "seed". XPs that differ only in these give one row of means.
        project: The project or its folder. By default, that of the current folder.

    Returns:
        A table that prints itself and has `to_frame()`. Going through it gives the XPs' statuses.

    Raises:
        UsageError: A target or a name is unknown, or a condition can't be read.
    """
    project = find_project(project)
    words = words_of(targets) if targets else []
    if targets:
        counts = count_states(project, named(words, project))
    else:
        counts = state_counts(project=project)
    rows = [Row(project.store.xp(brief.sig), brief) for brief in counts.briefs]
    rows += map(Row.of_unsigned, unsigned_in(words, project, counts.briefs))
    return answer(project, rows, Query(None, where, sort, columns, best, mean_over, limit))


def matching(
    targets: Sequence[Target], where: Conditions, sort: Names, project: ProjectLike
) -> list[XP]:
    """Return the XPs of the targets, or with none all the project's, that meet the conditions."""
    given = [list(flattened(targets))] if targets else []  # A generator gives its items only once.
    xps = {xp.sig: xp for xp in xps_of(given, project)}
    if not xps or not (where or sort):
        return list(xps.values())
    sigs = dict.fromkeys(ls(*given, where=where, sort=sort, columns="sig", project=project).sigs)
    return [xps[sig] for sig in (sigs if sort else xps) if sig in sigs and sig in xps]


def _history_stamp(xp: XP) -> tuple[int, int] | None:
    """Return what changes when `dora run` trains an XP further, which leaves no attempt."""
    with suppress(OSError):
        stat = xp.history_path.stat()
        return stat.st_size, stat.st_mtime_ns
    return None


def _is_unchanged(row: Row, now: BriefStatus) -> bool:
    before = row.brief
    has_ended = before.state in _ENDED and not before.live
    return has_ended and (before.state, before.attempt) == (now.state, now.attempt)


class Catalog:
    """Answers many queries, from any thread.

    What it has read of an XP that has ended is kept until that XP runs again.
    """

    def __init__(self, project: Project) -> None:
        self.project, self._lock = project, threading.Lock()
        self._rows: dict[Key, Row] = {}
        self._stamps: dict[str, tuple[int, int] | None] = {}
        self._grids: dict[str, Membership] = {}
        self._fresh_until = 0.0

    def grids(self) -> list[dict[str, Any]]:
        """Return each grid's `name`, `size`, counts of `states`, and when it was `updated`."""
        with self._lock:
            self._refresh()
            return [self._describe(name, grid) for name, grid in self._grids.items()]

    def query(self, query: Query) -> Listing:
        targets = [query.grid] if isinstance(query.grid, str) else list(query.grid or ())
        wanted = named(targets, self.project) if targets else []
        with self._lock:
            self._refresh(wanted)
            if targets:
                rows = [row for key in wanted if (row := self._row(*key))]
                if query.has_unsigned:
                    briefs = [row.brief for row in rows]
                    rows += map(Row.of_unsigned, unsigned_in(targets, self.project, briefs))
            else:
                rows = [row for (_, kind), row in self._rows.items() if kind is None]
                rows.sort(key=lambda row: row.brief.created)
            return answer(self.project, rows, query)

    def _describe(self, name: str, grid: Membership) -> dict[str, Any]:
        rows = filter(None, map(self._row, grid.sigs, grid.kinds))
        states = Counter(str(row.brief.state) for row in rows)
        states.update(str(State.WAITING) for _ in grid.outlook.unsigned)
        size = len(grid.sigs) + len(grid.outlook.unsigned)
        return {"name": name, "size": size, "states": dict(states), "updated": grid.updated}

    def _row(self, sig: str, kind: str | None) -> Row | None:
        row = self._rows.get((sig, kind))
        return self._rows.get((sig, None)) if row is None and kind == TRAIN else row

    def _refresh(self, wanted: Sequence[Key] = ()) -> None:
        started, store = time.monotonic(), self.project.store
        if started < self._fresh_until and all(self._row(*key) for key in wanted):
            return
        self._grids = {}
        for name in store.grid_names():
            with suppress(RecordError):
                self._grids[name] = store.membership(name) or Membership([], [])
        keys = self._keys(wanted)
        stamps = {sig: _history_stamp(store.xp(sig)) for sig, _ in keys}
        rows = {}
        for key, brief in zip(keys, count_states(self.project, keys).briefs, strict=True):
            row = self._rows.get(key)
            has_same_history = self._stamps.get(brief.sig) == stamps[brief.sig]
            if row and has_same_history and _is_unchanged(row, brief) and not row.damage:
                row.renew(brief)
            else:
                row = Row(store.xp(brief.sig), brief)
            rows[key] = row
        self._rows, self._stamps = rows, stamps
        now = time.monotonic()
        self._fresh_until = now + max(FRESH_SECONDS, IDLE_SHARE * (now - started))

    def _keys(self, wanted: Sequence[Key]) -> list[Key]:
        """Return all XPs, with the other stages that grids want and XPs that have no folder."""
        keys: dict[Key, None] = {(sig, None): None for sig in self.project.store.sigs()}
        wanted = list(wanted)
        for grid in self._grids.values():
            wanted += zip(grid.sigs, grid.kinds, strict=False)
        for sig, kind in wanted:
            if kind not in (TRAIN, None) or (sig, None) not in keys:
                keys[sig, kind] = None
        return list(keys)
