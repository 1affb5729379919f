"""What a name in a query stands for: a fact of the XP, a setting, or a metric."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from ...config.programs import program_in
from ...errors import RecordError, UsageError, did_you_mean
from ...experiment.config import ABSENT
from ...experiment.evaluations import PREFIX as EVALUATED
from ...experiment.store import Store
from ...text import shorten
from ..goals import Goal, mode_of
from .rows import STEP, Row

FACT, CONFIG, METRIC = "fact", "config", "metric"
SAMPLE = 100
"""How many XPs are looked at to learn which metrics there are."""
MAX_READ_WHOLE = 10

_FACTS: dict[str, Callable[[Row], Any]] = {
    "sig": lambda row: row.sig or None,
    "name": lambda row: row.name,
    "state": lambda row: str(row.brief.state),
    "reason": lambda row: row.brief.reason and str(row.brief.reason),
    "job_id": lambda row: row.brief.job_id or (row.heartbeat and row.heartbeat.job_id),
    "epoch": lambda row: row.summary.epochs,
    "step": lambda row: row.step,
    "created": lambda row: row.created,
    "drift": lambda row: row.brief.drift,
    "stale": lambda row: bool(row.brief.staleness.changes),
    "mixed": lambda row: bool(row.brief.staleness.mixed),
    "tags": lambda row: row.tags,
    "notes": lambda row: row.notes,
    "folder": lambda row: str(row.xp.folder) if row.sig else None,
}
FACTS = (*_FACTS, "grid", "best_epoch")
SEVERAL = ("tags", "notes", "grid")
"""Facts that are lists. A comparison holds if it does for any item."""
_METRIC_PREFIXES = ("metric", "last", "best", "min", "max")
_ONLY_OVERRIDES = (
    "Some XPs have no stored config, so a setting that they leave at its default counts as null."
)


@dataclass(frozen=True)
class Field:
    """Something that a query filters by, sorts by or shows."""

    name: str
    kind: str
    """FACT, CONFIG or METRIC."""
    read: Callable[[Row], Any]
    key: str = ""
    """The setting or metric itself, without a prefix such as `best.`."""

    def of(self, row: Row) -> Any:
        """Return an XP's value, or None if it has none."""
        value = self.read(row)
        return None if value is ABSENT else value


def _split_prefix(name: str) -> tuple[str, str]:
    """Return which value of a metric is meant, and the metric: ("min", "valid.loss")."""
    prefix, _, rest = name.partition(".")
    return (prefix, rest) if prefix in _METRIC_PREFIXES else ("metric", name)


