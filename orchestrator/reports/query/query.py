"""A question about many XPs, and how it is answered: filter, group, sort, cut."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TypeVar

from ...errors import UsageError, did_you_mean
from ...experiment.evaluations import PREFIX as EVALUATED
from ...experiment.evaluations import read_evaluations
from ...experiment.history import as_float, is_number
from ...experiment.state import State
from ...project.project import Project
from ...states.staleness import Today
from ...text import count, shorten, some
from ...util.progress import tracked
from ..summary import stale_notes
from . import where as language
from .columns import is_within, main_metrics, varying
from .fields import CONFIG, FACT, METRIC, SAMPLE, Field, Fields
from .listing import Heading, Listing
from .rows import STEP, Row

MAX_NAMES = 500
STATISTICS = ("mean", "std", "count")

Names = str | Sequence[str] | None
Conditions = str | Sequence[str] | None
"""All of which must hold."""
T = TypeVar("T")


@dataclass(frozen=True)
class Query:
    """Several names are given as a list, or as one text with commas."""

    grid: Names = None
    """Grids or signatures. By default, all the project's XPs."""
    where: Conditions = None
    sort: Names = ()
    """`-name` sorts from the largest down."""
    columns: Names = ()
    """`+name` adds to the usual ones."""
    best: bool = False
    mean_over: Names = ()
    limit: int | None = None
    offset: int = 0


def _texts(given: Names, what: str, example: str) -> list[str]:
    texts = (
        list(given)
        if isinstance(given, Iterable) and not isinstance(given, str)
        else [given] * (given is not None)
    )
    if not all(isinstance(text, str) for text in texts):
        raise UsageError(
            f"{what} is {shorten(repr(given))}, but must be text, such as {example!r}."
        )
    return [text for text in texts if text and text.strip()]


def _split(names: Names, what: str) -> list[str]:
    found = [
        name.strip()
        for text in _texts(names, what, "valid.loss")
        for name in text.split(",")
        if name.strip()
    ]
    if len(found) > MAX_NAMES:
        raise UsageError(f"{what} has {len(found):,} names, and may have {MAX_NAMES}. Give fewer.")
    return found


def _sorted(items: list[T], keys: Sequence[tuple[Callable[[T], Any], bool]]) -> list[T]:
    """Numbers come before text. What is missing or NaN comes last, in either direction."""
    for read, descending in reversed(keys):
        numbers, texts, nans, missing = [], [], [], []
        with tracked("Sorting", items) as each:
            for item in each:
                if (value := read(item)) is None or value == []:
                    missing.append(item)
                elif not isinstance(value, int | float):
                    texts.append((str(value), item))
                else:
                    numbers.append((value, item)) if value == value else nans.append(item)
        numbers.sort(key=lambda pair: pair[0], reverse=descending)
        texts.sort(key=lambda pair: pair[0], reverse=descending)
        items = [*(item for _, item in numbers), *(item for _, item in texts), *nans, *missing]
    return items


def _statistics(values: list[Any]) -> tuple[float | None, float | None, int]:
    """One run that diverged makes the mean NaN: leaving it out would flatter its settings."""
    numbers = [as_float(value) for value in values if is_number(value)]
    if not all(map(math.isfinite, numbers)):
        return sum(numbers), math.nan if numbers[1:] else None, len(numbers)
    mean = float(statistics.mean(numbers)) if numbers else None
    try:
        return mean, statistics.stdev(numbers) if numbers[1:] else None, len(numbers)
    except OverflowError:
        return mean, math.inf, len(numbers)


