"""An XP's folder. `XP` and `Attempt` are the one reader and writer of what it holds.

Each method reads only the files that it needs, when it is called, so a table of ten thousand XPs
and a worker use the same code. Only the identity, which never changes, is cached.
"""

import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import RecordError
from ..util import records
from . import files
from .attempt import TRAIN, Attempt, AttemptSpec, ExitRecord, folder_name
from .attempt_list import AttemptList
from .dora_format import DoraAttempt, delta_of, read_argv, read_choices, write_argv
from .history import HistorySummary, read_history, read_summary
from .reasons import Reason
from .state import State

if TYPE_CHECKING:
    from .frozen_config import FlatConfig


@dataclass
class Identity:
    """What an XP is, as it was first asked for."""

    digest: str
    """The whole hash, of which the signature is the start. Empty if only Dora has run the XP."""
    overrides: list[str]
    delta: list[list[Any]]
    """Each key in which its config differs from the defaults, with the value."""
    created: float = field(default_factory=time.time)
    config_file: str = files.CONFIG


@dataclass
class _DriftRecord:
    drift: dict[str, dict[str, Any]]
    """For each key that has drifted, its "old" and "new" values."""


class LastRun(NamedTuple):
    """What the newest attempt of an XP was given."""

    overrides: list[str]
    config: str
    choices: dict[str, Any]
    hydra_settings: dict[str, str] | None = None


