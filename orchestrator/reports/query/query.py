"""A question about many XPs, and its first steps: naming the fields, and filtering the rows."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from ...errors import UsageError
from ...experiment.store import Store
from ...text import shorten
from ...util.progress import tracked
from . import where
from .columns import main_metrics
from .fields import CONFIG, METRIC, SAMPLE, Field, Fields
from .formats import STATISTICS, Heading
from .rows import STEP, Row

MAX_NAMES = 500

Names = str | Sequence[str] | None
Conditions = str | Sequence[str] | None
"""All of which must hold."""
T = TypeVar("T")


@dataclass(frozen=True)
class Query:
    """What `orch ls` is asked. Several names are given as a list, or as one text with commas."""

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
    has_unsigned: bool = False
    """Whether a `Catalog` also gives a grid's XPs that have no signature yet."""


def _texts(given: Any, argument: str, example: str) -> list[str]:
    """Return an argument that is one text or several as a list, without the blank ones."""
    if given is None:
        return []
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise UsageError(
            f"{argument} is {shorten(repr(given))}, but must be text, such as {example!r}."
        )
    return [text for text in texts if text.strip()]


def _names(given: Names, argument: str) -> list[str]:
    parts = [part for text in _texts(given, argument, "valid.loss") for part in text.split(",")]
    names = [part.strip() for part in parts if part.strip()]
    if len(names) > MAX_NAMES:
        raise UsageError(
            f"{argument} has {len(names):,} names, and may have {MAX_NAMES}. Give fewer."
        )
    return names


def _sort_by(items: list[T], read: Callable[[T], Any], descending: bool) -> list[T]:
    """Sort numbers before text. NaN and then what is missing come last, in either direction."""
    numbers, texts, nans, missing = [], [], [], []
    with tracked("Sorting", items) as unsorted:
        for item in unsorted:
            value = read(item)
            if value is None or value == []:
                missing.append(item)
            elif not isinstance(value, int | float):
                texts.append((str(value), item))
            elif value != value:
                nans.append(item)
            else:
                numbers.append((value, item))
    numbers.sort(key=lambda pair: pair[0], reverse=descending)
    texts.sort(key=lambda pair: pair[0], reverse=descending)
    return [*(item for _, item in numbers), *(item for _, item in texts), *nans, *missing]


class Selection:
    """A query with its names resolved to fields, and the XPs that meet its conditions."""

    def __init__(self, store: Store, rows: Sequence[Row], query: Query) -> None:
        for name, number in (("limit", query.limit), ("offset", query.offset)):
            if number is not None and not (isinstance(number, int) and number >= 0):
                raise UsageError(
                    f"The {name} is {number!r}, but must be a whole number, 0 or more."
                )
        self.query, self.fields = query, Fields(store, rows, query.best)
        self.averaged = [self._setting(name) for name in _names(query.mean_over, "mean_over")]
        """The settings of `mean_over`."""
        self.order = [
            (name.removeprefix("-"), name.startswith("-")) for name in _names(query.sort, "sort")
        ]
        """Each name to sort by, and whether from the largest down."""
        self.mentioned = self._resolve_order()
        """The fields that the sorting names, and the metrics that the conditions do."""
        columns = _names(query.columns, "columns")
        if self.averaged:  # Means always have this column.
            columns = [name for name in columns if name.removeprefix("+") != "count"]
        self.chosen = [self.fields[name] for name in columns if not name.startswith("+")]
        self.added = [self.fields[name[1:]] for name in columns if name.startswith("+")]
        self.rows = list(rows)
        for condition in _texts(query.where, "where", "optim.lr<1e-3"):
            test, used = where.parse(condition, self.fields)
            self.mentioned += [field for field in used if field.kind == METRIC]
            with tracked("Filtering", self.rows) as candidates:
                self.rows = [row for row in candidates if test(row)]

    def _setting(self, name: str) -> Field:
        field = self.fields[name]
        if field.kind != CONFIG and self.fields.rows:
            raise UsageError(
                f"XPs can't be averaged over {name}, which is not a setting. Give one such as seed."
            )
        return field

    def _resolve_order(self) -> list[Field]:
        """Return the fields to sort by, and let the first metric of epochs say what is best."""
        fields = []
        for name, descending in self.order:
            if self.averaged and name == "count":
                continue
            field = self._sorted_field(name)
            fields.append(field)
            if self.fields.sorted_by is None and self._is_of_epochs(field):
                self.fields.sorted_by = field.key, "max" if descending else "min"
        return fields

    def _is_of_epochs(self, field: Field) -> bool:
        if field.kind != METRIC or field.key.startswith(STEP):
            return False
        return not (self.fields.is_evaluation(field.key) or self.fields.is_result(field.key))

    def _sorted_field(self, name: str) -> Field:
        """Means are also sorted by `valid.loss.std`, but a metric's own name may end so too."""
        metric, _, statistic = name.rpartition(".")
        may_be_statistic = self.averaged and statistic in STATISTICS
        if may_be_statistic and not any(name in row.metrics for row in self.fields.rows[:SAMPLE]):
            with suppress(UsageError):
                return self.fields[metric]
        return self.fields[name]

    def page(self, items: list[T], reader_of: Callable[[str], Callable[[T], Any]]) -> list[T]:
        """Sort the items, and cut them to the offset and the limit.

        Args:
            reader_of: For a name to sort by, gives the function that reads it from an item.
        """
        keys = [(reader_of(name), descending) for name, descending in self.order]
        for read, descending in reversed(keys):
            items = _sort_by(items, read, descending)
        return items[self.query.offset :][: self.query.limit]

    def columns(self, before: Sequence[Field] = (), after: Sequence[Field] = ()) -> list[Field]:
        """Return the chosen columns, or else the metrics between `before` and `after`."""
        usual = []
        if not self.chosen:
            usual = [*before, *main_metrics(self.rows, self.fields), *self.mentioned, *after]
            usual.sort(key=lambda field: field.kind == METRIC or field in after)
        return list({field.name: field for field in [*usual, *self.chosen, *self.added]}.values())

    def headings(self, columns: Sequence[Field]) -> list[Heading]:
        asked_for = {field.name for field in [*self.chosen, *self.added, *self.mentioned]}
        asked_for |= {"sig", "stale", "mixed"}
        return [Heading(field.name, field.kind, field.name in asked_for) for field in columns]
