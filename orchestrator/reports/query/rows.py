"""What a query can ask of one XP. Each file is read when it is first needed, and only once."""

import re
import time
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, Generic, TypeVar

from ...errors import RecordError
from ...experiment import annotations, history, steps
from ...experiment.attempt import TRAIN, Heartbeat, folder_name
from ...experiment.dora_format import read_choices
from ...experiment.evaluations import as_metrics, read_evaluations
from ...experiment.xp import CONFIG, XP, Identity
from ...states.counts import Glance
from ...states.names import name_of
from ...util import records
from ..goals import Goal, goal_of
from . import configs
from .configs import ABSENT

STEP = "step."
MAX_REFERENCES = 10
_REFERENCE = re.compile(r"\$\{(\.*)([\w.-]+)\}")

T = TypeVar("T")


class Unresolved(str):
    """A setting that only the job works out, such as `${oc.env:DATA}`."""


class _once(Generic[T]):
    """A cached property. A file that can't be read gives the empty value, and is noted."""

    def __init__(self, empty: T) -> None:
        self.empty = empty

    def __call__(self, read: Callable[["Row"], T]) -> "_once[T]":
        self.read = read
        return wraps(read)(self)  # type: ignore[return-value]

    def __get__(self, row: "Row", owner: type) -> T:
        try:
            value = self.read(row)
        except RecordError as error:
            value, row.damage = self.empty, str(error)
        vars(row)[self.read.__name__] = value
        return value


