"""An XP's folder."""

import json
import os
import re
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import RecordError
from ..util import records
from .attempt import TRAIN, Attempt, AttemptSpec, folder_name
from .dora_format import DoraAttempt, delta_of, read_argv, read_choices
from .history import read_history

CONFIG = "config.yaml"
CONFIG_BESIDE_DORA = "orch.yaml"
"""A Dora project works inside its XP's folder, and may well write a config.yaml of its own there."""
DORAS_CONFIG = ".hydra/config.yaml"


@dataclass
class Identity:
    digest: str
    overrides: list[str]
    delta: list[list[Any]]
    created: float = field(default_factory=time.time)
    config_file: str = CONFIG


class LastRun(NamedTuple):
    overrides: list[str]
    config: str
    choices: dict[str, Any]


@dataclass
class XP:
    folder: Path
    _froze: tuple[int, dict[Any, Any]] | None = field(
        default=None, init=False, repr=False, compare=False
    )
    """The config that `create` has written, after the hash of its text. While the file has that, it isn't parsed."""

    @property
    def sig(self) -> str:
        return self.folder.name

    @cached_property
    def identity(self) -> Identity:
        identity = self.stored_identity()
        if identity is None:
            raise RecordError(
                f"{self.folder} has no xp.json, so orch didn't make it or it was cleared"
            )
        return identity

    def look_again(self) -> None:
        """Have this host see the folder and the names in it as they are now, also for code that isn't orch's."""
        records.look_again(self.folder)
        with suppress(OSError):
            for name in os.listdir(self.folder):
                records.look_again(self.folder / name)

    def _own_identity(self) -> Identity | None:
        # A grid asks this several times of each new XP. Creating one, and `observe`, see past the cache.
        identity = records.read(path := self.folder / "xp.json", Identity, trust_cache=True)
        if identity and not all(
            len(change) == 2 and isinstance(change[0], str) for change in identity.delta
        ):
            raise RecordError(
                f"{path} can't be read: its 'delta' is not a list of keys with values"
            )
        return identity

    def stored_identity(self) -> Identity | None:
        """For a folder that only Dora has written to, the identity has no digest."""
        if (identity := self._own_identity()) or (argv := read_argv(self.folder)) is None:
            return identity
        return self._own_identity() or Identity("", argv, delta_of(argv), 0, DORAS_CONFIG)

    def create(self, identity: Identity, frozen: dict[Any, Any]) -> bool:
        """Make the folder if it is new. False if it belongs to another config with the same signature."""
        from .config import to_yaml

        if (stored := self._own_identity()) is None:
            (self.folder / "attempts").mkdir(parents=True, exist_ok=True)
            if identity.config_file != CONFIG and (self.folder / ".argv.json").exists():
                # First, so that a launcher that is killed here can't leave Dora's result with today's defaults.
                records.create_text(self.folder / identity.config_file, to_yaml(frozen))
            records.create(self.folder / "xp.json", identity)
            stored = self._own_identity()
        if stored is None or not identity.digest.startswith(stored.digest):
            return False
        self.identity = stored
        if not self.config_path.exists():
            records.create_text(
                self.folder / ".argv.json", json.dumps(stored.overrides)
            )  # Where Dora looks.
            records.create_text(self.config_path, text := to_yaml(frozen))
            self._froze = hash(text), frozen
        return True

    @property
    def config_path(self) -> Path:
        identity = vars(self).get("identity")
        if identity is None or not identity.digest:
            identity = self.stored_identity()
        return self.folder / (identity.config_file if identity else CONFIG)

    def frozen_config(self) -> dict[Any, Any] | None:
        """The keys in the signature's scope, with the values that this XP trains with. Of Dora's XPs, all keys."""
        import yaml

        from .config import from_yaml

        path = self.config_path
        try:
            known, self._froze = self._froze, None
            text = path.read_text(encoding="utf-8")
            config = known[1] if known and known[0] == hash(text) else from_yaml(text)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, yaml.YAMLError) as error:
            if path == self.folder / DORAS_CONFIG:
                return None  # It may hold Python objects, and Dora never needed it.
            raise RecordError(f"{path} can't be read: {' '.join(str(error).split())}") from None
        if not isinstance(config, dict):
            raise RecordError(f"{path} can't be read: it is not a mapping")
        return config

    def freeze(self, frozen: dict[Any, Any]) -> None:
        from .config import to_yaml

        records.write_text(self.config_path, to_yaml(frozen))

    def history(self) -> list[dict[str, Any]]:
        """One entry per finished epoch, each a mapping from stage to metrics."""
        return read_history(f"{self.folder}/history.json")

    def attempts(self) -> list[Attempt]:
        """All attempts, those of each kind in order."""
        folder = self.folder / "attempts"
        names = [
            name for name in records.names_in(folder) if re.fullmatch(r"([\w.]+-)?[0-9]+", name)
        ]
        found = [attempt for name in names if (attempt := Attempt.read(folder / name))]
        if "0" in names or not any(attempt.spec.kind == TRAIN for attempt in found):
            found += filter(None, [DoraAttempt.of(self.folder)])
        return sorted(
            found,
            key=lambda attempt: (attempt.spec.kind != TRAIN, attempt.spec.kind, attempt.number),
        )

    def last_run(self) -> tuple[bool, LastRun | None]:
        """`has_run`, and what the newest attempt was given, if that is known."""
        if not os.path.exists(self.folder):
            return False, None
        attempts = [one for one in self.attempts() if not one.spec.task]
        was_run_by_dora = ((self.folder / name).exists() for name in (DORAS_CONFIG, "history.json"))
        last = max(
            (one.spec for one in attempts if one.number),
            key=lambda spec: spec.created,
            default=None,
        )
        if not (any(one.was_submitted() for one in attempts) or any(was_run_by_dora)):
            return False, None
        return True, LastRun(
            last.overrides, last.config, last.choices
        ) if last else self._doras_last_run()

    def _doras_last_run(self) -> LastRun | None:
        with suppress(OSError, ValueError):
            config = (self.folder / DORAS_CONFIG).read_text(encoding="utf-8")
            return LastRun(
                read_argv(self.folder) or [],
                "{}" if "!!" in config else config,
                read_choices(self.folder),
            )
        return None

    def has_run(self) -> bool:
        """Whether any job has had its config. If none has, there is no result to protect from new defaults."""
        return self.last_run()[0]

    def latest(self, kind: str = TRAIN) -> Attempt | None:
        return next(
            (attempt for attempt in reversed(self.attempts()) if attempt.spec.kind == kind), None
        )

    def overrides(self) -> list[str]:
        """As the XP was last trained. Only the excluded keys can differ from how it was first."""
        latest = self.latest()
        return latest.spec.own_overrides if latest else self.identity.overrides

    def claim(self, spec: AttemptSpec, after: Attempt | None) -> Attempt | None:
        """Start the attempt that follows `after`. None if someone else has done so first."""
        number = after.number + 1 if after else 1
        folder = self.folder / "attempts" / folder_name(spec.kind, number)
        if (
            after and after.is_superseded()
        ):  # Also if the XP was cleared, and another launcher has begun anew.
            return None
        try:
            for new in (folder.parent, folder):
                with suppress(FileExistsError):
                    os.mkdir(new)
            if after and after.number == 0:
                after.folder.mkdir(exist_ok=True)  # Keeps Dora's job in the list of attempts.
            if not records.create(folder / "attempt.json", spec):
                return None
        except FileNotFoundError:
            return None
        if after and not after.is_on_record():
            shutil.rmtree(
                folder, ignore_errors=True
            )  # It was cleared between the look and the claim.
            return None
        return Attempt(folder, number, spec)

    def set_aside(self) -> Path:
        """Move the folder out of the XPs, to where it stays until `orch gc`."""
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