class _Answer:
    def __init__(self, project: Project, rows: Sequence[Row], query: Query) -> None:
        for name in ("limit", "offset"):
            if (number := getattr(query, name)) is not None and not (
                isinstance(number, int) and number >= 0
            ):
                raise UsageError(
                    f"The {name} is {number!r}, but must be a whole number, 0 or more."
                )
        self.store, self.query, self.fields = (
            project.store,
            query,
            Fields(project.store, rows, query.best),
        )
        self.today = Today(project)
        self.over = [self._averaged(name) for name in _split(query.mean_over, "mean_over")]
        self.order = [
            (name.removeprefix("-"), name[0] == "-") for name in _split(query.sort, "sort")
        ]
        ranking = [
            (found, descending)
            for name, descending in self.order
            if (found := self._sorted_field(name))
        ]
        self.named = [found for found, _ in ranking]
        goals = (
            (one.key, "max" if descending else "min")
            for one, descending in ranking
            if one.kind == METRIC
        )
        of_epochs = (
            goal
            for goal in goals
            if not (goal[0].startswith(STEP) or self.fields.is_evaluation(goal[0]))
        )
        self.fields.sorted_by = next(of_epochs, None)
        columns = _split(query.columns, "columns")
        self.chosen = [self.fields[name] for name in columns if name[0] != "+"]
        self.added = [self.fields[name[1:]] for name in columns if name[0] == "+"]
        self.everything, self.rows = rows, list(rows)
        for condition in _texts(query.where, "where", "optim.lr<1e-3"):
            test, used = language.parse(condition, self.fields)
            self.named += [one for one in used if one.kind == METRIC]
            with tracked("Filtering", self.rows) as each:
                self.rows = [row for row in each if test(row)]

    def _averaged(self, name: str) -> Field:
        found = self.fields[name]
        if found.kind != CONFIG and self.fields.rows:
            raise UsageError(
                f"XPs can't be averaged over {name}, which is not a setting. Give one such as seed."
            )
        return found

    def _sorted_field(self, name: str) -> Field | None:
        """Means are also sorted by `count` and by `valid.loss.std`. A metric's own name may end in `.mean` too."""
        if self.over and name == "count":
            return None
        base, _, last = name.rpartition(".")
        if (
            self.over
            and last in STATISTICS
            and not any(name in row.metrics for row in self.fields.rows[:SAMPLE])
        ):
            with suppress(UsageError):
                return self.fields[base]
        return self.fields[name]

    def _page(self, items: list[T]) -> list[T]:
        return items[self.query.offset :][: self.query.limit]

    def _columns(self, before: Sequence[Field], after: Sequence[Field]) -> list[Field]:
        usual = (
            [*before, *main_metrics(self.rows, self.fields), *self.named, *after]
            if not self.chosen
            else []
        )
        usual.sort(key=lambda one: one.kind == METRIC or one in after)
        return list({one.name: one for one in [*usual, *self.chosen, *self.added]}.values())

    def _outdated(self, columns: Sequence[Field]) -> list[str]:
        """An evaluation that is older than the XP's newest checkpoint would pass for its final result."""
        names = {one.key.split(".")[1] for one in columns if self.fields.is_evaluation(one.key)}
        names = {
            name for name in names if not re.search("(^|_)step[0-9]+$", name)
        }  # Those say so themselves.
        old = [
            f"{EVALUATED}{name} of {row.sig} (step {step:,})"
            for row in islice((row for row in self.rows if names and row.glance.evaluated), SAMPLE)
            for name in sorted(names)
            if (step := row.evaluations.get(f"{EVALUATED}{name}.step", math.inf))
            < ((row.heartbeat and row.heartbeat.saved_step) or 0)
        ]
        return (
            [f"Training has gone on since {some(old, 3)}. `orch eval` renews a result."]
            if old
            else []
        )

    def _stale_evaluations(self, row: Row, columns: Sequence[Field]) -> list[str]:
        """Why the XP's results of `orch eval` in these columns are stale."""
        names = {
            one.key.split(".")[1]
            for one in columns
            if row.glance.evaluated and one.key in row.evaluations
        }
        evaluations = read_evaluations(row.folder) if names else {}
        return [
            f"{EVALUATED}{name}: {cause}"
            for name in sorted(names & evaluations.keys())
            for cause in self.today.of_evaluation(row.sig, evaluations[name])
        ]

    def _is_stale(self, row: Row, columns: Sequence[Field]) -> bool:
        """Whether any of its numbers in these columns is."""
        return bool(row.glance.finding.changes or self._stale_evaluations(row, columns))

    def _marks(self, shown: Sequence[Row], columns: Sequence[Field]) -> list[Field]:
        """Columns that no choice of others takes away, once any row needs them."""
        stale = replace(self.fields["stale"], read=lambda row: self._is_stale(row, columns))
        return [mark for mark in (stale, self.fields["mixed"]) if any(map(mark.of, shown))]

    def _notes(self, columns: Sequence[Field], shown: Sequence[Row]) -> list[str]:
        damaged = [row.damage for row in self.everything if row.damage]
        notes = [*self.fields.notes, *self._outdated(columns), *damaged[:3]]
        evaluations = (
            f"Stale: {cause} ({row.sig})"
            for row in shown
            for cause in self._stale_evaluations(row, columns)
        )
        notes += [*stale_notes([row.glance for row in shown]), *islice(evaluations, 10)]
        mixed = [
            f"{row.sig} from {row.glance.finding.mixed}"
            for row in shown
            if row.glance.finding.mixed
        ]
        notes += [f"Mixed: {some(mixed)}."] * bool(mixed)
        if damaged[3:]:
            notes.append(f"{count(len(damaged) - 3, 'more XP')} with a file that can't be read.")
        if drifted := sum(row.glance.drift for row in self.rows):
            notes.append(
                f"The defaults have changed under {count(drifted, 'XP')}. `--where drift` lists them."
            )
        return notes

    def _headings(self, columns: Sequence[Field]) -> list[Heading]:
        asked = {one.name for one in [*self.chosen, *self.added, *self.named]} | {
            "sig",
            "stale",
            "mixed",
        }
        return [Heading(one.name, one.kind, one.name in asked) for one in columns]

    def of_xps(self) -> Listing:
        fields = self.fields
        page = self._page(
            _sorted(self.rows, [(fields[name].of, descending) for name, descending in self.order])
        )
        columns = [fields["sig"]]
        if self.chosen:
            columns += [one for one in self._columns([], []) if one.name != "sig"]
        else:
            settings = [fields.setting(key) for key in varying(self.rows)]
            if not settings and any(row.name for row in page):
                settings = [fields["name"]]
            epochs = [fields["epoch"], *[fields["best_epoch"]] * self.query.best]
            tags = [fields["tags"]] * any(row.tags for row in page)
            columns = self._columns([*columns, fields["state"], *settings, *epochs], tags)
        marks = {mark.name: mark for mark in self._marks(page, columns)}
        columns = [marks.pop(one.name, one) for one in columns] + list(marks.values())
        with tracked("Reading XPs", page) as each:
            lines = [
                {"sig": row.sig, "name": row.name, "state": str(row.glance.state)}
                | {c.name: c.of(row) for c in columns}
                for row in each
            ]
        members = [[row.glance] for row in page]
        return Listing(
            self._headings(columns),
            lines,
            len(self.rows),
            self._notes(columns, page),
            self.store,
            members,
        )

    def of_groups(self) -> Listing:
        differing = varying(self.rows)
        keys = [key for key in differing if not any(is_within(key, one.key) for one in self.over)]
        averaged = [key for key in differing if key not in keys]
        settings = [self.fields.setting(key) for key in keys]
        # The settings are all that tells one row from another, whichever columns are chosen.
        every = [*settings, *self._columns([], []), *self.named]
        every = [
            replace(one, name=f"config.{one.key}") if one.name in ("count", "sigs") else one
            for one in every
        ]
        columns = list({one.name: one for one in every}.values())
        for one in columns:
            if one.kind == FACT or one.key in [other.key for other in self.over]:
                raise UsageError(
                    f"{one.name} belongs to single XPs, so a mean over {self.over[0].name} has none."
                )
        marks, groups = self._marks(self.rows, columns), defaultdict(list)
        with tracked("Grouping", self.rows) as each:
            for row in each:  # Stale results get a mean of their own.
                marked = [mark.of(row) for mark in marks]
                groups[row.glance.kind, repr([row.written(key) for key in keys]), *marked].append(
                    row
                )
        headings = self._headings([*(one for one in columns if one.kind == CONFIG), *marks])
        metrics = [one for one in columns if one.kind == METRIC]
        lines = []
        for rows in groups.values():
            line = {
                one.name: _shared([one.of(row) for row in rows])
                for one in columns
                if one.kind == CONFIG
            }
            line |= {mark.name: mark.of(rows[0]) for mark in marks}
            line |= {"count": len(rows), "sigs": [row.sig for row in rows]}
            for one in metrics:
                names = (f"{one.name}.{part}" for part in STATISTICS)
                line.update(zip(names, _statistics([one.of(row) for row in rows]), strict=True))
            lines.append((line, rows))
        headings.append(Heading("count", FACT, True))
        for metric in self._headings(metrics):
            headings += [
                Heading(f"{metric.name}.{part}", METRIC, metric.is_asked_for) for part in STATISTICS
            ]
        page = self._page(
            _sorted(lines, [(self._reader(name, headings), down) for name, down in self.order])
        )
        if unfinished := sum(
            row.glance.state != State.COMPLETED for _, rows in page for row in rows
        ):
            note = f"The means include {count(unfinished, 'XP')} that didn't complete"
            self.fields.notes[f"{note}. --where state==completed leaves those out."] = None
        if repeats := [line for line, rows in page if _has_repeats(rows, averaged)]:
            which = f"{count(len(repeats), 'group')}, such as that of {repeats[0]['sigs'][0]}"
            note = f"In {which}, XPs have the same {' and '.join(one.name for one in self.over)}"
            self.fields.notes[
                f"{note}, so they differ in something else. `orch diff` tells what."
            ] = None
        members = [[row.glance for row in rows] for _, rows in page]
        notes = self._notes(metrics, [row for _, rows in page for row in rows])
        return Listing(
            headings, [line for line, _ in page], len(lines), notes, self.store, members, True
        )

    def _reader(
        self, name: str, headings: Sequence[Heading]
    ) -> Callable[[tuple[dict[str, Any], Any]], Any]:
        names = [heading.name for heading in headings]
        if (key := f"{name}.mean" if f"{name}.mean" in names else name) not in names:
            raise UsageError(
                f"The means have no column {shorten(name)!r} to sort by.{did_you_mean(name, names)}"
            )
        return lambda pair: pair[0][key]


def _has_repeats(rows: Sequence[Row], keys: Sequence[str]) -> bool:
    return len({repr([row.written(key) for key in keys]) for row in rows}) < len(rows)


def _shared(values: list[Any]) -> Any:
    """Keys outside the signature, and references to the averaged key, can differ within a group."""
    distinct = list({repr(value): value for value in values}.values())
    return distinct[0] if len(distinct) == 1 else "various"


def answer(project: Project, rows: Sequence[Row], query: Query) -> Listing:
    found = _Answer(project, rows, query)
    return found.of_groups() if found.over else found.of_xps()
