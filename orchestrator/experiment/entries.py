"""Entries: the ways to run the user's code, as far as the launcher has to know them.

To add one, subclass `Entry`, list it in `ENTRY_KINDS`, and name the `worker.runners.EntryRunner`
that imports and calls the code in the job. For code that single XPs choose, whatever their project
runs, subclass `ProgramEntry`. Nothing here imports the user's code, or torch.
"""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, ClassVar

from ..errors import RecordError
from ..util.extensions import PROGRAM_KINDS
from . import files
from .checkpoints import list_checkpoints

if TYPE_CHECKING:
    from .xp import XP

_ATTEMPT_KEYS = ("show", "execute_only", "execute_inplace")
"""The settings that tell a solver what to do in one attempt. The XP doesn't keep them."""
_LIKE_A_CHECKPOINT = re.compile(
    r"checkpoint|ckpt|state|progress|resume"
    r"|\.(th|pt|pth|bin|safetensors|pkl|pickle|joblib|npz|msgpack|h5|keras)$"
)
_NEVER_A_CHECKPOINT = (".log", ".yaml", ".py")
_ORCHS_FOLDERS = (files.ATTEMPTS, files.EVALUATIONS, files.ANNOTATIONS)
_MAX_DEPTH = 4
_MAX_FILES = 1000


def without_attempt_keys(overrides: Iterable[str]) -> list[str]:
    """The overrides, less those that tell a solver what to do in one attempt."""
    return [
        override
        for override in overrides
        if override.partition("=")[0].strip().lstrip("+~") not in _ATTEMPT_KEYS
    ]


def _files_like_checkpoints(xp_folder: Path) -> Iterator[Path]:
    """The files in an XP's folder whose paths suggest that they hold saved state."""
    for top, folders, names in os.walk(xp_folder):
        folder = Path(top).relative_to(xp_folder)
        folders[:] = sorted(
            name for name in folders if not name.startswith(".") and name not in _ORCHS_FOLDERS
        )
        if len(folder.parts) >= _MAX_DEPTH:
            folders.clear()
        for name in sorted(names):
            if _LIKE_A_CHECKPOINT.search(str(folder / name)) and not name.endswith(
                _NEVER_A_CHECKPOINT
            ):
                yield Path(top, name)


@dataclass(frozen=True)
class Program:
    """Code that an XP runs in place of its project's own, as a reserved override names it."""

    key: str
    """The override's key, which is one of `util.extensions.PROGRAM_KINDS`."""
    text: str
    """Its value: a command's template, or a script's path relative to the project."""

    @property
    def main(self) -> str:
        """What an attempt stores as its `main`. No MODULE:FUNCTION looks like it."""
        return f"{self.key}={self.text}"

    @classmethod
    def of_main(cls, main: str | None) -> "Program | None":
        """The program that a stored `main` stands for, if it does for one."""
        key, equals, text = (main or "").partition("=")
        return cls(key, text) if equals and key in PROGRAM_KINDS else None

    @property
    def entry(self) -> "ProgramEntry":
        return resolve_name(PROGRAM_KINDS[self.key])(self.main)


@dataclass(frozen=True)
class Entry:
    """A way to run the user's code. The defaults suit code that orch knows nothing about."""

    main: str | None = None
    """The project's function as MODULE:FUNCTION, or a `Program.main`. Attempts store it."""

    runner: ClassVar[str]
    """The class that imports and calls the code in the job, as "module:Class"."""
    description: ClassVar[str] = "has a `main` of its own"
    """Completes "this project ..." in messages."""
    runs_solver: ClassVar[bool] = False
    """Whether the config holds a solver's settings, which orch checks and has recipes for."""
    stops_itself: ClassVar[bool] = False
    """Whether the code watches for a stop and saves first. Otherwise the worker ends it."""
    loads_parent_itself: ClassVar[bool] = False
    """Whether the code reads `continue_from` as it likes, so only the parent's state counts."""
    may_save_unseen: ClassVar[bool] = False
    """Whether it may save where and how it likes, so that progress has to be guessed from files."""
    is_configurable: ClassVar[bool] = True
    """Whether `main` under [tool.orch] chooses it, so that an edit there changes the code."""

    @classmethod
    def matches(cls, main: str | None, has_task: bool) -> bool:
        """Whether an attempt or a project with this `main` is of this kind."""
        raise NotImplementedError

    def own_overrides(self, overrides: Iterable[str]) -> list[str]:
        """The overrides that belong to the XP, and not just to one attempt."""
        return list(overrides)

    def needs_workspace(self, overrides: Sequence[str], snapshot: Path) -> bool:
        """Whether a job runs in a `Workspace` even if its Python code needs none."""
        return False

    def last_saved(self, xp_folder: Path) -> float:
        """When the newest file that looks like a checkpoint was written, or 0."""
        times = [0.0]
        for path in itertools.islice(_files_like_checkpoints(xp_folder), _MAX_FILES):
            with suppress(OSError):
                times.append(path.stat().st_mtime)
        return max(times)

    def saved_work(self, xp: "XP") -> list[Path]:
        """The files that a next attempt would resume from. Here, their names have to tell."""
        paths = list_checkpoints(xp.folder)
        paths += itertools.islice(_files_like_checkpoints(xp.folder), _MAX_FILES)
        with suppress(RecordError):
            if xp.history():
                paths.append(xp.history_path)
        return paths


class SolverEntry(Entry):
    """The subclass of `orchestrator.Solver` that the config's `solver._target_` names."""

    runner = "orchestrator.worker.runners:SolverRunner"
    description = "runs solvers"
    runs_solver = True
    stops_itself = True

    @classmethod
    def matches(cls, main: str | None, has_task: bool) -> bool:
        return not main

    def own_overrides(self, overrides: Iterable[str]) -> list[str]:
        return without_attempt_keys(overrides)

    def saved_work(self, xp: "XP") -> list[Path]:
        return list_checkpoints(xp.folder)


class MainEntry(Entry):
    """A function of the project's own, which takes the config."""

    runner = "orchestrator.worker.runners:MainRunner"
    loads_parent_itself = True

    @classmethod
    def matches(cls, main: str | None, has_task: bool) -> bool:
        return bool(main)


class TaskEntry(Entry):
    """The task of `orch eval`, `predict` or `export`, on an XP's weights.

    The task alone decides. Version 0.1 also stored a function of orch's as `main`, never used here.
    """

    runner = "orchestrator.modes.runner:TaskRunner"

    @classmethod
    def matches(cls, main: str | None, has_task: bool) -> bool:
        return has_task


class ProgramEntry(Entry):
    """The base of the entries in `util.extensions.PROGRAM_KINDS`.

    Commands that only read import a subclass's module, so that must be quick to import.
    """

    project: ClassVar[str]
    """The `project.programs.ProgramProject` that composes its XPs, as "module:Class"."""
    loads_parent_itself = True
    is_configurable = False

    @property
    def program(self) -> Program:
        program = Program.of_main(self.main)
        assert program
        return program


ENTRY_KINDS: tuple[type[Entry], ...] = (TaskEntry, MainEntry, SolverEntry)
"""The first kind that matches is taken."""


def entry_for(main: str | None, has_task: bool = False) -> Entry:
    """The entry of an attempt or a project."""
    program = Program.of_main(main)
    if program and not has_task:
        return program.entry
    return next(kind(main) for kind in ENTRY_KINDS if kind.matches(main, has_task))
