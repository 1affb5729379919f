"""Making a process import from a snapshot whatever it would have imported from the project.

`sys.path` keeps naming the project. What changes is where Python looks when it is given such a
folder, so it doesn't matter who put it there or when: PYTHONPATH, an editable install, the working
directory, or the user's own code. In a job with a workspace (see `snapshot.workspace`), the
snapshot still decides what is imported, and the module is then loaded from its copy there.

Every Python that a job starts runs this file on its own, so it uses only the standard library.
"""

from __future__ import annotations

import json
import os
import site
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from types import ModuleType

TYPE_CHECKING = False  # `typing` is slow to import.
if TYPE_CHECKING:
    from typing import Any

SNAPSHOT_VARIABLE = "ORCH_JOB_SNAPSHOT"
PROJECT_VARIABLE = "ORCH_JOB_PROJECT"
WORKSPACE_VARIABLE = "ORCH_JOB_WORKSPACE"
RECORD = ".orch-snapshot.json"
APPENDED = ".orch-appended"
"""As in `snapshot.workspace`."""
FORMAT = 3
PACKAGE_FOLDERS = ("site-packages", "dist-packages", "__pypackages__")
_MARKS_OF_TOOLS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")


def _relative(path: str, folder: str) -> str | None:
    """The path from the folder, which is "" for the folder itself. None if it is outside."""
    if path == folder:
        return ""
    prefix = folder.rstrip("/") + "/"
    return path[len(prefix) :] if path.startswith(prefix) else None


def _is_within(path: str, folder: str) -> bool:
    return _relative(path, folder) is not None


def _prefixes(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[: number + 1]) for number in range(len(parts))]


def _is_installation(folder: str) -> bool:
    """Whether a folder holds an environment, installed packages, or what tools generate."""
    name = os.path.basename(folder)
    if name.startswith(".") or name in PACKAGE_FOLDERS:
        return True
    try:
        children = os.listdir(folder)
    except OSError:
        return False
    return any(child in _MARKS_OF_TOOLS or child.endswith(".dist-info") for child in children)


def _folders_in_pth_files(folder: str) -> list[str]:
    lines: list[str] = []
    with suppress(OSError):
        for name in sorted(os.listdir(folder)):
            if name.endswith(".pth"):
                with open(os.path.join(folder, name), errors="surrogateescape") as file:
                    lines += [line.rstrip() for line in file if line.startswith(("/", "."))]
    return [os.path.normpath(os.path.join(folder, line)) for line in lines]


class _EmptyFinder:
    """The finder of a folder that the project has and the snapshot hasn't."""

    def find_spec(self, name: str, target: ModuleType | None = None) -> None:
        return None


