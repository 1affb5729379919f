"""The answers about many XPs: the grids, the table, and the curves. Each has a bounded size."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..errors import OrchError, UsageError, did_you_mean
from ..experiment import history
from ..experiment.config import leaves
from ..experiment.steps import newest_steps
from ..experiment.xp import XP
from ..project.project import Project
from ..reports.query.catalog import Catalog
from ..reports.query.fields import CONFIG, FACTS, METRIC, SEVERAL
from ..reports.query.listing import Heading, Listing
from ..reports.query.query import Query
from ..reports.summary import stale_notes
from ..states.names import factor_names
from ..text import shorten
from ..util.extensions import PROGRAM_KINDS
from .files import check_records
from .memo import Memo
from .overlays import DEFAULT_CHARTS, MAX_CHARTS, MAX_NAMES, MAX_XPS, Overlays, View
from .parameters import Parameters
from .values import cell, even_sample

PAGE_SIZE = 50
MAX_COLUMNS = 60
MAX_GRIDS = 200
MAX_NEWEST = 8
MAX_REFUSALS_SHOWN = 10
MAX_SELECTED = 10_000

Record = dict[str, Any]


class Listings:
    """Answers the requests about many XPs, with the queries of `orch ls`."""

    def __init__(self, project: Project) -> None:
        self.catalog = Catalog(project)
        self.memo = Memo(seconds=1.0, most=32)
        self._store = project.store
        self._overlays = Overlays()

    def grids(self, parameters: Parameters) -> Record:
        """The first page: each grid's counts, and the newest XPs that run or have failed."""
        grids = sorted(self.catalog.grids(), key=lambda grid: -grid["updated"])
        states = self.state_counts(None)
        noteworthy = [state for state in ("running", "failed") if states.get(state)]
        return {
            "all": {"name": None, "size": sum(states.values()), "states": states},
            "grids": grids[:MAX_GRIDS],
            "total": len(grids),
            "newest": {state: self._newest(state) for state in noteworthy},
        }

    def _newest(self, state: str) -> list[Record]:
        query = Query(None, f"state=={state}", "-created", "epoch,step,reason", limit=MAX_NEWEST)
        listing = self._run(query)
        return self.table_rows(listing.rows, listing.headings[1:4], notes=[])

    def table(self, parameters: Parameters) -> Record:
        """One page of the table, with the columns that the user can choose from."""
        chosen = parameters.texts("column", MAX_COLUMNS)
        columns = ("state", *chosen) if chosen else ()
        query = replace(self.query_of(parameters), columns=columns, limit=PAGE_SIZE)
        query = replace(query, has_unsigned=True)
        page = parameters.count("page") or 1
        listing = self._run(replace(query, offset=(page - 1) * PAGE_SIZE))
        last_page = max(1, math.ceil(listing.total / PAGE_SIZE))
        if page > last_page:
            page = last_page
            listing = self._run(replace(query, offset=(page - 1) * PAGE_SIZE))

        headings, notes = listing.headings, list(listing.notes)
        excess = len(headings) - MAX_COLUMNS
        if excess > 0 and not chosen:
            dropped = [heading for heading in headings if heading.kind == CONFIG][-excess:]
            headings = [heading for heading in headings if heading not in dropped]
            notes.append(f"{len(dropped):,} more settings vary. Choose among them under Columns.")
        settings, metrics = self.column_choices(listing)
        facts = [fact for fact in FACTS if fact not in ("sig", "state")]
        return {
            "states": self.state_counts(query.grid),
            "headings": heading_records(headings),
            "rows": self.table_rows(listing.rows, headings, notes),
            "choices": {"Metrics": metrics, "Facts": facts, "Settings": settings},
            "total": listing.total,
            "page": page,
            "page_size": PAGE_SIZE,
            "notes": notes,
        }

    def curves(self, parameters: Parameters) -> Record:
        """The curves of the selected XPs, or else of the first that match."""
        view = View(
            metrics=parameters.texts("metric", MAX_CHARTS),
            x=parameters.text("x") or "auto",
            smoothing=parameters.number("smoothing"),
            zooms=parameters.ranges("zoom", MAX_NAMES),
            default_charts=1 if parameters.text("brief") else DEFAULT_CHARTS,
        )
        query, selected = self.query_of(parameters), parameters.texts("xp", MAX_SELECTED)
        sigs = tuple(self._store.find(sig).sig for sig in selected[:MAX_XPS])
        listing = self._run(replace(Query(sigs) if sigs else query, columns="state", limit=MAX_XPS))
        xps, briefs = listing.xps(), [brief for [brief] in listing.members]
        answer = self._overlays.draw(xps, view)

        notes = answer["notes"] + stale_notes(briefs)
        total = len(selected) or listing.total
        if total > MAX_XPS:
            how = "Filter, sort the table or select rows there to choose which."
            notes.insert(0, f"These are the first {MAX_XPS} of {total:,} XPs. {how}")
        shared, names = _short_names(xps)
        legend = [
            {"sig": row["sig"], "state": row["state"], "name": cell(name) + brief.staleness.marks}
            for row, name, brief in zip(listing.rows, names, briefs, strict=True)
        ]
        states = self.state_counts(query.grid)
        return answer | {"notes": notes, "xps": legend, "shared": cell(shared), "states": states}

    def query_of(self, parameters: Parameters) -> Query:
        """Return the grid, the filter and the order that all these views share."""
        grid = parameters.text("grid") or None
        names = self._store.grid_names() if grid else []
        if grid and grid not in names:  # Elsewhere, a grid may be given as a path.
            hint = did_you_mean(grid, names) or " The first page lists those that have."
            raise UsageError(f"No grid {shorten(grid)!r} has been run.{hint}")
        sort = tuple(parameters.texts("sort", MAX_COLUMNS))
        if not (sort or grid):
            sort = ("-created",)
        return Query(grid, parameters.text("where"), sort, best=bool(parameters.text("best")))

    def _run(self, query: Query) -> Listing:
        return self.memo.get(query, lambda: self.catalog.query(query))

    def state_counts(self, grid: Any) -> dict[str, int]:
        """Return how many XPs of a grid, or of the project, are in each state."""

        def count() -> dict[str, int]:
            rows = self.catalog.query(Query(grid, columns="state", has_unsigned=True)).rows
            return Counter(row["state"] for row in rows)

        return self.memo.get(("states", grid), count)

    def table_rows(
        self, rows: Sequence[Record], headings: Sequence[Heading], notes: list[str]
    ) -> list[Record]:
        """Return rows for the page. That of an XP which may not be shown is empty, with a note."""
        records = []
        for row in rows:
            record = {"sig": row["sig"], "state": row["state"]}
            try:
                if row["sig"]:
                    check_records(self._store.xp(row["sig"]), deep=False)
            except (UsageError, OSError) as error:
                row = record
                if len(notes) < MAX_REFUSALS_SHOWN:
                    notes.append(shorten(str(error), 1000))
            cells = [_cell(row, heading.name) for heading in headings]
            records.append(record | {"name": cell(row.get("name")), "cells": cells})
        return records

    def column_choices(self, listing: Listing) -> tuple[list[str], list[str]]:
        """Return the settings and the metrics to offer: those shown, then all of a few XPs'."""
        settings = [heading.name for heading in listing.headings if heading.kind == CONFIG]
        metrics = [heading.name for heading in listing.headings if heading.kind == METRIC]
        for xp in even_sample(listing.xps(), 4):
            with suppress(OrchError, OSError):
                check_records(xp, deep=False)
                keys = [key for key, _ in leaves(xp.frozen_config() or {})]
                settings += [f"config.{key}" if key in FACTS else key for key in keys]
                summary = xp.summary()
                newest = {**summary.metrics, **summary.result}
                metrics += [name for name, value in newest.items() if history.is_number(value)]
                if not summary.epochs and (latest := xp.latest()):
                    of_steps = newest_steps(xp.folder, latest.number)
                    metrics += [f"step.{name}" for name in of_steps if name != "step"]
        return list(dict.fromkeys(settings))[:MAX_NAMES], list(dict.fromkeys(metrics))[:MAX_NAMES]


def heading_records(headings: Sequence[Heading]) -> list[Record]:
    return [{"name": heading.name, "kind": heading.kind} for heading in headings]


def _cell(row: Record, name: str) -> Any:
    return cell(", ".join(row.get(name) or ()) if name in SEVERAL else row.get(name))


def _delta(xp: XP) -> list[list[Any]]:
    with suppress(OrchError):
        return xp.identity.delta
    return []


def _short_names(xps: Sequence[XP]) -> tuple[str, list[str]]:
    """Name XPs as `factor_names` does, but by the last part of each key where that is enough."""
    deltas = [_delta(xp) for xp in xps]
    endings = {key: key.rpartition(".")[2] for delta in deltas for key, _ in delta}
    uses = Counter(endings.values())

    def short(key: str) -> str:
        stays_whole = uses[endings[key]] > 1 or key.startswith("~") or key in PROGRAM_KINDS
        return key if stays_whole else endings[key]

    return factor_names([[(short(key), value) for key, value in delta] for delta in deltas])
