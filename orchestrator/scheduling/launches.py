"""The record of a launch: all that is needed to carry on what a command began, once it is gone.

A user has a folder for each name of a grid, or signature of a single XP. A later command of that
name replaces the launch in it, and whoever carries it on reads the record anew each time.
"""

import os
import pickle
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..backends.environment import job_environment
from ..backends.tails import awaited_folder, error_file
from ..errors import RecordError
from ..experiment.store import Store
from ..secrets import envfile
from ..secrets.audience import NOBODY
from ..text import masked, shorten
from ..util import records

LAUNCH_RECORD = "launch.json"
_PROBLEM = "problem.json"


def label_of(key: tuple[str, str]) -> str:
    """Return an XP's signature and kind as one word."""
    return "/".join(key)


def key_of(label: str) -> tuple[str, str]:
    sig, _, kind = label.partition("/")
    return sig, kind


@dataclass
class LaunchContext:
    """What the command had that made a launch. It is a pickle, which only its writer loads."""

    python: str
    umask: int
    project: bytes
    """The pickled `Project`, so that later edits of pyproject.toml or a profile don't count."""
    rules: dict[str, Any]
    """The command's flags that still hold, as fields of `SubmitOptions`."""
    variable_names: list[str]
    variables: dict[str, str]
    """A job has inherited the values. They are stored too, less the secrets, while the launch is
    awaited, since jobs of other commands then act for it."""
    has_all_values: bool = False

    def load_project(self) -> Any:
        return pickle.loads(self.project)

    def restored_environment(self) -> dict[str, str]:
        """Return the launcher's variables, with this process's values for those not stored."""
        inherited = {name: os.environ[name] for name in self.variable_names if name in os.environ}
        return inherited | self.variables


@dataclass
class Problem:
    """Why a launch couldn't be carried on, the last time that was tried."""

    message: str
    times: int = 1
    time: float = field(default_factory=time.time)


