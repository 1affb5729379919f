"""The two answers to a query: a row for each XP, or a row of means for each group of XPs."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...errors import UsageError, did_you_mean
from ...experiment.history import as_float, is_number
from ...experiment.state import State
from ...project.project import Project
from ...text import count, shorten
from ...util.progress import tracked
from .caveats import Caveats
from .columns import is_within, varying
from .fields import CONFIG, FACT, METRIC, Field
from .formats import STATISTICS, Heading
from .listing import Listing
from .query import Query, Selection
from .rows import Row


def answer(project: Project, rows: Sequence[Row], query: Query) -> Listing:
    """Filter, group, sort and cut the rows as the query says."""
    if query.mean_over:  # What has no signature has no settings to be grouped by.
        rows = [row for row in rows if row.sig]
    selection = Selection(project.store, rows, query)
    build = _list_means if selection.averaged else _list_xps
    return build(selection, Caveats(project, selection))


def _xp_columns(selection: Selection, page: Sequence[Row]) -> list[Field]:
    fields = selection.fields
    if selection.chosen:
        return [fields["sig"], *(field for field in selection.columns() if field.name != "sig")]
    settings = [fields.setting(key) for key in varying(selection.rows)]
    if not settings and any(row.name for row in page):
        settings = [fields["name"]]
    before = [fields["sig"], fields["state"], *settings, fields["epoch"]]
    if selection.query.best:
        before.append(fields["best_epoch"])
    after = [fields["tags"]] if any(row.tags for row in page) else []
    if any(row.brief.state is State.WAITING for row in page):
        after.append(fields["reason"])
    return selection.columns(before, after)


def _list_xps(selection: Selection, caveats: Caveats) -> Listing:
    page = selection.page(selection.rows, lambda name: selection.fields[name].of)
    columns = _xp_columns(selection, page)
    columns = _by_name([*columns, *caveats.marks(page, columns)])
    lines = []
    with tracked("Reading XPs", page) as rows:
        for row in rows:
            line = {"sig": row.sig, "name": row.name, "state": str(row.brief.state)}
            lines.append(line | {column.name: column.of(row) for column in columns})
    return Listing(
        headings=selection.headings(columns),
        rows=lines,
        total=len(selection.rows),
        notes=caveats.notes(page, columns),
        store=selection.fields.store,
        members=[[row.brief] for row in page],
    )


def _by_name(fields: Sequence[Field]) -> list[Field]:
    """Return the fields with each name once: the last of that name, in the place of the first."""
    return list({field.name: field for field in fields}.values())


class _Group(NamedTuple):
    """XPs that differ only in the averaged settings, and their line of the table."""

    line: dict[str, Any]
    rows: list[Row]


def _list_means(selection: Selection, caveats: Caveats) -> Listing:
    grouped_keys: list[str] = []
    averaged_keys: list[str] = []
    for key in varying(selection.rows):
        is_averaged = any(is_within(key, field.key) for field in selection.averaged)
        (averaged_keys if is_averaged else grouped_keys).append(key)
    columns = _mean_columns(selection, grouped_keys)
    settings = [column for column in columns if column.kind == CONFIG]
    metrics = [column for column in columns if column.kind == METRIC]
    marks = caveats.marks(selection.rows, columns)

    members = defaultdict(list)
    with tracked("Grouping", selection.rows) as rows:
        for row in rows:  # Stale results get a mean of their own.
            marked = [mark.of(row) for mark in marks]
            members[row.brief.kind, _values_of(row, grouped_keys), *marked].append(row)
    groups = [
        _Group(_mean_line(rows, [*settings, *marks], metrics), rows) for rows in members.values()
    ]

    headings = [*selection.headings([*settings, *marks]), Heading("count", FACT, True)]
    for heading in selection.headings(metrics):
        headings += [replace(heading, name=f"{heading.name}.{part}") for part in STATISTICS]
    page = selection.page(groups, lambda name: _column_reader(name, headings))
    _note_doubtful_means(selection, page, averaged_keys)
    return Listing(
        headings=headings,
        rows=[group.line for group in page],
        total=len(groups),
        notes=caveats.notes([row for group in page for row in group.rows], metrics),
        store=selection.fields.store,
        members=[[row.brief for row in group.rows] for group in page],
        is_means=True,
    )


def _mean_columns(selection: Selection, grouped_keys: Sequence[str]) -> list[Field]:
    """Return the columns of means. The settings that tell the rows apart are always among them."""
    settings = [selection.fields.setting(key) for key in grouped_keys]
    columns = []
    for column in [*settings, *selection.columns(), *selection.mentioned]:
        if column.kind == FACT or any(column.key == field.key for field in selection.averaged):
            raise UsageError(
                f"{column.name} belongs to single XPs, "
                f"so a mean over {selection.averaged[0].name} has none."
            )
        is_taken = column.name in ("count", "sigs")
        columns.append(replace(column, name=f"config.{column.key}") if is_taken else column)
    return _by_name(columns)


def _values_of(row: Row, keys: Sequence[str]) -> str:
    return repr([row.written(key) for key in keys])


def _mean_line(rows: list[Row], shared: list[Field], metrics: list[Field]) -> dict[str, Any]:
    line: dict[str, Any] = {}
    for column in shared:
        # Keys outside the signature, and references to an averaged key, can differ in a group.
        distinct = list({repr(value): value for value in map(column.of, rows)}.values())
        line[column.name] = distinct[0] if len(distinct) == 1 else "various"
    line |= {"count": len(rows), "sigs": [row.sig for row in rows]}
    for metric in metrics:
        names = [f"{metric.name}.{part}" for part in STATISTICS]
        line.update(zip(names, _statistics([metric.of(row) for row in rows]), strict=True))
    return line


def _statistics(values: list[Any]) -> tuple[float | None, float | None, int]:
    """Return the mean, standard deviation and count of the numbers among the values.

    One run that diverged makes the mean NaN: leaving it out would flatter its settings.
    """
    numbers = [as_float(value) for value in values if is_number(value)]
    if len(numbers) < 2:
        return next(iter(numbers), None), None, len(numbers)
    if not all(map(math.isfinite, numbers)):
        return sum(numbers), math.nan, len(numbers)
    try:
        deviation = statistics.stdev(numbers)
    except OverflowError:
        deviation = math.inf
    return float(statistics.mean(numbers)), deviation, len(numbers)


def _column_reader(name: str, headings: Sequence[Heading]) -> Callable[[_Group], Any]:
    names = [heading.name for heading in headings]
    column = f"{name}.mean" if f"{name}.mean" in names else name
    if column not in names:
        raise UsageError(
            f"The means have no column {shorten(name)!r} to sort by.{did_you_mean(name, names)}"
        )
    return lambda group: group.line[column]


def _note_doubtful_means(
    selection: Selection, page: Sequence[_Group], averaged_keys: Sequence[str]
) -> None:
    rows = [row for group in page for row in group.rows]
    if unfinished := sum(row.brief.state != State.COMPLETED for row in rows):
        selection.fields.note(
            f"The means include {count(unfinished, 'XP')} that didn't complete. "
            "--where state==completed leaves those out."
        )
    with_repeats = [
        group
        for group in page
        if len({_values_of(row, averaged_keys) for row in group.rows}) < len(group.rows)
    ]
    if with_repeats:
        averaged = " and ".join(field.name for field in selection.averaged)
        selection.fields.note(
            f"In {count(len(with_repeats), 'group')}, such as that of "
            f"{with_repeats[0].rows[0].sig}, XPs have the same {averaged}, "
            "so they differ in something else. `orch diff` tells what."
        )
