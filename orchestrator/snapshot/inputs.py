"""The record of what made a result, and of the changes that its owner has said don't matter."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypedDict

from ..config.builtin import builtin_root
from ..config.drift import Drift, describe
from ..errors import RecordError
from ..experiment.attempt import TRAIN, Attempt, Variable
from ..experiment.config import Config, leaves
from ..experiment.xp import XP
from ..project.project import Project
from ..text import shorten
from ..util import records
from .fingerprints import digest, of_config_files

INPUTS = "inputs.json"
"""In an attempt's folder, what that attempt used. In an XP's, what its results were made from."""
KEPT = "kept.json"
CODE, DATA, VARIABLE, PARENT, MIXED = "code", "data", "variable", "parent", "mixed"
DEFAULT, KEY = "default", "key"
"""A default that has another value, and one that was added or removed."""


class Parent(TypedDict):
    source: str
    """An XP's folder or a checkpoint's. Relative to the project's XPs if it is among them."""
    checkpoint: str | None
    """The fingerprint of what was loaded."""


class Mix(TypedDict):
    since: str
    """Such as `step 80`."""
    causes: list[str]


@dataclass
class Inputs:
    """XPs that were made alike have equal records, to the byte, and so are judged once."""

    code: dict[str, str] = field(default_factory=dict)
    """The fingerprint of each project file that was imported."""
    data: dict[str, str] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    defaults: str | None = None
    """A digest of the frozen config without the keys that overrides set."""
    config_files: list[str] | None = None
    """The config folder and its fingerprint, if its files gave just those defaults."""
    parent: Parent | None = None
    snapshot: str | None = None
    """The snapshot that holds the code."""
    main: str | None = None
    """That of `[tool.orch]`."""
    mixed: list[Mix] = field(default_factory=list)
    made_nothing: bool = False
    """Of an attempt: it left the XP's results as it found them."""


class Change(NamedTuple):
    """One way in which an input is no longer what it was."""

    kind: str
    name: str
    now: str
    """A digest of what it is instead."""
    cause: str

    @property
    def subject(self) -> str:
        return f"{self.kind} {self.name}"


@dataclass(frozen=True)
class Finding:
    """What is known against a result. XPs that were made alike share one."""

    changes: list[Change] = field(default_factory=list)
    mixed: str | None = None
    """From when on its history is of other inputs than at first, such as `step 80`."""

    @cached_property
    def causes(self) -> list[str]:
        return [change.cause for change in self.changes]

    def as_equivalent(self) -> "Finding":
        """For an XP that stands in for a config: it has every value that is asked for, whatever the defaults are."""
        return Finding([change for change in self.changes if change.kind != DEFAULT], self.mixed)

    @property
    def marks(self) -> str:
        return " (stale)" * bool(self.changes) + f" (mixed from {self.mixed})" * bool(self.mixed)


CURRENT = Finding()


@dataclass
class _Kept:
    changes: dict[str, list[str]]
    """For each subject, the digests that count as no change."""


def read_inputs(folder: Path | str) -> Inputs | None:
    return records.read(f"{folder}/{INPUTS}", Inputs)


def _kept(xp_folder: Path | str) -> dict[str, list[str]]:
    kept = records.read(f"{xp_folder}/{KEPT}", _Kept)
    return kept.changes if kept else {}


def without_kept(xp_folder: Path | str, changes: list[Change]) -> list[Change]:
    with suppress(RecordError):
        if changes and (kept := _kept(xp_folder)):
            return [change for change in changes if change.now not in kept.get(change.subject, ())]
    return changes


def keep(xp: XP, changes: Iterable[Change]) -> None:
    """Record that these changes don't matter to the XP. Any further change does."""
    kept: dict[str, list[str]] = {}
    with suppress(RecordError):
        kept = _kept(xp.folder)
    for change in changes:
        kept.setdefault(change.subject, []).append(change.now)
    records.write(xp.folder / KEPT, _Kept(kept))


def drift_changes(drift: Drift) -> list[Change]:
    return [
        Change(
            DEFAULT,
            key,
            digest(ascii(values["new"])),
            shorten(f"the default of {describe({key: values})}", 200),
        )
        for key, values in drift.items()
        if "cause" not in values
    ]


def added_keys(before: Config, now: Config, drift: Drift) -> list[Change]:
    """Those that come with another option of a group, or with a mapping in place of a value, are part of that drift."""
    had, drifted = dict(leaves(before)), tuple(f"{key.replace('/', '.')}." for key in drift)
    return [
        Change(
            KEY,
            key,
            digest(ascii(value)),
            f"{key}={shorten(repr(value), 60)} is new among the defaults",
        )
        for key, value in leaves(now)
        if key not in had and not f"{key}.".startswith(drifted)
    ]


def config_files_of(project: Project, folder: str) -> list[str] | None:
    """For `Inputs.config_files`. orch's own config files count too, since it lends its recipes to projects."""
    folders = [project.root / folder, builtin_root() / "config"]
    fingerprint = of_config_files(folders, project.store.folder)
    return [folder, fingerprint] if fingerprint else None


def made_nothing(attempt: Attempt) -> bool:
    with suppress(RecordError):
        inputs = read_inputs(attempt.folder) if attempt.spec.kind == TRAIN else None
        return inputs is not None and inputs.made_nothing
    return False
