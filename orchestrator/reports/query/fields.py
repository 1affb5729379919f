"""What a name in a query stands for: a fact of the XP, a setting, or a metric."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from ...errors import RecordError, UsageError, did_you_mean
from ...experiment.evaluations import PREFIX as EVALUATED
from ...experiment.store import Store
from ...text import shorten
from ..goals import Goal, mode_of
from . import configs
from .configs import ABSENT
from .rows import STEP, Row

FACT, CONFIG, METRIC = "fact", "config", "metric"
SAMPLE = 100
"""How many XPs are looked at to learn which metrics there are."""
MAX_READ_WHOLE = 10

_FACTS: dict[str, Callable[[Row], Any]] = {
    "sig": lambda row: row.sig,
    "name": lambda row: row.name,
    "state": lambda row: str(row.glance.state),
    "reason": lambda row: row.glance.reason and str(row.glance.reason),
    "job_id": lambda row: row.glance.job_id or (row.heartbeat and row.heartbeat.job_id),
    "epoch": lambda row: row.last_epoch[0],
    "step": lambda row: row.step,
    "created": lambda row: row.created,
    "drift": lambda row: row.glance.drift,
    "stale": lambda row: bool(row.glance.finding.changes),
    "mixed": lambda row: bool(row.glance.finding.mixed),
    "tags": lambda row: row.tags,
    "notes": lambda row: row.notes,
    "folder": lambda row: row.folder,
}
FACTS = (*_FACTS, "grid", "best_epoch")
SEVERAL = ("tags", "notes", "grid")
"""Facts that are lists. A comparison holds if it does for any item."""
_PREFIXES = ("config", "metric", "last", "best", "min", "max")
_ONLY_OVERRIDES = (
    "Some XPs have no stored config, so a setting that they leave at its default counts as null."
)


@dataclass(frozen=True)
class Field:
    name: str
    kind: str
    read: Callable[[Row], Any]
    key: str = ""
    """The setting or metric itself, without a prefix such as `best.`."""

    def of(self, row: Row) -> Any:
        """None if the XP has no such value."""
        value = self.read(row)
        return None if value is ABSENT else value


class Fields:
    """A name means the same for all the XPs of a query, and is looked for in them until one has it."""

    def __init__(self, store: Store, rows: Sequence[Row], best: bool) -> None:
        self.store, self.rows, self.best = store, rows, best
        self.sorted_by: Goal | None = None
        """The first metric of epochs in the sorting, and which end of it comes first."""
        self.notes: dict[str, None] = {}
        self._found: dict[str, Field] = {}

    def __getitem__(self, name: str) -> Field:
        if name not in self._found:
            self._found[name] = self._fact(name) or self._evaluation(name) or self._search(name)
        return self._found[name]

    @cached_property
    def _grids(self) -> dict[str, list[str]]:
        grids = defaultdict(list)
        for grid in self.store.grid_names():
            with suppress(RecordError):
                membership = self.store.membership(grid)
                for sig in dict.fromkeys(membership.sigs if membership else ()):
                    grids[sig].append(grid)
        return grids

    @cached_property
    def _metric_names(self) -> dict[str, None]:
        measured = islice((row for row in self.rows if row.last_epoch[1]), SAMPLE)
        return {name: None for row in measured for name in row.metrics}

    @cached_property
    def _goal(self) -> Goal:
        """What makes an epoch best in XPs that have no goal of their own."""
        if self.sorted_by:  # To list the worst XPs first is not to ask for the worst epoch of each.
            return self.sorted_by[0], mode_of(self.sorted_by[0]) or self.sorted_by[1]
        names = sorted(
            self._metric_names,
            key=lambda name: ("valid" not in name, "train" in name, "loss" not in name),
        )
        names = ["valid.loss"] if "valid.loss" in names else names
        return next(
            ((name, mode) for name in names if (mode := mode_of(name))), ("valid.loss", "min")
        )

    def _best_epoch(self, row: Row) -> tuple[int | None, dict[str, Any]]:
        if not row.goal and row.last_epoch[0]:
            metric, mode = self._goal
            note = f"In XPs that name no best metric, the best epoch has the {'highest' if mode == 'max' else 'lowest'}"
            self.notes[f"{note} {metric}. The first metric of --sort sets that."] = None
        return row.best_epoch(self._goal)

    def _fact(self, name: str) -> Field | None:
        own: dict[str, Callable[[Row], Any]] = {
            "grid": lambda row: self._grids.get(row.sig, []),
            "best_epoch": lambda row: self._best_epoch(row)[0],
        }
        read = _FACTS.get(name) or own.get(name)
        return Field(name, FACT, read, name) if read else None

    def is_evaluation(self, key: str) -> bool:
        """A solver's own stage may be called `eval` too."""
        return key.startswith(EVALUATED) and any(
            key in row.evaluations for row in self.rows if row.glance.evaluated
        )

    def _evaluation(self, name: str) -> Field | None:
        """A result of `orch eval` is one number, whichever epoch is asked for."""
        prefix, _, rest = name.partition(".")
        key = rest if prefix in _PREFIXES[1:] else name
        if self.is_evaluation(key):
            return Field(name, METRIC, lambda row: row.evaluations.get(key, ABSENT), key)
        return None

    def setting(self, key: str, name: str | None = None) -> Field:
        def read(row: Row) -> Any:
            if (value := row.setting(key)) is ABSENT and not row.frozen and not row.damage:
                self.notes[_ONLY_OVERRIDES] = None
            return value

        name = name or (f"config.{key}" if key in FACTS or key in self._metric_names else key)
        return Field(name, CONFIG, read, key)

    def metric(self, key: str, which: str = "metric", name: str | None = None) -> Field:
        if which == "best" and key.startswith(STEP):
            raise UsageError(
                f"{key} is of steps, and best. gives an epoch's values. Use min.{key} or max.{key}."
            )

        def read(row: Row) -> Any:
            if which in ("min", "max"):
                return row.extreme(key, which)
            if which == "best" or (which == "metric" and self.best and not key.startswith(STEP)):
                return self._best_epoch(row)[1].get(key, ABSENT)
            return row.newest(key)

        return Field(name or (f"metric.{key}" if key in FACTS else key), METRIC, read, key)

    def _meanings(self, name: str, row: Row) -> Iterator[Field]:
        prefix, _, rest = name.partition(".")
        if row.last(name) is not ABSENT:
            yield self.metric(name)
        if row.written(name) is not ABSENT:
            yield self.setting(name, name)
        if prefix == "config" and row.written(rest) is not ABSENT:
            yield self.setting(rest, name)
        elif prefix in _PREFIXES[1:] and row.last(rest) is not ABSENT:
            yield self.metric(rest, prefix, name)

    def _seldom_logged(self, name: str) -> Field | None:
        """A step metric that is in no XP's last steps. Only a few are read whole, since the name may be a mistake."""
        prefix, _, rest = name.partition(".")
        which, key = (prefix, rest) if prefix in _PREFIXES[1:] else ("metric", name)
        stepped = islice((row for row in reversed(self.rows) if row.last_step), MAX_READ_WHOLE)
        is_there = key.startswith(STEP) and any(row.of_steps(key) for row in stepped)
        return self.metric(key, which, name) if is_there else None

    def _search(self, name: str) -> Field:
        found: Field | None = None
        for row in self.rows:
            if not (row.last_epoch[1] if found else row.may_have(name)):
                continue
            if meanings := list(self._meanings(name, row)):
                if meanings[0].kind == METRIC and (found or meanings[1:2]):
                    self.notes[
                        f"{name} is both a metric and a setting. config.{name} gives the setting."
                    ] = None
                found = meanings[0]
            if found and (
                found.kind == METRIC or row.last_epoch[1]
            ):  # An XP without metrics can't rule one out.
                break
        if found := found or self._seldom_logged(name):
            return found
        known = {*FACTS}
        for row in self.rows[:: max(1, len(self.rows) // SAMPLE)]:
            known.update(
                row.metrics, row.last_step, row.choices, configs.flat(row.whole or row.frozen)
            )
        known.update(key for row in self.rows if row.glance.evaluated for key in row.evaluations)
        ends = sorted(
            (other for other in known if other.endswith(f".{name}")),
            key=lambda one: ("valid" not in one, one),
        )
        inside = sorted(other for other in known if other.startswith(f"{name}."))
        if not (
            ends
            or inside
            or did_you_mean(name, known, 0.8)
            or any(row.metrics for row in self.rows)
        ):
            if self.rows:
                self.notes[f"No XP has metrics yet, so none has {name}."] = None
            return self.metric(name)
        hint = (
            f" Did you mean {(ends or inside)[0]!r}?"
            if ends or inside
            else did_you_mean(name, known)
        )
        raise UsageError(
            f"No XP here has a setting or a metric called {shorten(name)!r}.{hint} "
            f"Besides those, there are: {', '.join(FACTS)}."
        )
