"""Making a process import from a snapshot whatever it would have imported from the project.

`sys.path` keeps naming the project. What changes is where Python looks when it is given such a folder, so it doesn't
matter who put it there or when: PYTHONPATH, an editable install, the working directory, or the user's own code.

Every Python that a job starts runs this file on its own, so it uses only the standard library.
"""

from __future__ import annotations

import json
import os
import site
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from types import ModuleType

TYPE_CHECKING = False  # `typing` is slow to import.
if TYPE_CHECKING:
    from typing import Any

SNAPSHOT_VARIABLE, PROJECT_VARIABLE = "ORCH_JOB_SNAPSHOT", "ORCH_JOB_PROJECT"
RECORD = ".orch-snapshot.json"
FORMAT = 2


def _relative(path: str, folder: str) -> str | None:
    if path == folder:
        return ""
    prefix = folder.rstrip("/") + "/"
    return path[len(prefix) :] if path.startswith(prefix) else None


def _prefixes(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[: number + 1]) for number in range(len(parts))]


def _is_installation(folder: str) -> bool:
    """Whether a folder holds an environment, packages from `pip install --target`, or what tools generate."""
    name = os.path.basename(folder)
    if name.startswith(".") or name in ("site-packages", "dist-packages", "__pypackages__"):
        return True
    try:
        inside = os.listdir(folder)
    except OSError:
        return False
    return any(
        one in ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG") or one.endswith(".dist-info")
        for one in inside
    )