@dataclass
class Launch:
    """What one `orch grid`, `orch sweep` or `orch launch` has left to be carried on."""

    name: str
    """The grid's name, or the signature of a single XP."""
    grid: str | None
    """The name of the grid's record, if there is a grid."""
    id: str
    run_id: str
    """Stays the same if the command is typed again before its XPs have all ended."""
    store: str
    project: str
    backend: str
    place: str
    xps: list[str]
    """The labels of the XPs that it began with."""
    code: dict[str, Any] | None = None
    """The `CodeVersion` of the XPs that are decided later. None if there are no decisions."""
    is_unattended: bool = True
    """Whether jobs carry it on, and not only a command that watches."""
    created: float = field(default_factory=time.time)
    """When its run began."""

    @property
    def folder(self) -> Path:
        return Store(Path(self.store)).launches() / self.name

    @property
    def _awaited_mark(self) -> Path:
        return awaited_folder(Store(Path(self.store))) / self.name

    @classmethod
    def read(cls, store: Store, name: str) -> "Launch | None":
        """Return the caller's launch of this name. One in a copy of an XP folder doesn't count."""
        launch = records.read(store.launches() / name / LAUNCH_RECORD, cls)
        return launch if launch and launch.store == str(store.folder) else None

    def make_folder(self) -> None:
        self.folder.parent.parent.mkdir(exist_ok=True)
        for folder in (self.folder.parent, self.folder):
            folder.mkdir(0o755, exist_ok=True)

    def write(self, context: LaunchContext, pipeline: bytes | None = None) -> None:
        """Store the launch, in the place of any other of its name."""
        self.write_private("context", pickle.dumps(context))
        if pipeline:
            self.write_private("pipeline", pipeline)
        records.write(self.folder / LAUNCH_RECORD, self)
        if not self.is_unattended:
            self._awaited_mark.unlink(missing_ok=True)
        self.clear_problem()
        error_file(Store(Path(self.store))).unlink(missing_ok=True)
        self._remove_private_files(but=self.id)

    def is_current(self) -> bool:
        """Whether it has neither ended, nor been cancelled or replaced."""
        current = Launch.read(Store(Path(self.store)), self.name)
        return current is not None and current.id == self.id

    def is_cancelled(self) -> bool:
        """Whether it is gone, and no later command has taken its place."""
        return not records.exists(self.folder / LAUNCH_RECORD)

    def remove(self) -> None:
        """End the launch, so that nothing carries it on."""
        (self.folder / LAUNCH_RECORD).unlink(missing_ok=True)
        self._awaited_mark.unlink(missing_ok=True)
        self._remove_private_files()

    # The files that only the user can read.

    def write_private(self, name: str, data: bytes) -> None:
        text = data.decode(errors="surrogateescape")
        records.write_text(self.folder / f"{self.id}.{name}", text, NOBODY.create)

    def read_private(self, name: str) -> bytes:
        """Return a file of this launch. It may be unpickled, since nobody else has written it."""
        path = self.folder / f"{self.id}.{name}"
        records.look_again(path)
        try:
            with open(path, "rb") as file:
                if os.fstat(file.fileno()).st_uid != os.getuid():
                    raise RecordError(f"{path} is another user's, so it is not loaded")
                return file.read()
        except OSError as error:
            raise RecordError(f"{path} can't be read: {error.strerror}") from None

    def _remove_private_files(self, but: str | None = None) -> None:
        for path in [*self.folder.glob("*.context"), *self.folder.glob("*.pipeline")]:
            if path.stem != but:
                path.unlink(missing_ok=True)

    def context(self) -> LaunchContext:
        return pickle.loads(self.read_private("context"))

    # Its XPs.

    def labels(self) -> list[str]:
        """Return each XP that it looks after, as `label_of` gives it. Decisions add to them."""
        store = Store(Path(self.store))
        membership = store.membership(self.grid) if self.grid and self.code else None
        if membership is None:
            return self.xps
        members = map(label_of, zip(membership.sigs, membership.kinds, strict=True))
        return list(dict.fromkeys([*self.xps, *members]))

    def has_any_of(self, labels: Collection[str]) -> bool:
        return not set(labels).isdisjoint(self.labels())

    # Whether completions concern it.

    def is_awaited(self) -> bool:
        """Whether tails look after it even when their XPs have completed."""
        return records.exists(self._awaited_mark)

    def set_awaited(self, context: LaunchContext) -> None:
        """Make it awaited. Call this with the launcher's environment."""
        if not context.has_all_values:
            context.has_all_values = True
            context.variables = envfile.without_secrets(job_environment()) | context.variables
            self.write_private("context", pickle.dumps(context))
        self._awaited_mark.parent.mkdir(0o755, exist_ok=True)
        self._awaited_mark.touch()

    # What went wrong while nobody was watching.

    def problem(self) -> Problem | None:
        with suppress(RecordError):
            return records.read(self.folder / _PROBLEM, Problem)
        return None

    def note_problem(self, message: str) -> Problem:
        earlier = self.problem()
        problem = Problem(shorten(masked(message), 4000), earlier.times + 1 if earlier else 1)
        with suppress(OSError):
            records.write(self.folder / _PROBLEM, problem, NOBODY.create)
        return problem

    def clear_problem(self) -> None:
        forget_problem(Store(Path(self.store)), self.name)


def forget_problem(store: Store, name: str) -> None:
    """Delete what was noted against the caller's launch of this name, which may have ended."""
    (store.launches() / name / _PROBLEM).unlink(missing_ok=True)


def launches_in(store: Store, only_awaited: bool = False) -> list[Launch]:
    """Return the caller's launches that haven't ended, the newest first."""
    launches = []
    for name in records.names_in(awaited_folder(store) if only_awaited else store.launches()):
        with suppress(RecordError):
            if launch := Launch.read(store, name):
                launches.append(launch)
    return sorted(launches, key=lambda launch: -launch.created)


def problems_in(store: Store, name: str | None = None) -> list[str]:
    """Say what has kept the caller's launches, or the one of this name, from being carried on."""
    messages = []
    for launch_name in [name] if name else records.names_in(store.launches()):
        with suppress(RecordError):
            path = store.launches() / launch_name / _PROBLEM
            if problem := records.read(path, Problem, trust_cache=name is None):
                when = time.strftime("%b %d %H:%M", time.localtime(problem.time))
                has_ended = Launch.read(store, launch_name) is None
                what = "has ended" if has_ended else "couldn't go on by itself"
                messages.append(f"{launch_name} {what} ({when}): {problem.message}")
    with suppress(OSError):
        if records.names_in(awaited_folder(store)):
            error = error_file(store).read_text(errors="replace").strip()
            messages.append(
                f"A job couldn't carry its grid on: {shorten(error, 400)}. "
                "Run `orch grid` again, and leave it watching if this comes back."
            )
    return messages