class Row:
    def __init__(self, xps: str, glance: Glance) -> None:
        self.glance, self.sig = glance, glance.sig
        self.folder = f"{xps}/{glance.sig}"
        """As text, since building a `Path` takes as long as reading a small file."""
        self.damage: str | None = None
        self._derived: dict[Any, Any] = {}

    def renew(self, glance: Glance) -> None:
        """For an XP that had ended and has not run since. Only its evaluations and notes can have changed."""
        self.glance = glance
        vars(self).pop("tags", None)
        vars(self).pop("notes", None)
        vars(self).pop("evaluations", None)

    def _attempt(self, number: int) -> str:
        return f"{self.folder}/attempts/{folder_name(self.glance.kind, number)}"

    def _numbers(self) -> range:
        return range(self.glance.attempt[0], 0, -1) if self.glance.attempt else range(0)

    @_once[Identity](Identity("", [], []))
    def identity(self) -> Identity:
        match records.read_json(f"{self.folder}/xp.json"):
            case {"format": records.FORMAT, "delta": list(delta)} as record if all(
                map(_is_change, delta)
            ):
                return Identity("", [], delta, 0, str(record.get("config_file", CONFIG)))
        return XP(Path(self.folder)).stored_identity() or Identity("", [], [])

    @property
    def name(self) -> str:
        return name_of(self.identity.delta)

    @property
    def created(self) -> str | None:
        return (
            time.strftime("%Y-%m-%d %H:%M", time.localtime(self.glance.created))
            if self.glance.created
            else None
        )

    @_once[list[str]]([])
    def tags(self) -> list[str]:
        return annotations.tags_of(self.folder)

    @_once[list[str]]([])
    def notes(self) -> list[str]:
        return [note.text for note in annotations.notes_of(self.folder)]

    def may_have(self, name: str) -> bool:
        """False if its files don't even hold the name's last word, which is far quicker to tell than parsing them."""
        word = name.rpartition(".")[2]
        if (
            not (word.isascii() and word.isidentifier())
            or STEP in name
            or self.glance.kind != TRAIN
        ):
            return True
        paths = [f"{self._attempt(number)}/attempt.json" for number in self._numbers()[:1]]
        try:
            texts = (records.read_bytes(path) for path in (*paths, f"{self.folder}/history.json"))
            return not paths or any(
                f"{word}{end}".encode() in text for text in texts for end in ('"', ":", "\\", "'")
            )
        except OSError:
            return True

    # Settings.

    @_once[configs.Blocks](())
    def frozen(self) -> configs.Blocks:
        path = f"{self.folder}/{self.identity.config_file}"
        try:
            return configs.cut(records.read_bytes(path).decode())
        except (FileNotFoundError, NotADirectoryError):
            return ()
        except (OSError, ValueError) as error:
            raise RecordError(f"{path} can't be read: {error}") from None

    @_once[dict[str, Any]]({})
    def choices(self) -> dict[str, Any]:
        """The option of each group."""
        for number in self._numbers()[:1]:
            match records.skim(f"{self._attempt(number)}/attempt.json", "config", "choices"):
                case {"choices": dict(choices)}:
                    return choices
        return read_choices(Path(self.folder))

    @_once[configs.Blocks](())
    def whole(self) -> configs.Blocks:
        """The newest attempt's config, which has the keys that the signature leaves out."""
        for number in self._numbers()[:1]:
            match records.read_json(f"{self._attempt(number)}/attempt.json"):
                case {"config": str(text)}:
                    return configs.cut(text)
        return ()

    def key_of(self, change: str) -> str:
        """The key that an entry of the delta is about. Of Dora's `--batch-size`, argparse makes `batch_size`."""
        return change.lstrip("~") if self.frozen else change.lstrip("~").replace("-", "_")

    def written(self, key: str) -> Any:
        """A key's value or a group's option as it is stored, or ABSENT."""
        if (value := configs.value_of(self.frozen, key)) is not ABSENT:
            return value
        if configs.is_damaged(self.frozen):
            self.damage = (
                f"{self.folder}/{self.identity.config_file} can't be read: it is not a config"
            )
        if key in self.choices:
            return self.choices[key]
        if (value := configs.value_of(self.whole, key)) is not ABSENT:
            return value
        return next(
            (value for name, value in self.identity.delta if key in (name, name.replace("-", "_"))),
            ABSENT,
        )

    def setting(self, key: str) -> Any:
        """As `written`, but a plain reference to another key gives that key's value."""
        first = value = self.written(key)
        for _ in range(MAX_REFERENCES):
            if not (
                isinstance(value, str) and "${" in value and re.search(r"(?<!\\)(\\\\)*\$\{", value)
            ):
                return Unresolved(first) if value is ABSENT and first is not ABSENT else value
            if not (reference := _REFERENCE.fullmatch(value)):
                break
            parents = key.split(".")[: -len(reference[1])] if reference[1] else []
            value = self.written(key := ".".join([*parents, reference[2]]))
        return Unresolved(first)

    # Results.

    @_once[Heartbeat | None](None)
    def heartbeat(self) -> Heartbeat | None:
        heartbeats = (
            records.read(f"{self._attempt(number)}/pulse.json", Heartbeat)
            for number in self._numbers()
        )
        return next(
            (
                heartbeat
                for heartbeat in heartbeats
                if heartbeat and (heartbeat.step is not None or heartbeat.result)
            ),
            None,
        )

    def _history(self) -> list[history.Entry]:
        """Not kept: it is far larger than all the rest."""
        if self.glance.kind != TRAIN:
            return (
                [{self.glance.kind: self.heartbeat.result}]
                if self.heartbeat and self.heartbeat.result
                else []
            )
        try:
            return history.read_history(f"{self.folder}/history.json")
        except RecordError as error:
            self.damage = str(error)
            return []

    @_once[tuple[int, dict[str, Any]]]((0, {}))
    def last_epoch(self) -> tuple[int, dict[str, Any]]:
        if self.glance.kind != TRAIN:
            return 0, self.metrics
        epochs, entry = history.last_epoch(f"{self.folder}/history.json")
        return epochs, history.flatten(entry)

    @_once[dict[str, Any]]({})
    def metrics(self) -> dict[str, Any]:
        return history.newest(self._history())

    @_once[dict[str, Any]]({})
    def evaluations(self) -> dict[str, Any]:
        """The metrics of `orch eval`, which belong to no epoch."""
        return as_metrics(read_evaluations(self.folder)) if self.glance.evaluated else {}

    @_once[dict[str, Any]]({})
    def last_step(self) -> dict[str, Any]:
        for number in self._numbers():
            if recent := steps.recent_steps(Path(self._attempt(number))):
                return {
                    f"{STEP}{key}": value
                    for row in recent
                    for key, value in row.items()
                    if key != "time"
                }
        return {}

    @property
    def step(self) -> int:
        return (self.heartbeat and self.heartbeat.step) or self.last_step.get(f"{STEP}step", 0)

    def last(self, name: str) -> Any:
        for source in ("last_epoch", "metrics", "last_step")[: 2 + name.startswith(STEP)]:
            metrics = self.last_epoch[1] if source == "last_epoch" else getattr(self, source)
            if name in metrics:
                return metrics[name]
        return ABSENT

    def of_steps(self, name: str) -> dict[str, Any]:
        """A step metric's "last", "min" and "max", for which every step is read. Empty if there is no such metric."""
        if (key := ("steps", name)) not in self._derived:
            self._derived[key] = {}
            try:
                series = self.last_step and steps.read_steps(Path(self.folder)).get(
                    name.removeprefix(STEP)
                )
            except RecordError as error:
                series, self.damage = None, str(error)
            if series and (values := series.values):
                places = {
                    "last": None,
                    **{mode: history.best_place(values, mode) for mode in ("min", "max")},
                }
                self._derived[key] = {
                    which: values[-1 if place is None else place] for which, place in places.items()
                }
        return self._derived[key]

    def newest(self, name: str) -> Any:
        """As `last`, which sees only the last few steps, but also for a step metric that is seldom logged."""
        if (value := self.last(name)) is ABSENT and name.startswith(STEP):
            return self.of_steps(name).get("last", ABSENT)
        return value

    def extreme(self, name: str, mode: str) -> Any:
        if name.startswith(STEP) and (found := self.of_steps(name)):
            return found[mode]
        if (name, mode) not in self._derived:
            values = [history.flatten(entry).get(name) for entry in self._history()]
            place = history.best_place(values, mode)
            self._derived[name, mode] = self.last(name) if place is None else values[place]
        return self._derived[name, mode]

    @property
    def goal(self) -> Goal | None:
        return goal_of(self.heartbeat)

    def best_epoch(self, otherwise: Goal) -> tuple[int | None, dict[str, Any]]:
        """The epoch that is best by the XP's own goal, or by this one if it has none, and that epoch's metrics."""
        goal = self.goal or otherwise
        if (key := ("best", goal)) not in self._derived:
            entries = self._history()
            stage = goal[0].partition(".")[0]
            values = [history.flatten({stage: entry.get(stage)}).get(goal[0]) for entry in entries]
            if self.glance.kind != TRAIN:
                self._derived[key] = None, history.newest(entries)
            elif (place := history.best_place(values, goal[1])) is None:
                self._derived[key] = None, {goal[0]: self.last(goal[0])}
            else:
                # A solver runs these stages on its best weights, so a later epoch's are of the best epoch too.
                stages = ("evaluate", "generate") if self.goal else ()
                later = {
                    name: entry[name]
                    for entry in entries[place:]
                    for name in stages
                    if name in entry
                }
                self._derived[key] = place + 1, history.flatten(entries[place] | later)
        return self._derived[key]


def _is_change(change: Any) -> bool:
    return isinstance(change, list) and len(change) == 2 and isinstance(change[0], str)