class Fields:
    """The fields of one query, by name.

    A name means the same for all the XPs, and is looked for in them until one has it.
    """

    def __init__(self, store: Store, rows: Sequence[Row], best: bool) -> None:
        self.store, self.rows, self.best = store, rows, best
        self.sorted_by: Goal | None = None
        """The first metric of epochs in the sorting, and which end of it comes first."""
        self.notes: dict[str, None] = {}
        """What the user should know of the answer, each said once."""
        self._by_name: dict[str, Field] = {}

    def __getitem__(self, name: str) -> Field:
        if name not in self._by_name:
            self._by_name[name] = (
                self._fact(name)
                or self._evaluation(name)
                or self._search(name)
                or self._seldom_logged(name)
                or self._future_metric(name)
            )
        return self._by_name[name]

    def note(self, text: str) -> None:
        self.notes[text] = None

    @cached_property
    def _grids_by_sig(self) -> dict[str, list[str]]:
        grids = defaultdict(list)
        for grid in self.store.grid_names():
            with suppress(RecordError):
                membership = self.store.membership(grid)
                for sig in dict.fromkeys(membership.sigs if membership else ()):
                    grids[sig].append(grid)
        return grids

    @cached_property
    def _metric_names(self) -> dict[str, None]:
        measured = islice((row for row in self.rows if row.metrics), SAMPLE)
        return {name: None for row in measured for name in row.metrics}

    @cached_property
    def _default_goal(self) -> Goal:
        """What makes an epoch best in XPs that have no goal of their own."""
        if self.sorted_by:  # To list the worst XPs first is not to ask for the worst epoch of each.
            metric, direction = self.sorted_by
            return metric, mode_of(metric) or direction
        measured = islice((row for row in self.rows if row.summary.metrics), SAMPLE)
        names = sorted(
            dict.fromkeys(name for row in measured for name in row.summary.metrics),
            key=lambda name: ("valid" not in name, "train" in name, "loss" not in name),
        )
        if "valid.loss" not in names:
            for name in names:
                if mode := mode_of(name):
                    return name, mode
        return "valid.loss", "min"

    def _best_epoch(self, row: Row) -> tuple[int | None, dict[str, Any]]:
        if not row.goal and row.summary.epochs:
            metric, mode = self._default_goal
            extreme = "highest" if mode == "max" else "lowest"
            self.note(
                f"In XPs that name no best metric, the best epoch has the {extreme} {metric}. "
                "The first metric of --sort sets that."
            )
        return row.best_epoch(self._default_goal)

    def _best_of_steps(self, row: Row, key: str) -> Any:
        """Without epochs there is no best one, so each step metric has its own best value."""
        mode = mode_of(key)
        if mode is None or row.summary.epochs or not row.last_step:
            return row.newest(key)
        extreme = "highest" if mode == "max" else "lowest"
        self.note(f"In XPs without epochs, {key} is the {extreme} of all steps.")
        return row.extreme(key, mode)

    def _fact(self, name: str) -> Field | None:
        facts = _FACTS | {
            "grid": lambda row: self._grids_by_sig.get(row.sig, []),
            "best_epoch": lambda row: self._best_epoch(row)[0],
        }
        return Field(name, FACT, facts[name], name) if name in facts else None

    def is_result(self, key: str) -> bool:
        """Whether a metric is of the XPs' results, and so of no epoch."""
        having = next((row for row in self.rows if key in row.metrics), None)
        return having is not None and key in having.summary.result

    def is_evaluation(self, key: str) -> bool:
        """Whether a metric is of `orch eval`. A solver's own stage may be called `eval` too."""
        return key.startswith(EVALUATED) and any(key in row.evaluations for row in self.rows)

    def _evaluation(self, name: str) -> Field | None:
        """Return a result of `orch eval`, which is one number whichever epoch is asked for."""
        _, key = _split_prefix(name)
        if self.is_evaluation(key):
            return Field(name, METRIC, lambda row: row.evaluations.get(key, ABSENT), key)
        return None

    def setting(self, key: str, name: str | None = None) -> Field:
        """Return the field of a config key. Its name has `config.` if it would be ambiguous."""

        def read(row: Row) -> Any:
            value = row.setting(key)
            has_only_overrides = not (row.frozen or row.damage)
            if value is ABSENT and has_only_overrides and not program_in(row.identity.overrides):
                self.note(_ONLY_OVERRIDES)
            return value

        if name is None:
            name = f"config.{key}" if key in FACTS or key in self._metric_names else key
        return Field(name, CONFIG, read, key)

    def metric(self, key: str, which: str = "metric", name: str | None = None) -> Field:
        """Return the field of a metric. `which` is a prefix such as "best" or "min"."""
        is_of_steps = key.startswith(STEP)
        if which == "best" and is_of_steps:
            raise UsageError(
                f"{key} is of steps, and best. gives an epoch's values. Use min.{key} or max.{key}."
            )
        is_of_best = which == "best" or (which == "metric" and self.best and not is_of_steps)

        def read(row: Row) -> Any:
            if which in ("min", "max"):
                return row.extreme(key, which)
            if is_of_best and key not in row.summary.result:
                return self._best_epoch(row)[1].get(key, ABSENT)
            if which == "metric" and self.best and is_of_steps:
                return self._best_of_steps(row, key)
            return row.newest(key)

        return Field(name or (f"metric.{key}" if key in FACTS else key), METRIC, read, key)

    def _meanings(self, name: str, row: Row) -> Iterator[Field]:
        """Yield what a name can stand for in one XP, the likeliest first."""
        prefix, _, rest = name.partition(".")
        if row.last(name) is not ABSENT:
            yield self.metric(name)
        if row.written(name) is not ABSENT:
            yield self.setting(name, name)
        if prefix == "config" and row.written(rest) is not ABSENT:
            yield self.setting(rest, name)
        elif prefix in _METRIC_PREFIXES and row.last(rest) is not ABSENT:
            yield self.metric(rest, prefix, name)

    def _search(self, name: str) -> Field | None:
        """Find a name among the XPs' metrics and settings. A metric wins over a setting."""
        field: Field | None = None
        for row in self.rows:
            if field and not row.metrics:  # Such an XP can't rule a metric out.
                continue
            if meanings := list(self._meanings(name, row)):
                if meanings[0].kind == METRIC and (field or len(meanings) > 1):
                    self.note(
                        f"{name} is both a metric and a setting. config.{name} gives the setting."
                    )
                field = meanings[0]
            if field and (field.kind == METRIC or row.metrics):
                break
        return field

    def _seldom_logged(self, name: str) -> Field | None:
        """Find a step metric that is in no XP's last steps.

        Only a few XPs are read whole, since the name may be a mistake.
        """
        which, key = _split_prefix(name)
        stepped = islice((row for row in reversed(self.rows) if row.last_step), MAX_READ_WHOLE)
        if key.startswith(STEP) and any(row.of_steps(key) for row in stepped):
            return self.metric(key, which, name)
        return None

    def _known_names(self) -> set[str]:
        names = {*FACTS}
        for row in self.rows[:: max(1, len(self.rows) // SAMPLE)]:
            names.update(
                row.metrics, row.last_step, row.choices, row.frozen.dotted_keys(), row.excluded
            )
        return names.union(*(row.evaluations for row in self.rows))

    def _future_metric(self, name: str) -> Field:
        """Take an unknown name for a metric if no XP has any yet. Raise if it looks like a slip."""
        known = self._known_names()
        longer = sorted(
            (other for other in known if other.endswith(f".{name}")),
            key=lambda other: ("valid" not in other, other),
        )
        longer += sorted(other for other in known if other.startswith(f"{name}."))
        if longer or did_you_mean(name, known, 0.8) or any(row.metrics for row in self.rows):
            hint = f" Did you mean {longer[0]!r}?" if longer else did_you_mean(name, known)
            raise UsageError(
                f"No XP here has a setting or a metric called {shorten(name)!r}.{hint} "
                f"Besides those, there are: {', '.join(FACTS)}."
            )
        if self.rows:
            self.note(f"No XP has metrics yet, so none has {name}.")
        return self.metric(name)
