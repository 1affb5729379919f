"""Parallel coordinates: a line for each XP, across its settings and one metric."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..reports.query.fields import CONFIG
from ..reports.query.query import Query
from .listings import PAGE_SIZE, Listings, Record, heading_records
from .overlays import importance
from .parameters import Parameters
from .values import even_sample

MAX_LINES = 1000
MAX_AXES, DEFAULT_AXES = 16, 8
EXTREMES = 100
"""Of the lines of a sample, so many are the lowest, and as many the highest."""


def parallel_coordinates(listings: Listings, parameters: Parameters) -> Record:
    """Return the axes and the lines, and the settings and metrics that the user can choose from."""
    query = replace(listings.query_of(parameters), sort=())
    metric = parameters.text("metric")
    axes = tuple(parameters.texts("axis", MAX_AXES))
    descending = parameters.text("order") == "highest"
    return listings.memo.get(
        (query, metric, axes, descending), lambda: _draw(listings, query, metric, axes, descending)
    )


def _draw(
    listings: Listings, query: Query, metric: str, axes: Sequence[str], descending: bool
) -> Record:
    first_page = listings.catalog.query(replace(query, limit=PAGE_SIZE))
    settings, metrics = listings.column_choices(first_page)
    metric = metric or min(metrics, key=importance, default="")
    varying = [heading.name for heading in first_page.headings if heading.kind == CONFIG]
    notes = list(first_page.notes)
    if not axes and len(varying) > DEFAULT_AXES:
        notes.append(
            f"These are {DEFAULT_AXES} of the {len(varying):,} settings that vary. "
            "Choose others under Axes."
        )
    answer = {
        "states": listings.state_counts(query.grid),
        "total": first_page.total,
        "notes": notes,
        "metric": metric,
        "metrics": list(dict.fromkeys([*metrics, metric])),
        "settings": settings,
    }
    if not metric:
        return answer | {"headings": [], "rows": []}

    # The order also tells which epoch is best, where an XP doesn't.
    order = f"-{metric}" if descending else metric
    columns = (*(axes or varying[:DEFAULT_AXES]), metric)
    listing = listings.catalog.query(replace(query, columns=columns, sort=order))
    unasked = {"sig", "stale", "mixed"}.difference(axes)
    headings = [heading for heading in listing.headings if heading.name not in unasked]
    headings = headings or listing.headings
    notes += [note for note in listing.notes if note not in notes]
    rows = _sample(listing.rows, headings[-1].name)
    if len(rows) < listing.total:
        notes.append(
            f"These are {len(rows):,} of {listing.total:,} XPs: up to {EXTREMES} at each end of "
            f"{metric}, and an even sample of the rest. Filter to see them all."
        )
    lines = listings.table_rows(rows, headings, notes)
    return answer | {"headings": heading_records(headings), "rows": lines}


def _sample(rows: list[Record], metric: str) -> list[Record]:
    """Return up to MAX_LINES of the sorted rows: both ends, and an even sample of the rest.

    Rows without a finite value come last. They keep their share, and at least EXTREMES, since they
    are often the point.
    """

    def has_value(row: Record) -> bool:
        return isinstance(row[metric], int | float) and abs(row[metric]) < math.inf

    ranked = [row for row in rows if has_value(row)]
    unranked = [row for row in rows if not has_value(row)]
    if len(rows) <= MAX_LINES:
        return ranked + unranked
    share = max(EXTREMES, MAX_LINES * len(unranked) // len(rows))
    unranked = even_sample(unranked, min(share, MAX_LINES - min(len(ranked), 3 * EXTREMES)))
    room = MAX_LINES - len(unranked)
    if len(ranked) > room:
        middle = even_sample(ranked[EXTREMES:-EXTREMES], room - 2 * EXTREMES)
        ranked = ranked[:EXTREMES] + middle + ranked[-EXTREMES:]
    return ranked + unranked
