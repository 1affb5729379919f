"""The records of what made a result, and of the changes that its owner has said don't matter.

`snapshot.fingerprints` makes the digests in them, and `snapshot.changes` compares those.
"""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from ..errors import RecordError
from ..util import records
from . import files
from .attempt import TRAIN, Attempt, Variable


class Parent(TypedDict):
    """The XP or checkpoint that training started from."""

    source: str
    """An XP's folder or a checkpoint's. Relative to the project's XPs if it is among them."""
    checkpoint: str | None
    """The fingerprint of what was loaded."""


class Mix(TypedDict):
    """A point from which an XP trained on with other inputs."""

    since: str
    """Such as `step 80`."""
    causes: list[str]


@dataclass
class Inputs:
    """What an attempt used, or what an XP's results were made from.

    XPs that were made alike have equal records, to the byte, and so are checked once.
    """

    FORMAT = 2

    code: dict[str, str] = field(default_factory=dict)
    """The fingerprint of each project file that was imported."""
    data: dict[str, str] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    defaults: str | None = None
    """A digest of the frozen config without the keys that overrides set."""
    config_files: list[str] | None = None
    """The config folder and its fingerprint, if its files gave just those defaults."""
    parent: Parent | None = None
    needed: dict[str, str | None] = field(default_factory=dict)
    """The fingerprint of the result of each XP that had to complete first."""
    snapshot: str | None = None
    """The snapshot that holds the code."""
    main: str | None = None
    """That of `[tool.orch]`."""
    mixed: list[Mix] = field(default_factory=list)
    made_nothing: bool = False
    """Of an attempt: it left the XP's results as it found them."""


@dataclass
class _Kept:
    changes: dict[str, list[str]]


def read_inputs(folder: Path) -> Inputs | None:
    """Return the record in an XP's folder or an attempt's, if it has one."""
    return files.read(folder, files.INPUTS, Inputs)


def inputs_identity(folder: Path) -> bytes | None:
    """Return what is equal for equal records, without parsing. None if none is seen at once."""
    try:
        return records.read_bytes(f"{folder}/{files.INPUTS}")
    except FileNotFoundError:
        return None


def made_nothing(attempt: Attempt) -> bool:
    """Whether a training attempt is known to have left its XP's results as it found them."""
    with suppress(RecordError):
        inputs = read_inputs(attempt.folder) if attempt.spec.kind == TRAIN else None
        return inputs is not None and inputs.made_nothing
    return False


def has_kept(xp_folder: Path) -> bool:
    """Whether `read_kept` has any, as this host has it cached. Most XPs have none."""
    return os.access(f"{xp_folder}/{files.KEPT}", os.F_OK)


def read_kept(xp_folder: Path) -> dict[str, list[str]]:
    """Return, for each input of an XP, the digests that count as no change. Empty if damaged."""
    with suppress(RecordError):
        if kept := files.read(xp_folder, files.KEPT, _Kept):
            return kept.changes
    return {}


def write_kept(xp_folder: Path, digests: dict[str, list[str]]) -> None:
    records.write(xp_folder / files.KEPT, _Kept(digests))