class Redirect:
    """Both a path hook, for folders in the project, and a finder, for files that other finders come up with there."""

    def __init__(self, root: str, snapshot: str) -> None:
        with open(os.path.join(snapshot, RECORD), "rb") as file:
            record = json.load(file)
        if record["format"] > FORMAT:
            raise ValueError("a later release of orch wrote it")
        self.root, self.orch_snapshot = root, snapshot
        self.partial, self.live = bool(record["partial"]), set(record["live"])
        store = os.path.dirname(os.path.dirname(snapshot))
        self._not_code = [os.path.join(store, "snapshots"), os.path.join(store, "xps")]
        self._real_folders: dict[str, str] = {}
        self._installations: dict[str, bool] = {}

    def _real(self, path: str) -> str:
        folder, name = os.path.split(path)
        if os.path.islink(path):
            return os.path.realpath(path)
        if folder not in self._real_folders:
            self._real_folders[folder] = os.path.realpath(folder)
        return os.path.join(self._real_folders[folder], name)

    def _stays_live(self, name: str) -> bool:
        """For a path of the project that the snapshot lacks: whether it never was the project's code."""
        path = os.path.join(self.root, name)
        if self.partial or _relative(self._real(path), self.root) is None:
            return True
        for folder in (sys.prefix, sys.base_prefix, os.environ.get("TMPDIR", "/tmp")):
            if _relative(folder, self.root) and _relative(path, folder) is not None:
                return True
        for above in _prefixes(name):
            if above not in self._installations:
                is_held = os.path.exists(os.path.join(self.orch_snapshot, above))
                self._installations[above] = not is_held and _is_installation(
                    os.path.join(self.root, above)
                )
            if self._installations[above] or above in self.live:
                return True
        return False

    def copy_of(self, path: str) -> str | None:
        """Where the snapshot has or would have this path. None if it is not the project's code."""
        path = os.path.abspath(path)
        if self.original_of(
            path
        ):  # Even a link in the snapshot, to something that was left in the project.
            return None
        if _relative(path, self.root) is None:
            path = self._real(path)
        name = _relative(path, self.root)
        if name is None or any(_relative(path, folder) is not None for folder in self._not_code):
            return None
        copy = os.path.join(self.orch_snapshot, name).rstrip("/")
        return copy if os.path.lexists(copy) or not self._stays_live(name) else None

    def original_of(self, path: str) -> str | None:
        name = _relative(path, self.orch_snapshot)
        return None if name is None else os.path.join(self.root, name)

    def _ordinary_finder(self, folder: str) -> Any:
        for hook in sys.path_hooks:
            if hook is not self:
                with suppress(ImportError):
                    return hook(folder)
        return None

    def __call__(self, entry: str) -> Any:
        copy = self.copy_of(entry)
        finder = self._ordinary_finder(copy) if copy else None
        if finder is None and not (copy and os.path.isdir(entry)):
            raise ImportError("not a folder of the project")
        return finder or _Empty()

    def _passed_over(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """The module from the project itself, if it is one that the snapshot says it didn't take."""
        for entry in sys.path if path is None else path:
            folder = os.path.abspath(self.original_of(entry) or entry)
            finder = (
                self._ordinary_finder(folder) if _relative(folder, self.root) is not None else None
            )
            spec = finder.find_spec(name) if finder else None
            for found in [*(spec.submodule_search_locations or ()), spec.origin] if spec else ():
                if found and _relative(found, self.root) in self.live:
                    return spec
        return None

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                break
        else:
            return self._passed_over(name, path) if self.live else None
        origin = spec.origin if spec.has_location else None
        copy = self.copy_of(origin) if origin else None
        if copy is None:
            return spec
        if not os.path.exists(copy):
            raise ModuleNotFoundError(
                f"No module named {name!r}: {origin} is not in the job's code snapshot", name=name
            )
        return spec_from_file_location(name, copy)

    def _adopt_editable_installs(self) -> None:
        """Installers' own means of finding the project give up when a folder or file has since been removed."""
        for name, module in list(sys.modules.items()):
            if name.startswith("__editable__") and isinstance(
                mapping := getattr(module, "MAPPING", None), dict
            ):
                for (
                    package,
                    path,
                ) in mapping.items():  # setuptools names a module without its suffix.
                    if copy := self.copy_of(path) or (self.copy_of(f"{path}.py") or "")[:-3]:
                        mapping[package] = copy
        for folder in (*site.getsitepackages(), site.USER_SITE):
            for line in _path_lines(folder) if folder in sys.path and folder else ():
                if line not in sys.path and os.path.isdir(self.copy_of(line) or ""):
                    sys.path.append(line)

    def install(self) -> None:
        sys.path_hooks.insert(0, self)
        sys.meta_path.insert(0, self)
        for entry in list(sys.path_importer_cache):
            if self.copy_of(entry):
                del sys.path_importer_cache[entry]
        self._adopt_editable_installs()


class _Empty:
    """The finder of a folder that the project has and the snapshot hasn't."""

    def find_spec(self, name: str, target: ModuleType | None = None) -> None:
        return None


def _path_lines(folder: str) -> list[str]:
    lines: list[str] = []
    with suppress(OSError):
        for name in sorted(os.listdir(folder)):
            if name.endswith(".pth"):
                with open(os.path.join(folder, name), errors="surrogateescape") as file:
                    lines += [line.rstrip() for line in file if line.startswith(("/", "."))]
    return [os.path.normpath(os.path.join(folder, line)) for line in lines]


def active() -> Redirect | None:
    """This process's redirect, whichever copy of this file installed it."""
    finders: list[Any] = sys.meta_path
    return next(
        (finder for finder in finders if "orch_snapshot" in getattr(finder, "__dict__", ())), None
    )


def _is_orch_command(before: list[str]) -> bool:
    return os.path.basename(sys.argv[0]) == "orch" or (
        sys.argv[0] == "-m" and before[-1:] == ["orchestrator"]
    )


def follow_parent() -> None:
    """In a Python that a job has started: use the job's snapshot, also for the script that is about to run."""
    command = list(getattr(sys, "orig_argv", ()))
    at = len(command) - len(sys.argv)
    if _is_orch_command(
        command[: at + 1]
    ):  # It works on the project as it is, wherever it is typed.
        del os.environ[SNAPSHOT_VARIABLE]
        return
    if active():
        return
    try:
        redirect = Redirect(os.environ[PROJECT_VARIABLE], os.environ[SNAPSHOT_VARIABLE])
    except (OSError, ValueError, LookupError, TypeError) as error:
        if command[at : at + 1] == ["orchestrator.worker"]:
            return  # It records the failure.
        sys.stderr.write(
            f"error: The job's code snapshot can't be read: {error}. Submit it again with --retry.\n"
        )
        os._exit(1)
    script = (
        redirect.copy_of(sys.argv[0])
        if at > 0 and command[at:] == sys.argv and sys.argv[0] != "-"
        else None
    )
    if script and os.path.isfile(script):
        os.execv(sys.executable, [sys.executable, *command[1:at], script, *sys.argv[1:]])
    redirect.install()
