"""How the inputs that made a result differ from the current ones."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ..config.drift import Drift, describe
from ..experiment.attempt import Variable
from ..experiment.config import Config, leaves
from ..experiment.inputs import Inputs, read_kept, write_kept
from ..experiment.xp import XP
from ..project.paths import data_path
from ..text import shorten
from ..util import records
from . import fingerprints
from .data import Data
from .fingerprints import digest, meaning

CODE, DATA, VARIABLE, PARENT, MIXED = "code", "data", "variable", "parent", "mixed"
DEFAULT, KEY = "default", "key"
"""A default that has another value, and one that was added or removed."""


class InputChange(NamedTuple):
    """One way in which an input is no longer what it was."""

    kind: str
    name: str
    now: str
    """A digest of what it is instead."""
    cause: str
    """The change in words."""

    @property
    def subject(self) -> str:
        return f"{self.kind} {self.name}"


@dataclass(frozen=True)
class Staleness:
    """What has changed since a result was made. XPs that were made alike share one."""

    changes: list[InputChange] = field(default_factory=list)
    mixed: str | None = None
    """From when on its history is of other inputs than at first, such as `step 80`."""

    @cached_property
    def causes(self) -> list[str]:
        return [change.cause for change in self.changes]

    def as_equivalent(self) -> "Staleness":
        """Leave out the defaults, for an XP that has every value that a config asks for."""
        return Staleness([change for change in self.changes if change.kind != DEFAULT], self.mixed)

    @property
    def marks(self) -> str:
        """What follows the XP's name in a table."""
        stale = " (stale)" if self.changes else ""
        return f"{stale} (mixed from {self.mixed})" if self.mixed else stale


CURRENT = Staleness()


def without_kept(xp_folder: Path, changes: list[InputChange]) -> list[InputChange]:
    """Return the changes that `--on-stale keep` has not excused."""
    kept = read_kept(xp_folder) if changes else {}
    return [change for change in changes if change.now not in kept.get(change.subject, ())]


def keep(xp: XP, changes: Iterable[InputChange]) -> None:
    """Record that these changes don't matter to an XP. Any further change does."""
    kept = read_kept(xp.folder)
    for change in changes:
        kept.setdefault(change.subject, []).append(change.now)
    write_kept(xp.folder, kept)


@dataclass
class CurrentInputs:
    """The code and data that an attempt would get now. Each file is looked at only once."""

    root: Path
    store: Path
    paths: Mapping[str, str]
    code_folder: Path | None = None
    """A snapshot, if the code is not to be the project's."""
    _code: dict[tuple[str, str], str | None] = field(default_factory=dict)
    _data: dict[tuple[str, str], str | None] = field(default_factory=dict)

    def source(self, name: str) -> bytes | None:
        """Return a file's content. One that a snapshot lacks is imported from the project."""
        for folder in filter(None, (self.code_folder, self.root)):
            with suppress(OSError):
                return records.read_bytes(folder / name)
        return None

    def data(self, name: str) -> Data | None:
        return Data.at(data_path(name, self.root, self.paths), self.store)

    def _code_digest(self, name: str, recorded: str) -> str | None:
        source = self.source(name)
        if source is None:
            return None
        is_untouched = recorded.startswith(digest(source))
        return meaning(recorded if is_untouched else fingerprints.of_code(source))

    def _data_digest(self, name: str, recorded: str) -> str | None:
        with suppress(OSError, ValueError):
            data = self.data(name)
            return data.content(recorded) if data else None
        return None

    def code_changes(self, inputs: Inputs) -> Iterator[InputChange]:
        for name, recorded in inputs.code.items():
            if (name, recorded) not in self._code:
                self._code[name, recorded] = self._code_digest(name, recorded)
            now = self._code[name, recorded]
            if now is None:
                yield InputChange(CODE, name, "", f"{name} is gone")
            elif now != meaning(recorded):
                yield InputChange(CODE, name, now, f"{name} has changed")

    def data_changes(self, inputs: Inputs) -> Iterator[InputChange]:
        """Yield the changes of data. What can't be seen from here is not known to differ."""
        for name, recorded in inputs.data.items():
            if (name, recorded) not in self._data:
                self._data[name, recorded] = self._data_digest(name, recorded)
            now = self._data[name, recorded]
            if now and now != meaning(recorded):
                yield InputChange(DATA, name, now, f"the data in {name} has changed")


def variable_changes(
    inputs: Inputs, others: Mapping[str, Variable] | None = None
) -> Iterator[InputChange]:
    """Yield the variables that differ in `others`, or else in this process's environment.

    An unset variable without a default tells nothing.
    """
    for name, recorded in inputs.variables.items():
        now = None
        if others is None and fingerprints.is_input(name):
            now = fingerprints.of_variable(name) or recorded["default"]
        elif others and name in others:
            now = others[name]["value"]
        if now and now != recorded["value"]:
            yield InputChange(VARIABLE, name, now, f"${name} has another value")


def drift_changes(drift: Drift) -> list[InputChange]:
    """Return a change for each default that has drifted."""
    changes = []
    for key, values in drift.items():
        if "cause" not in values:  # Those are of data or of a variable.
            cause = shorten(f"the default of {describe({key: values})}", 200)
            changes.append(InputChange(DEFAULT, key, digest(ascii(values["new"])), cause))
    return changes


def added_keys(before: Config, now: Config, drift: Drift) -> list[InputChange]:
    """Return a change for each new key.

    Keys that come with another option of a group, or with a mapping in place of a value, are part
    of that drift, and are left out.
    """
    old_keys = dict(leaves(before))
    drifted = tuple(f"{key.replace('/', '.')}." for key in drift)
    changes = []
    for key, value in leaves(now):
        if key not in old_keys and not f"{key}.".startswith(drifted):
            cause = f"{key}={shorten(repr(value), 60)} is new among the defaults"
            changes.append(InputChange(KEY, key, digest(ascii(value)), cause))
    return changes
