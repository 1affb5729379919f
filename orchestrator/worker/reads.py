"""Which of the project's modules and which data an attempt's processes use."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from ..experiment.attempt import Attempt
from ..experiment.store import Store
from ..experiment.xp import XP
from ..snapshot.inputs import CODE, DATA
from .redirect import READS_VARIABLE

NOTES = "reads.jsonl"
MAX_DATA_PATHS = 100
"""Further ones count as the folder that they share, since a data set may ask for each sample's path."""
_INSTALLED = {"site-packages", "dist-packages", "__pypackages__"}
_NOT_THE_XPS = ("__main__", "__mp_main__", "_orch_grids")
"""The script or the grid that launched it, if that was in this process."""


class Reads:
    """Rank 0 looks at its own modules. Other ranks, loader workers and child Pythons tell it through a file."""

    def __init__(self, attempt: Attempt, is_lead: bool) -> None:
        request, store = attempt.request, Store.of(XP(attempt.xp_folder))
        self._notes, self._root, self._store = attempt.folder / NOTES, Path(request.project), store.folder
        snapshot = request.snapshot and store.snapshot(request.snapshot)
        self._homes = tuple(f"{folder}/" for folder in (snapshot, self._root) if folder)
        self._lead = os.getpid() if is_lead else None
        self._seen_modules: set[str] = set()
        self._notes_read = 0
        self._shared_folder: str | None = None
        self.data: dict[str, None] = {}

    def _name_of(self, file: object) -> str | None:
        """A module's path in the project. None for a library's, even in an environment inside the project."""
        if not isinstance(file, str) or not file.startswith(self._homes):
            return None
        name = next(file[len(home) :] for home in self._homes if file.startswith(home))
        original = self._root / name
        is_installed = any(part in _INSTALLED or part.startswith(".") for part in name.split("/"))
        is_pythons = original.is_relative_to(sys.base_prefix) and not self._root.is_relative_to(sys.base_prefix)
        is_stored = any(original.is_relative_to(self._store / part) for part in ("xps", "snapshots"))
        return None if is_installed or is_pythons or is_stored else name

    def _tell_lead(self, kind: str, name: str) -> None:
        with suppress(OSError), open(self._notes, "a", encoding="ascii") as notes:
            notes.write(json.dumps([kind, name]) + "\n")

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        """As a finder it only watches."""
        if os.getpid() != self._lead and (path is None or any(folder.startswith(self._homes) for folder in path)):
            spec = PathFinder.find_spec(name, path)
            if spec and (file := self._name_of(spec.origin)):
                self._tell_lead(CODE, file)

    @contextmanager
    def watching(self) -> Iterator[None]:
        os.environ[READS_VARIABLE] = str(self._notes)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)

    def note_data(self, given: str | os.PathLike[str]) -> None:
        path = Path(given)
        if path.is_relative_to(self._store) or self._root.is_relative_to(self._root / path):
            return
        name = str(path.relative_to(self._root) if path.is_relative_to(self._root) else path)
        if len(self.data) >= MAX_DATA_PATHS and name not in self.data:
            folder = os.path.dirname(self._root / name)
            self._shared_folder = os.path.commonpath([self._shared_folder or folder, folder])
            if self._root.is_relative_to(self._shared_folder):
                self._shared_folder = folder
            name = self._shared_folder.removeprefix(f"{self._root}/")
        if name not in self.data and len(self.data) < 2 * MAX_DATA_PATHS:
            self.data[name] = None
            if os.getpid() != self._lead:
                self._tell_lead(DATA, name)

    def new_modules(self) -> Iterator[tuple[str, ModuleType | None]]:
        """The files imported since the last call, each with its module if that is in this process."""
        for module_name in set(sys.modules) - self._seen_modules:
            self._seen_modules.add(module_name)
            module = sys.modules.get(module_name)
            if issubclass(type(module), ModuleType) and module_name.partition(".")[0] not in _NOT_THE_XPS:
                # Any ordinary access would make a lazy module load.
                name = self._name_of(object.__getattribute__(module, "__dict__").get("__file__"))
                yield from [(name, module)] if name else []
        with suppress(OSError):
            lines = self._notes.read_bytes().split(b"\n")[self._notes_read : -1]
            self._notes_read += len(lines)
            for line in lines:
                with suppress(ValueError):  # NFS doesn't keep appends from several hosts apart.
                    kind, name = json.loads(line)
                    yield from [(name, None)] if kind == CODE else []
                    if kind == DATA:
                        self.note_data(name)