@dataclass
class XP:
    """One experiment, by its folder, which need not exist.

    A method that reads raises `RecordError` if the file is damaged.
    """

    folder: Path

    @property
    def sig(self) -> str:
        """The XP's signature."""
        return self.folder.name

    def look_again(self) -> None:
        """Make this host see the folder and its names as they are now, in the user's code too."""
        records.look_again(self.folder)
        with suppress(OSError):
            for name in os.listdir(self.folder):
                records.look_again(self.folder / name)

    def file_names(self) -> list[str]:
        """List the folder, less hidden files, unless this host has cached that it is missing."""
        return records.names_in(self.folder) if os.path.isdir(self.folder) else []

    # The identity.

    @cached_property
    def identity(self) -> Identity:
        """The identity of an XP that must exist."""
        identity = self.stored_identity()
        if identity is None:
            raise RecordError(
                f"{self.folder} has no xp.json, so orch didn't make it or it was cleared"
            )
        return identity

    @property
    def identity_path(self) -> Path:
        return self.folder / files.IDENTITY

    def _own_identity(self) -> Identity | None:
        identity = files.read(self.folder, files.IDENTITY, Identity)
        for change in identity.delta if identity else ():
            if len(change) != 2 or not isinstance(change[0], str):
                raise RecordError(
                    f"{self.identity_path} can't be read: "
                    "its 'delta' is not a list of keys with values"
                )
        return identity

    def stored_identity(self) -> Identity | None:
        """Read the identity, or infer it from what Dora left. None if the XP doesn't exist."""
        if identity := self._own_identity():
            return identity
        argv = read_argv(self.folder)
        if argv is None:
            return None
        # orch writes the arguments after the identity, so a launcher may have just written both.
        return self._own_identity() or Identity("", argv, delta_of(argv), 0, files.DORA_CONFIG)

    def create(self, identity: Identity, frozen: dict[Any, Any]) -> bool:
        """Make the folder if it is new. False if another config with this signature has it."""
        stored, is_new = self._own_identity(), False
        if stored is None:
            for folder in (self.folder, self.folder / files.ATTEMPTS):
                folder.mkdir(parents=True, exist_ok=True)
            if identity.config_file != files.CONFIG and (self.folder / files.ARGV).exists():
                # First, or a launcher that is killed here would give Dora's result new defaults.
                self._write_config(identity, frozen)
            is_new = records.create(self.identity_path, identity)
            stored = self._own_identity()
        if stored is None or not identity.digest.startswith(stored.digest):
            return False
        self.identity = stored
        if is_new or not self.config_path.exists():
            write_argv(self.folder, stored.overrides)
            self._write_config(stored, frozen)
        return True

    # The config. Its module is imported late, since shell completion has no use for PyYAML.

    def _current_identity(self) -> Identity:
        identity = vars(self).get("identity")
        if identity is None or not identity.digest:  # orch may have adopted Dora's XP since.
            identity = self.stored_identity()
        return identity or Identity("", [], [])

    @property
    def config_path(self) -> Path:
        return self.folder / self._current_identity().config_file

    def frozen_config(self) -> dict[Any, Any] | None:
        """Return the keys that the signature covers, with the values that the XP trains with.

        Dora stored all keys. None if the XP has no stored config.
        """
        from .frozen_config import read_config

        return read_config(self.folder, self._current_identity().config_file)

    def is_frozen_as(self, frozen: dict[Any, Any]) -> bool:
        """Whether the frozen config is this one to the letter. That takes no parsing."""
        from .frozen_config import holds_config

        return holds_config(self.config_path, frozen)

    def flat_config(self, identity: Identity) -> "FlatConfig":
        """Return the frozen config by dotted key, in the form for queries over many XPs."""
        from .frozen_config import FlatConfig

        return FlatConfig.read(self.folder, identity.config_file)

    def freeze(self, frozen: dict[Any, Any]) -> None:
        """Replace the frozen config."""
        self._write_config(self._current_identity(), frozen, replace=True)

    def _write_config(
        self, identity: Identity, frozen: dict[Any, Any], replace: bool = False
    ) -> None:
        from .config import leaves
        from .frozen_config import write_config

        # The delta lacks a key that an override leaves at its default, as one value of a sweep may.
        own_keys = {word.partition("=")[0].lstrip("+-") for word in identity.overrides}
        own_keys.update(key for key, _ in leaves(dict(identity.delta)))
        write_config(self.folder / identity.config_file, frozen, own_keys, replace)

    def overrides(self) -> list[str]:
        """Return the overrides of the last training. Only excluded keys differ from the first's."""
        latest = self.latest()
        return latest.spec.own_overrides if latest else self.identity.overrides

    def last_drift(self) -> dict[str, dict[str, Any]]:
        """Return the drift that the last command to compose the XP's config found."""
        record = files.read(self.folder, files.DRIFT, _DriftRecord)
        return record.drift if record else {}

    def has_drift(self) -> bool:
        """Whether `last_drift` has any, without reading it."""
        return os.access(f"{self.folder}/{files.DRIFT}", os.F_OK)

    def record_drift(self, drift: dict[str, dict[str, Any]]) -> None:
        """Store the drift, or that there is none, for the commands that don't compose."""
        if drift:
            records.write(self.folder / files.DRIFT, _DriftRecord(drift))
        else:
            (self.folder / files.DRIFT).unlink(missing_ok=True)

    # The metrics.

    @property
    def history_path(self) -> Path:
        return self.folder / files.HISTORY

    def history(self) -> list[dict[str, Any]]:
        """Return an entry for each finished epoch: a mapping from stage to metrics."""
        return read_history(self.folder)

    def summary(self) -> HistorySummary:
        """Return the number of epochs and the newest metrics, far faster than `history` can."""
        return read_summary(self.folder)

    def holds_only_records(self) -> bool:
        """Whether the folder has nothing but orch's bookkeeping. A listing is never stale."""
        with suppress(OSError):
            return files.BOOKKEEPING.issuperset(os.listdir(self.folder))
        return False

    def has_result(self, latest_number: int = 0) -> bool:
        """Whether the XP has a history, or its latest training completed, by this host's cache.

        Args:
            latest_number: That of the latest training attempt. With 0, it is looked up.
        """
        if os.path.exists(self.history_path):
            return True
        if not latest_number and (latest := self.latest()):
            latest_number = latest.number
        folder = self.attempt_folder(TRAIN, latest_number)
        exit_record = files.peek(folder, files.EXIT_RECORD, ExitRecord)
        return exit_record is not None and exit_record.state == State.COMPLETED

    # The attempts.

    def list_attempts(self) -> AttemptList:
        """List the attempts without reading any."""
        return AttemptList(self.folder)

    def attempts(self) -> list[Attempt]:
        """Return the training attempts and then those of each other kind, oldest first."""
        return self.list_attempts().all()

    def latest(self, kind: str = TRAIN) -> Attempt | None:
        """Return the newest attempt of a kind, if there is any."""
        return self.list_attempts().latest(kind)

    def main_kind(self) -> str:
        """Return the kind of attempt whose state is the XP's. It is nearly always TRAIN."""
        return self.list_attempts().main_kind()

    def attempt_folder(self, kind: str, number: int) -> Path:
        return self.folder / files.ATTEMPTS / folder_name(kind, number)

    def has_run(self) -> bool:
        """Whether any job has had the XP's config. If none has, new defaults spoil no result."""
        return self.last_run()[0]

    def last_run(self) -> tuple[bool, LastRun | None]:
        """Return `has_run`, and what the newest attempt was given, if that is known."""
        if not os.path.exists(self.folder):
            return False, None
        attempts = [attempt for attempt in self.attempts() if not attempt.spec.task]
        has_run = (
            any(attempt.was_submitted() for attempt in attempts)
            # Hydra writes that file for a run of orch's too, even one that trains nothing.
            or ((self.folder / files.DORA_CONFIG).exists() and not self._has_only_looked())
            or self.history_path.exists()
        )
        if not has_run:
            return False, None
        specs = [attempt.spec for attempt in attempts if attempt.number]
        if not specs:
            return True, self._doras_last_run()
        last = max(specs, key=lambda spec: spec.created)
        return True, LastRun(last.overrides, last.config, last.choices, last.hydra_settings)

    def _has_only_looked(self) -> bool:
        """Whether all that has run in the folder were attempts that left no result."""
        exit_records = [attempt.exit_record() for attempt in self.attempts()]
        reasons = {exit_record and exit_record.reason for exit_record in exit_records}
        return reasons == {Reason.NO_RESULT}

    def _doras_last_run(self) -> LastRun | None:
        with suppress(OSError, ValueError):
            text = (self.folder / files.DORA_CONFIG).read_text(encoding="utf-8")
            config = "{}" if "!!" in text else text  # A tag names a Python object.
            return LastRun(read_argv(self.folder) or [], config, read_choices(self.folder))
        return None

    def claim(self, spec: AttemptSpec, after: Attempt | None) -> Attempt | None:
        """Start the attempt that follows `after`. None if someone else has done so first."""
        if after and after.is_superseded():  # Also if the XP was cleared, and begun anew.
            return None
        number = after.number + 1 if after else 1
        folder = self.attempt_folder(spec.kind, number)
        try:
            for new_folder in (folder.parent, folder):
                with suppress(FileExistsError):
                    os.mkdir(new_folder)
            if isinstance(after, DoraAttempt):
                after.make_folder()  # Keeps Dora's job in the list of attempts.
            if not records.create(folder / files.SPEC, spec):
                return None
        except FileNotFoundError:
            return None
        if after and not after.is_on_record():  # It was cleared between the look and the claim.
            shutil.rmtree(folder, ignore_errors=True)
            return None
        return Attempt(folder, number, spec)

    # Removal.

    def set_aside(self) -> Path:
        """Move the folder out of the XPs, to where it stays until `orch gc`. Return that place."""
        target = self.folder.parent.with_name("replaced") / f"{self.sig}-{os.urandom(4).hex()}"
        target.parent.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):
            self.folder.rename(target)
        return target

    def clear(self) -> None:
        """Delete the folder. It is renamed first, so that nobody sees half of it."""
        trash = self.folder.with_name(f".{self.sig}.{os.urandom(4).hex()}.trash")
        try:
            self.folder.rename(trash)
        except FileNotFoundError:
            return
        shutil.rmtree(trash, ignore_errors=True)
