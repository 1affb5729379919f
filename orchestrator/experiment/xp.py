"""An XP's folder."""

import json
import os
import re
import shutil
import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from .. import records
from ..errors import RecordError
from .attempt import TRAIN, Attempt, Request, folder_name
from .overrides import without_modes


@dataclass
class Identity:
    digest: str
    overrides: list[str]
    delta: list[list[Any]]
    created: float = field(default_factory=time.time)


@dataclass
class XP:
    folder: Path

    @property
    def sig(self) -> str:
        return self.folder.name

    @cached_property
    def identity(self) -> Identity:
        identity = self.stored_identity()
        if identity is None:
            raise RecordError(f"{self.folder} has no xp.json, so orch didn't make it or it was cleared")
        return identity

    def stored_identity(self) -> Identity | None:
        identity = records.read(path := self.folder / "xp.json", Identity)
        if identity and not all(len(change) == 2 and isinstance(change[0], str) for change in identity.delta):
            raise RecordError(f"{path} can't be read: its 'delta' is not a list of keys with values")
        return identity

    def create(self, identity: Identity, frozen: dict[Any, Any]) -> bool:
        """Make the folder if it is new. False if it belongs to another config with the same signature."""
        from .config import to_yaml

        if self.stored_identity() is None:
            (self.folder / "attempts").mkdir(parents=True, exist_ok=True)
            records.create(self.folder / "xp.json", identity)
        stored = self.stored_identity()
        if stored is None or stored.digest != identity.digest:
            return False
        self.identity = stored
        if not (self.folder / "config.yaml").exists():
            records.create_text(self.folder / ".argv.json", json.dumps(stored.overrides))  # Where Dora looks.
            records.create_text(self.folder / "config.yaml", to_yaml(frozen))
        return True

    def frozen_config(self) -> dict[Any, Any] | None:
        """The keys in the signature's scope, with the values that this XP trains with."""
        import yaml

        from .config import from_yaml

        path = self.folder / "config.yaml"
        try:
            config = from_yaml(path.read_text(encoding="utf-8"))
        except FileNotFoundError:
            return None
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise RecordError(f"{path} can't be read: {' '.join(str(error).split())}") from None
        if not isinstance(config, dict):
            raise RecordError(f"{path} can't be read: it is not a mapping")
        return config

    def freeze(self, frozen: dict[Any, Any]) -> None:
        from .config import to_yaml

        records.write_text(self.folder / "config.yaml", to_yaml(frozen))

    def history(self) -> list[dict[str, Any]]:
        """One entry per finished epoch, each a mapping from stage to metrics."""
        path = self.folder / "history.json"
        history = records.read_json(path) or []
        if not isinstance(history, list) or not all(isinstance(entry, dict) for entry in history):
            raise RecordError(f"{path} can't be read: it is not a list of epochs")
        return history

    def attempts(self) -> list[Attempt]:
        """All attempts, those of each kind in order."""
        folder = self.folder / "attempts"
        names = [name for name in records.names_in(folder) if re.fullmatch(r"(\w+-)?[0-9]+", name)]
        found = [attempt for name in names if (attempt := Attempt.read(folder / name))]
        return sorted(found, key=lambda attempt: (attempt.request.kind != TRAIN, attempt.request.kind, attempt.number))

    def has_run(self) -> bool:
        """Whether any job has had its config. If none has, there is no result to protect from new defaults."""
        return any(attempt.was_submitted() for attempt in self.attempts())

    def latest(self, kind: str = TRAIN) -> Attempt | None:
        return next((attempt for attempt in reversed(self.attempts()) if attempt.request.kind == kind), None)

    def overrides(self) -> list[str]:
        """As the XP was last trained. Only the excluded keys can differ from how it was first."""
        latest = self.latest()
        return without_modes(latest.request.overrides) if latest else self.identity.overrides

    def claim(self, request: Request, after: Attempt | None) -> Attempt | None:
        """Start the attempt that follows `after`. None if someone else has done so first."""
        number = after.number + 1 if after else 1
        folder = self.folder / "attempts" / folder_name(request.kind, number)
        if after and after.is_superseded():  # Also if the XP was cleared, and another launcher has begun anew.
            return None
        try:
            folder.parent.mkdir(exist_ok=True)
            folder.mkdir(exist_ok=True)
            if not records.create(folder / "attempt.json", request):
                return None
        except FileNotFoundError:
            return None
        if after and ((stored := Attempt.read(after.folder)) is None or stored.request.token != after.request.token):
            shutil.rmtree(folder, ignore_errors=True)  # It was cleared between the look and the claim.
            return None
        return Attempt(folder, number, request)

    def clear(self) -> None:
        """Delete the folder. It is renamed first, so that nobody sees half of it."""
        trash = self.folder.with_name(f".{self.sig}.{os.urandom(4).hex()}.trash")
        try:
            self.folder.rename(trash)
        except FileNotFoundError:
            return
        shutil.rmtree(trash, ignore_errors=True)
