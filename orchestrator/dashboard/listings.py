"""The views of many XPs: grids, the table, overlaid curves and parallel coordinates. Each has a bounded size."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..errors import OrchError, UsageError, did_you_mean
from ..experiment import history
from ..experiment.config import leaves
from ..project.project import Project
from ..reports.query.catalog import Catalog
from ..reports.query.fields import CONFIG, FACTS, METRIC, SEVERAL
from ..reports.query.listing import Heading, Listing
from ..reports.query.query import Query
from ..reports.summary import stale_notes
from ..states.names import factor_names
from ..text import shorten
from . import overlays
from .asking import Asked, cell, spread, to_number
from .files import check_records
from .memo import Memo
from .overlays import MAX_CHARTS, MAX_NAMES, MAX_XPS, Overlays, View

PAGE_SIZE = 50
MAX_COLUMNS = 60
MAX_GRIDS = 200
NEWEST = 8
MAX_LINES = 1000
MAX_AXES, DEFAULT_AXES = 16, 8
EXTREMES = 100
"""Of the lines of a sample, so many are the lowest, and as many the highest."""


def _sample(ranked: list[dict[str, Any]], others: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """`others` have no finite value. They keep their share, and at least EXTREMES, since they are often the point."""
    if len(ranked) + len(others) <= MAX_LINES:
        return ranked + others
    share = max(EXTREMES, MAX_LINES * len(others) // (len(ranked) + len(others)))
    others = spread(others, min(share, MAX_LINES - min(len(ranked), 3 * EXTREMES)))
    if len(ranked) > (room := MAX_LINES - len(others)):
        ranked = [
            *ranked[:EXTREMES],
            *spread(ranked[EXTREMES:-EXTREMES], room - 2 * EXTREMES),
            *ranked[-EXTREMES:],
        ]
    return ranked + others


def _short_names(deltas: list[list[list[Any]]]) -> tuple[str, list[str]]:
    """As `factor_names`, but with only the last part of each key where that tells it from the others."""
    ends = Counter(key.rpartition(".")[2] for key in {key for delta in deltas for key, _ in delta})

    def short(key: str) -> str:
        return end if ends[end := key.rpartition(".")[2]] == 1 and not key.startswith("~") else key

    return factor_names([[(short(key), value) for key, value in delta] for delta in deltas])


def _joined(items: list[str] | None) -> str:
    return ", ".join(items or ())


def _zooms(asked: Asked) -> dict[str, overlays.Range]:
    zooms = {}
    for text in asked.texts("zoom", MAX_NAMES):
        name, _, ends = text.rpartition(":")
        low, _, high = ends.partition("~")
        zooms[name] = to_number(low, "zoom"), to_number(high, "zoom")
    return zooms


class Listings:
    def __init__(self, project: Project) -> None:
        self._store, self._catalog, self._overlays = project.store, Catalog(project), Overlays()
        self._memo = Memo(seconds=1.0, most=32)

    def _query(self, asked: Asked) -> Query:
        grid = asked.text("grid") or None
        if grid and grid not in (
            names := self._store.grid_names()
        ):  # Elsewhere, a grid may be given as a path.
            hint = did_you_mean(grid, names) or " The first page lists those that have."
            raise UsageError(f"No grid {shorten(grid)!r} has been run.{hint}")
        sort = tuple(asked.texts("sort", MAX_COLUMNS)) or (() if grid else ("-created",))
        return Query(grid, asked.text("where"), sort, best=bool(asked.text("best")))

    def _ask(self, query: Query) -> Listing:
        return self._memo.get(query, lambda: self._catalog.query(query))

    def _states(self, grid: Any) -> dict[str, int]:
        def count() -> dict[str, int]:
            return Counter(
                row["state"] for row in self._catalog.query(Query(grid, columns="state")).rows
            )

        return self._memo.get(("states", grid), count)

    def _lines(
        self, rows: Sequence[dict[str, Any]], headings: Sequence[Heading], notes: list[str]
    ) -> list[dict]:
        lines = []
        for row in rows:
            try:
                check_records(self._store.xp(row["sig"]), deep=False)
            except (UsageError, OSError) as error:
                row = {"sig": row["sig"], "state": row["state"]}
                notes += [shorten(str(error), 1000)] * (len(notes) < 10)
            cells = [
                cell(_joined(row.get(one.name)) if one.name in SEVERAL else row.get(one.name))
                for one in headings
            ]
            lines.append(
                {
                    "sig": row["sig"],
                    "name": cell(row.get("name")),
                    "state": row["state"],
                    "cells": cells,
                }
            )
        return lines

    def _choices(
        self, listing: Listing, rows: Sequence[dict[str, Any]]
    ) -> tuple[list[str], list[str]]:
        """The settings and the metrics that can be asked for: those shown, then all those of a few XPs."""
        settings, metrics = (
            [one.name for one in listing.headings if one.kind == kind] for kind in (CONFIG, METRIC)
        )
        for row in spread(list(rows), 4):
            with suppress(OrchError, OSError):
                check_records(xp := self._store.xp(row["sig"]), deep=False)
                settings += [
                    f"config.{key}" if key in FACTS else key
                    for key, _ in leaves(xp.frozen_config() or {})
                ]
                metrics += [
                    name
                    for name, value in history.newest(xp.history()).items()
                    if history.is_number(value)
                ]
        return list(dict.fromkeys(settings))[:MAX_NAMES], list(dict.fromkeys(metrics))[:MAX_NAMES]

    def grids(self, asked: Asked) -> dict[str, Any]:
        grids, states = (
            sorted(self._catalog.grids(), key=lambda grid: -grid["updated"]),
            self._states(None),
        )
        everything = {"name": None, "size": sum(states.values()), "states": states}
        newest = {
            state: self._newest(state) for state in ("running", "failed") if states.get(state)
        }
        return {
            "all": everything,
            "grids": grids[:MAX_GRIDS],
            "total": len(grids),
            "newest": newest,
        }

    def _newest(self, state: str) -> list[dict[str, Any]]:
        listing = self._ask(
            Query(None, f"state=={state}", "-created", "epoch,step,reason", limit=NEWEST)
        )
        return self._lines(listing.rows, listing.headings[1:4], [])

    def table(self, asked: Asked) -> dict[str, Any]:
        chosen, page = asked.texts("column", MAX_COLUMNS), asked.whole("page") or 1
        query = replace(
            self._query(asked), columns=("state", *chosen) if chosen else (), limit=PAGE_SIZE
        )
        listing = self._ask(replace(query, offset=(page - 1) * PAGE_SIZE))
        if page > (last := max(1, math.ceil(listing.total / PAGE_SIZE))):
            page, listing = last, self._ask(replace(query, offset=(last - 1) * PAGE_SIZE))
        headings, notes = listing.headings, list(listing.notes)
        if (extra := len(headings) - MAX_COLUMNS) > 0 and not chosen:
            dropped = [one for one in headings if one.kind == CONFIG][-extra:]
            headings = [one for one in headings if one not in dropped]
            notes.append(f"{len(dropped):,} more settings vary. Choose among them under Columns.")
        settings, metrics = self._choices(listing, listing.rows)
        return {
            "states": self._states(query.grid),
            "headings": [{"name": one.name, "kind": one.kind} for one in headings],
            "rows": self._lines(listing.rows, headings, notes),
            "choices": {
                "Metrics": metrics,
                "Facts": [one for one in FACTS if one not in ("sig", "state")],
                "Settings": settings,
            },
            "total": listing.total,
            "page": page,
            "page_size": PAGE_SIZE,
            "notes": notes,
        }

    def curves(self, asked: Asked) -> dict[str, Any]:
        """Of the selected XPs, or else of the first that match."""
        smoothing = to_number(asked.text("smoothing") or "0", "smoothing")
        view = View(
            asked.texts("metric", MAX_CHARTS), asked.text("x") or "auto", smoothing, _zooms(asked)
        )
        if asked.text("brief"):
            view = replace(view, default_charts=1)
        query, selected = self._query(asked), asked.texts("xp", 10_000)
        sigs = tuple(self._store.find(sig).sig for sig in selected[:MAX_XPS])
        listing = self._ask(replace(Query(sigs) if sigs else query, columns="state", limit=MAX_XPS))
        xps = [self._store.xp(row["sig"]) for row in listing.rows]
        deltas = []
        for xp in xps:
            try:
                deltas.append(xp.identity.delta)
            except OrchError:
                deltas.append([])
        shared, names = _short_names(deltas)
        drawn = self._overlays.draw(xps, view)
        drawn["notes"] = [*drawn["notes"], *stale_notes([brief for [brief] in listing.members])]
        if (total := len(selected) or listing.total) > MAX_XPS:
            how = "Filter, sort the table or select rows there to choose which."
            drawn["notes"].insert(0, f"These are the first {MAX_XPS} of {total:,} XPs. {how}")
        legend = [
            {"sig": row["sig"], "state": row["state"], "name": cell(name) + brief.finding.marks}
            for row, name, [brief] in zip(listing.rows, names, listing.members, strict=True)
        ]
        return drawn | {"xps": legend, "shared": cell(shared), "states": self._states(query.grid)}

    def parallel(self, asked: Asked) -> dict[str, Any]:
        query = replace(self._query(asked), sort=())
        wanted = (
            asked.text("metric"),
            tuple(asked.texts("axis", MAX_AXES)),
            asked.text("order") == "highest",
        )
        return self._memo.get((query, wanted), lambda: self._parallel(query, *wanted))

    def _parallel(
        self, query: Query, metric: str, axes: Sequence[str], descending: bool
    ) -> dict[str, Any]:
        usual = self._catalog.query(replace(query, limit=PAGE_SIZE))
        settings, metrics = self._choices(usual, usual.rows)
        metric = metric or min(metrics, key=overlays.importance, default="")
        varying, notes = (
            [one.name for one in usual.headings if one.kind == CONFIG],
            list(usual.notes),
        )
        if not axes and len(varying) > DEFAULT_AXES:
            notes.append(
                f"These are {DEFAULT_AXES} of the {len(varying):,} settings that vary. Choose others under Axes."
            )
        found: dict[str, Any] = {
            "states": self._states(query.grid),
            "total": usual.total,
            "notes": notes,
        }
        found |= {
            "metric": metric,
            "metrics": list(dict.fromkeys([*metrics, metric])),
            "settings": settings,
        }
        if not metric:
            return found | {"headings": [], "rows": []}
        order = (
            f"-{metric}" if descending else metric
        )  # This also tells which epoch is best, where an XP doesn't.
        listing = self._catalog.query(
            replace(query, columns=(*(axes or varying[:DEFAULT_AXES]), metric), sort=order)
        )
        unasked = {"sig", "stale", "mixed"}.difference(axes)
        headings = [one for one in listing.headings if one.name not in unasked] or listing.headings
        notes += [note for note in listing.notes if note not in notes]
        ranked: list[dict[str, Any]] = []
        others: list[dict[str, Any]] = []
        for row in listing.rows:
            value = row[headings[-1].name]
            (ranked if isinstance(value, int | float) and abs(value) < math.inf else others).append(
                row
            )
        rows = _sample(ranked, others)
        if len(rows) < listing.total:
            notes.append(
                f"These are {len(rows):,} of {listing.total:,} XPs: up to {EXTREMES} at each end of {metric}, "
                "and an even sample of the rest. Filter to see them all."
            )
        lines = self._lines(rows, headings, notes)
        return found | {
            "headings": [{"name": one.name, "kind": one.kind} for one in headings],
            "rows": lines,
        }
