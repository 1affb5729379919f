"""Which of the project's modules and which data an attempt's processes use."""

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
from ..experiment.store import Store
from ..experiment.xp import XP
from ..snapshot.inputs import CODE, DATA
from ..util import records
from .startup import orch_loads

NOTES = "reads.jsonl"
MAX_DATA_PATHS = 100
"""Further ones count as the folder that they share, since a data set may ask for each sample's path."""
_INSTALLED = {"site-packages", "dist-packages", "__pypackages__"}
_NOT_THE_XPS = ("__main__", "__mp_main__", "_orch_grids")
"""The script or the grid that launched it, if that was in this process."""
_as_imported: WeakKeyDictionary[ModuleType, tuple[object, bytes]] = WeakKeyDictionary()
"""With its spec, which a reload replaces. A notebook runs a module as it imported it, whatever its file says later."""


def _read(path: str) -> bytes | None:
    with suppress(OSError):
        return records.read_bytes(path)
    return None


class Reads:
    """Rank 0 collects them. Other ranks, loader workers and child Pythons tell it through a file."""

    def __init__(self, attempt: Attempt, is_lead: bool) -> None:
        request, store = attempt.spec, Store.of(XP(attempt.xp_folder))
        self._notes, self._root = str(attempt.folder / NOTES), Path(request.project)
        self._stored = [store.folder / part for part in ("xps", "snapshots")]
        snapshot = request.snapshot and store.snapshot(request.snapshot)
        self._homes = tuple(f"{folder}/" for folder in (snapshot, self._root) if folder)
        self._lead = os.getpid() if is_lead else None
        self._loaded: deque[tuple[str, bytes | None]] = deque()
        self._sources: dict[str, bytes] = {}
        self._seen_modules: set[str] = set()
        self._notes_read = 0
        self._shared_folder: str | None = None
        self.data: dict[str, None] = {}

    def _name_of(self, file: str) -> str | None:
        """A module's path in the project. None for a library's, even in an environment inside the project."""
        if not file.startswith(self._homes):
            return None
        name = next(file[len(home) :] for home in self._homes if file.startswith(home))
        if any(part in _INSTALLED or part.startswith(".") for part in name.split("/")):
            return None
        pythons = [] if self._root.is_relative_to(sys.base_prefix) else [Path(sys.base_prefix)]
        return (
            None if any(map((self._root / name).is_relative_to, self._stored + pythons)) else name
        )

    def _hear(self, file: str) -> None:
        if self._name_of(file) is None:
            return
        if os.getpid() == self._lead:
            self._loaded.append(
                (file, _read(file))
            )  # Now, since the project's own file may be edited at any time.
        else:
            orch_loads.append_note(self._notes, CODE, file)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """This changes the environment, which the caller restores."""
        os.environ[orch_loads.VARIABLE] = json.dumps([self._notes, *self._homes])
        path = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
        if not any(entry.endswith("/orchestrator/worker/startup") for entry in path):
            os.environ["PYTHONPATH"] = os.pathsep.join(
                [os.path.dirname(orch_loads.__file__), *path]
            )
        stop_listening = orch_loads.listen(self._hear)
        try:
            yield
        finally:
            stop_listening()

    def note_data(self, given: str | os.PathLike[str]) -> None:
        path = Path(given)
        if any(map((self._root / path).is_relative_to, self._stored)) or self._root.is_relative_to(
            self._root / path
        ):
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
                orch_loads.append_note(self._notes, DATA, name)

    def _noted_by_others(self) -> Iterator[tuple[str, bytes | None]]:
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
        """Those that were imported before the attempt began, and compiled extensions."""
        for module_name in set(sys.modules) - self._seen_modules:
            self._seen_modules.add(module_name)
            module = sys.modules.get(module_name)
            if (
                module is None
                or not issubclass(type(module), ModuleType)
                or module_name.startswith(_NOT_THE_XPS)
            ):
                continue
            facts = object.__getattribute__(
                module, "__dict__"
            )  # Any ordinary access would make a lazy module load.
            file = (
                os.path.normpath(facts["__file__"])
                if isinstance(facts.get("__file__"), str)
                else ""
            )
            if name := self._name_of(file):
                spec, source = _as_imported.get(module, (None, None))
                if source is None or spec is not facts.get("__spec__"):
                    source = self._sources.get(name) or _read(file) or b""
                    _as_imported[module] = facts.get("__spec__"), source
                yield file, source

    def new_sources(self) -> Iterator[tuple[str, bytes]]:
        """The name and the content of each of the project's files that was imported since the last call."""
        loaded = [self._loaded.popleft() for _ in range(len(self._loaded))]
        for file, source in itertools.chain(loaded, self._in_memory(), self._noted_by_others()):
            name = self._name_of(file)
            if name and source is not None and name not in self._sources:
                self._sources[name] = source
                yield name, source