class Redirect:
    """Redirects imports from a project to its snapshot.

    It is a path hook for folders in the project, and a finder for files that other finders come
    up with there.
    """

    def __init__(self, root: str, snapshot: str) -> None:
        with open(os.path.join(snapshot, RECORD), "rb") as file:
            record = json.load(file)
        if record["format"] > FORMAT:
            raise ValueError("a later release of orch wrote it")
        self.root = root
        self.orch_snapshot = snapshot
        """Its unusual name is how `active` tells a redirect from other finders."""
        self.workspace: str | None = None
        """The root of the workspace, if there is one."""
        self.partial = bool(record["partial"])
        self.live = set(record["live"])
        """The paths that the snapshot says it didn't take. They come from the project."""
        store = os.path.dirname(os.path.dirname(snapshot))
        self._not_code = [os.path.join(store, "snapshots"), os.path.join(store, "xps")]
        self._real_folders: dict[str, str] = {}
        self._installations: dict[str, bool] = {}

    def _real(self, path: str) -> str:
        """`os.path.realpath`, with a cache of folders."""
        folder, name = os.path.split(path)
        if os.path.islink(path):
            return os.path.realpath(path)
        if folder not in self._real_folders:
            self._real_folders[folder] = os.path.realpath(folder)
        return os.path.join(self._real_folders[folder], name)

    def _is_left_out_installation(self, name: str) -> bool:
        if name not in self._installations:
            is_left_out = not os.path.exists(os.path.join(self.orch_snapshot, name))
            folder = os.path.join(self.root, name)
            self._installations[name] = is_left_out and _is_installation(folder)
        return self._installations[name]

    def _stays_live(self, name: str) -> bool:
        """Whether a path of the project that the snapshot lacks never was the project's code."""
        path = os.path.join(self.root, name)
        if self.partial or not _is_within(self._real(path), self.root):
            return True
        for folder in (sys.prefix, sys.base_prefix, os.environ.get("TMPDIR", "/tmp")):
            if _relative(folder, self.root) and _is_within(path, folder):
                return True
        return any(
            self._is_left_out_installation(prefix) or prefix in self.live
            for prefix in _prefixes(name)
        )

    def copy_of(self, path: str) -> str | None:
        """Where the snapshot has or would have this path. None if it is not the project's code."""
        path = os.path.abspath(path)
        if _is_within(path, self.orch_snapshot):  # Even a link to something in the project.
            return None
        path = self.original_of(path) or path
        if not _is_within(path, self.root):
            path = self._real(path)
        name = _relative(path, self.root)
        if name is None or any(_is_within(path, folder) for folder in self._not_code):
            return None
        copy = os.path.join(self.orch_snapshot, name).rstrip("/")
        return copy if os.path.lexists(copy) or not self._stays_live(name) else None

    def original_of(self, path: str) -> str | None:
        """Where the project has this path of the snapshot or the workspace. None for any other."""
        for folder in filter(None, (self.orch_snapshot, self.workspace)):
            name = _relative(path, folder)
            if name is not None:
                return os.path.join(self.root, name)
        return None

    def use_workspace(self, root: str) -> None:
        """Load modules from a workspace, and see to what this process appends and deletes there."""
        self.workspace = root
        noted: set[str] = set()

        def note_append(event: str, arguments: tuple[Any, ...]) -> None:
            if event != "open" or not arguments[2] & os.O_APPEND:
                return
            with suppress(OSError, TypeError, ValueError):  # It may be given a descriptor.
                name = _relative(os.path.realpath(os.fsdecode(arguments[0])), root)
                if name and name != APPENDED and name not in noted:
                    noted.add(name)
                    with open(os.path.join(root, APPENDED), "ab") as file:
                        file.write(os.fsencode(name) + b"\0")

        def allow_rmtree(event: str, arguments: tuple[Any, ...]) -> None:
            """`rmtree` refuses a link, so it gets an empty folder. The project's stays for now."""
            if event != "shutil.rmtree":
                return
            with suppress(OSError, TypeError, ValueError):
                path = os.path.abspath(os.fsdecode(arguments[0]))
                original = os.path.normpath(os.path.join(self.root, os.path.relpath(path, root)))
                is_own_link = _is_within(path, os.path.dirname(root)) and os.path.isdir(path)
                if is_own_link and os.readlink(path) == original and not os.path.islink(original):
                    os.unlink(path)
                    os.mkdir(path)

        sys.addaudithook(note_append)
        sys.addaudithook(allow_rmtree)

    def in_workspace(self, path: str) -> str:
        """The workspace's copy of a file of the snapshot. Without one, the path itself."""
        name = _relative(path, self.orch_snapshot)
        if not (self.workspace and name):
            return path
        copy = os.path.join(self.workspace, name)
        is_copied = _is_within(os.path.realpath(copy), self.workspace) and os.path.exists(copy)
        return copy if is_copied else path

    def _from_workspace(self, spec: ModuleSpec | None) -> ModuleSpec | None:
        """The spec, changed to load a module's source from the workspace if that has it."""
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            copy = self.in_workspace(spec.origin)
            if copy != spec.origin:
                spec.origin = spec.loader.path = copy
                if spec.submodule_search_locations:
                    spec.submodule_search_locations = [os.path.dirname(copy)]
        return spec

    def _ordinary_finder(self, folder: str) -> Any:
        for hook in sys.path_hooks:
            if hook is not self:
                with suppress(ImportError):
                    return hook(folder)
        return None

    def __call__(self, folder: str) -> Any:
        """As a path hook: the finder of the snapshot's copy of a folder of the project."""
        copy = self.copy_of(folder)
        if copy and (finder := self._ordinary_finder(copy)):
            return finder
        if copy and os.path.isdir(folder):
            return _EmptyFinder()
        raise ImportError("not a folder of the project")

    def _live_spec(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """The module from the project itself, if it is one that the snapshot didn't take."""
        for entry in sys.path if path is None else path:
            folder = os.path.abspath(self.original_of(entry) or entry)
            finder = self._ordinary_finder(folder) if _is_within(folder, self.root) else None
            spec = finder.find_spec(name) if finder else None
            if spec is None:
                continue
            locations = [*(spec.submodule_search_locations or ()), spec.origin]
            if any(_relative(place, self.root) in self.live for place in locations if place):
                return spec
        return None

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """As a finder: what the later finders find, from the snapshot if it is the project's."""
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                break
        else:
            return self._live_spec(name, path) if self.live else None
        origin = spec.origin if spec.has_location else None
        copy = self.copy_of(origin) if origin else None
        if copy is None:
            return self._from_workspace(spec)
        if not os.path.exists(copy):
            message = f"No module named {name!r}: {origin} is not in the job's code snapshot"
            raise ModuleNotFoundError(message, name=name)
        return self._from_workspace(spec_from_file_location(name, copy))

    def _adopt_editable_installs(self) -> None:
        """Point editable installs at the snapshot: they give up on files that have since gone."""
        for name, module in list(sys.modules.items()):
            mapping = getattr(module, "MAPPING", None) if name.startswith("__editable__") else None
            if not isinstance(mapping, dict):
                continue
            for package, path in mapping.items():
                if copy := self.copy_of(path):
                    mapping[package] = copy
                elif copy := self.copy_of(f"{path}.py"):  # setuptools leaves out the suffix.
                    mapping[package] = copy.removesuffix(".py")
        for site_folder in (*site.getsitepackages(), site.USER_SITE):
            if not site_folder or site_folder not in sys.path:
                continue
            for folder in _folders_in_pth_files(site_folder):
                if folder not in sys.path and os.path.isdir(self.copy_of(folder) or ""):
                    sys.path.append(folder)

    def install(self) -> None:
        """Redirect this process's imports from here on."""
        sys.path_hooks.insert(0, self)
        sys.meta_path.insert(0, self)
        for folder in list(sys.path_importer_cache):
            if self.copy_of(folder):
                del sys.path_importer_cache[folder]
        self._adopt_editable_installs()


def active() -> Redirect | None:
    """This process's redirect, whichever copy of this file installed it."""
    finders: list[Any] = sys.meta_path
    for finder in finders:
        if "orch_snapshot" in getattr(finder, "__dict__", ()):
            return finder
    return None


def follow_parent() -> None:
    """In a Python that a job has started: use the job's snapshot, also for the script to run."""
    command = list(getattr(sys, "orig_argv", ()))
    start = len(command) - len(sys.argv)
    program = command[start : start + 1]  # With -m, the module's name.
    is_orch_module = sys.argv[0] == "-m" and program == ["orchestrator"]
    if is_orch_module or os.path.basename(sys.argv[0]) == "orch":
        del os.environ[SNAPSHOT_VARIABLE]  # `orch` works on the project as it is, even in a job.
        return
    if active():
        return
    try:
        redirect = Redirect(os.environ[PROJECT_VARIABLE], os.environ[SNAPSHOT_VARIABLE])
    except (OSError, ValueError, LookupError, TypeError) as error:
        if program == ["orchestrator.worker"]:
            return  # It records the failure.
        sys.stderr.write(
            f"error: The job's code snapshot can't be read: {error}. "
            "Submit it again with --retry.\n"
        )
        os._exit(1)
    if workspace := os.environ.get(WORKSPACE_VARIABLE):
        redirect.use_workspace(workspace)
    runs_a_script = start > 0 and command[start:] == sys.argv and sys.argv[0] != "-"
    copy = redirect.copy_of(sys.argv[0]) if runs_a_script else None
    script = redirect.in_workspace(copy) if copy else None
    if script and os.path.isfile(script) and script != os.path.abspath(sys.argv[0]):
        os.execv(sys.executable, [sys.executable, *command[1:start], script, *sys.argv[1:]])
    redirect.install()
