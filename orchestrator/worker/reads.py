"""Which of the project's modules, and which data, an attempt's processes read."""

import itertools
import json
import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from weakref import WeakKeyDictionary

from ..experiment.attempt import Attempt
from ..experiment.files import READS
from ..experiment.store import Store
from ..experiment.xp import XP
from ..snapshot.changes import CODE, DATA
from ..util import records
from . import patches
from .redirect import PACKAGE_FOLDERS
from .startup import orch_loads
from .switch import STARTUP, is_startup, python_path

MAX_DATA_PATHS = 100
"""Further paths count as the folder they share, since a data set may ask for each sample's."""
_LAUNCHING_MODULES = ("__main__", "__mp_main__", "_orch_grids")
"""The script or the grid that launched the attempt, if that was in this process."""
_as_imported: WeakKeyDictionary[ModuleType, tuple[object, bytes]] = WeakKeyDictionary()
"""The spec and the source of modules as first seen. A reload replaces the spec.

A notebook runs a module as it imported it, whatever its file says later.
"""


def _read(path: str) -> bytes | None:
    with suppress(OSError):
        return records.read_bytes(path)
    return None


class ReadTracker:
    """Collects the reads on rank 0. Other ranks and child processes tell it through a file."""

    def __init__(self, attempt: Attempt, is_rank_0: bool) -> None:
        spec, store = attempt.spec, Store.of(XP(attempt.xp_folder))
        self.data: dict[str, None] = {}
        """The paths of data, in order. Those in the project are relative to it."""
        self.read_at: dict[str, Path] = {}
        """Where in the workspace the data is read, which may be a copy from the snapshot."""
        self._root = Path(spec.project)
        self._workspace: Path | None = None
        self._store_folders = [store.folder / "xps", store.folder / "snapshots"]
        snapshot = store.snapshot(spec.snapshot) if spec.snapshot else None
        self._code_folders = tuple(f"{folder}/" for folder in (snapshot, self._root) if folder)
        self._collector_pid = os.getpid() if is_rank_0 else None
        self._notes = str(attempt.folder / READS)
        self._notes_read = 0
        self._loaded: deque[tuple[str, bytes | None]] = deque()
        self._sources: dict[str, bytes] = {}
        self._seen_modules: set[str] = set()
        self._shared_folder: str | None = None

    def _is_in_store(self, path: Path) -> bool:
        return any(path.is_relative_to(folder) for folder in self._store_folders)

    def _name_in_project(self, file: str) -> str | None:
        """A module's path in the project. None for a library's, even if installed in there."""
        if not file.startswith(self._code_folders):
            return None
        name = next(file.removeprefix(top) for top in self._code_folders if file.startswith(top))
        if any(part in PACKAGE_FOLDERS or part.startswith(".") for part in name.split("/")):
            return None
        path, python = self._root / name, sys.base_prefix
        is_pythons_own = path.is_relative_to(python) and not self._root.is_relative_to(python)
        return None if is_pythons_own or self._is_in_store(path) else name

    def _on_load(self, file: str) -> None:
        if self._name_in_project(file) is None:
            return
        if os.getpid() == self._collector_pid:
            self._loaded.append((file, _read(file)))  # At once: the file may be edited any time.
        else:
            orch_loads.append_note(self._notes, CODE, file)

    def note_code(self, file: Path) -> None:
        """Note that the attempt runs a file which no Python imports, such as a shell script."""
        self._on_load(str(file))

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note the imports of this process and its children. The caller restores `os.environ`."""
        self._tell_children()
        if not any(map(is_startup, python_path())):
            os.environ["PYTHONPATH"] = os.pathsep.join([STARTUP, *python_path()])
        stop_listening = orch_loads.listen(self._on_load)
        try:
            yield
        finally:
            stop_listening()

    def _tell_children(self) -> None:
        os.environ[orch_loads.VARIABLE] = json.dumps([self._notes, *self._code_folders])

    def follow_workspace(self, root: Path) -> None:
        """Count the code and data in a workspace as the project's."""
        self._workspace = root
        self._code_folders = (f"{root}/", *self._code_folders)
        self._tell_children()

    def _in_project(self, given: str | os.PathLike[str]) -> Path:
        """The path that one in the workspace stands for. Any other stays as it is."""
        path = Path(os.path.normpath(given))
        if not (self._workspace and path.is_relative_to(self._workspace.parent)):
            return Path(given)
        return Path(os.path.normpath(self._root / os.path.relpath(path, self._workspace)))

    def _widen_shared_folder(self, name: str) -> str:
        """The folder that stands for this path and for the others over the limit."""
        folder = os.path.dirname(self._root / name)
        shared = os.path.commonpath([self._shared_folder or folder, folder])
        self._shared_folder = folder if self._root.is_relative_to(shared) else shared
        return self._shared_folder.removeprefix(f"{self._root}/")

    def note_data(self, given: str | os.PathLike[str]) -> None:
        """Note that the attempt uses a path. Other XPs and the whole project aren't data."""
        path = self._in_project(given)
        if self._is_in_store(self._root / path) or self._root.is_relative_to(self._root / path):
            return
        name = str(path.relative_to(self._root) if path.is_relative_to(self._root) else path)
        if len(self.data) >= MAX_DATA_PATHS and name not in self.data:
            name = self._widen_shared_folder(name)
        elif path != Path(given):
            self.read_at[name] = Path(given)
        if name not in self.data and len(self.data) < 2 * MAX_DATA_PATHS:
            self.data[name] = None
            if os.getpid() != self._collector_pid:
                orch_loads.append_note(self._notes, DATA, str(self.read_at.get(name, name)))

    def _noted_by_others(self) -> Iterator[tuple[str, bytes | None]]:
        """The new source files in the notes. The data that they name is noted on the way."""
        lines = (_read(self._notes) or b"").split(b"\n")[self._notes_read : -1]
        self._notes_read += len(lines)
        for line in dict.fromkeys(lines):
            with suppress(ValueError):  # NFS doesn't keep appends from several hosts apart.
                kind, path = json.loads(line)
                if kind == DATA:
                    self.note_data(path)
                else:
                    yield path, _read(path)

    def _in_memory(self) -> Iterator[tuple[str, bytes | None]]:
        """The files that were imported before the attempt began, and compiled extensions."""
        for module_name, module, its_globals in patches.loaded_modules(skip=self._seen_modules):
            self._seen_modules.add(module_name)
            file = its_globals.get("__file__")
            if module_name.startswith(_LAUNCHING_MODULES) or not isinstance(file, str):
                continue
            file = os.path.normpath(file)
            if name := self._name_in_project(file):
                spec, source = _as_imported.get(module, (None, None))
                if source is None or spec is not its_globals.get("__spec__"):
                    source = self._sources.get(name) or _read(file) or b""
                    _as_imported[module] = its_globals.get("__spec__"), source
                yield file, source

    def new_sources(self) -> Iterator[tuple[str, bytes]]:
        """The name and content of each of the project's files imported since the last call."""
        loaded = [self._loaded.popleft() for _ in range(len(self._loaded))]
        for file, source in itertools.chain(loaded, self._in_memory(), self._noted_by_others()):
            name = self._name_in_project(file)
            if name and source is not None and name not in self._sources:
                self._sources[name] = source
                yield name, source
