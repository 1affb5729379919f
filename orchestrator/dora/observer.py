"""Watching the project's code as it runs in the launcher, to learn what its answers depend on.

Files, folders, variables and imports become `Dependencies`. What can't be asked again, such as the
clock or another program, is a `doubt`, and then nothing is remembered. `calls.py` looks for the
doubts that only a profiler can see.
"""

import functools
import os
import stat
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from importlib.machinery import SourceFileLoader
from types import FrameType, ModuleType
from typing import Any

from ..config.hydra_loader import ConfigLoaderImpl
from ..config.nodes import wrapping_resolvers
from ..worker import patches
from ..worker.redirect import PACKAGE_FOLDERS
from .calls import CallInspector
from .dependencies import METADATA, OF_SESSION, Dependencies

_PYTHON = f"{sysconfig.get_path('stdlib')}/"
_ORCH = f"{os.path.dirname(os.path.dirname(__file__))}/"
_SYSTEM = ("/proc/", "/sys/", "/dev/")
_UNREPEATABLE_EVENTS = (
    *("subprocess.", "os.system", "os.exec", "os.spawn", "os.posix_spawn", "os.fork"),
    *("socket.connect", "socket.send", "sqlite3.", "ctypes.dlopen", "_thread.start"),
    *("builtins.input", "shutil.", "os.remove", "os.rename", "os.rmdir", "os.link", "os.symlink"),
)
"""Python's audit events for what has an effect, or gives an answer from elsewhere."""
_READ_A_LIST = (
    *("__getitem__", "__iter__", "__reversed__", "__len__", "__contains__", "__eq__", "__add__"),
    *("__repr__", "index", "count", "copy"),
)
_ASK_ONLY_THE_KIND = {
    *("exists", "lexists", "isfile", "isdir", "islink", "is_file", "is_dir", "is_symlink"),
    *("realpath", "_joinrealpath", "resolve", "_lexists", "_isdir"),
}
"""The functions that call `os.stat` and look at neither size nor time."""


class Depth(Enum):
    """How closely code is watched. Following each call makes it several times slower."""

    CALLS = auto()
    """The project's code, and whatever that calls."""
    READS = auto()
    """Composing, which depends on nothing but what it reads and on resolvers."""
    LIBRARY = auto()
    """The import of an installed package, which may do as it likes with the machine."""


def _caller(frame: FrameType | None, *passed_over: str) -> tuple[str, str]:
    """The module and the function of the first frame that isn't of these modules."""
    while frame and frame.f_globals.get("__name__") in passed_over:
        frame = frame.f_back
    return (str(frame.f_globals.get("__name__")), frame.f_code.co_name) if frame else ("", "")


class Observer:
    """Adds to `dependencies` while `watching`.

    Args:
        dependencies: Gets the questions.
        package: The folder of the project's package, which is no library even if it is installed.
    """

    def __init__(self, dependencies: Dependencies, package: str) -> None:
        self._dependencies = dependencies
        self._package = f"{package}/"
        self._doubt: str | None = None
        self._depth: Depth | None = None
        self._thread: int | None = None
        self._temporary: tuple[str, ...] = ()
        """What libraries have made for themselves as they were imported."""
        self.calls = CallInspector(self.is_library)
        if sys.getprofile():
            self._doubt = "a profiler is running"
        for file in self._module_files():
            if not self.is_library(file):
                self._doubt = f"{file} was imported before"
        if not self._doubt:
            self.note_modules()
            sys.addaudithook(self._on_event)  # It can't be removed, and is idle between watches.

    @property
    def doubt(self) -> str | None:
        """Why the same dependencies may not give the same answers again."""
        return self._doubt or self.calls.doubt

    def is_library(self, path: str) -> bool:
        if path.startswith(self._package):
            return False
        is_installed = any(f"/{folder}/" in f"{path}/" for folder in PACKAGE_FOLDERS)
        return is_installed or f"{path}/".startswith((_PYTHON, _ORCH, "<frozen "))

    def _module_files(self) -> Iterator[str]:
        for name, _, its_globals in patches.loaded_modules():
            file = its_globals.get("__file__")
            if isinstance(file, str) and os.path.isabs(file) and not name.endswith("_main__"):
                yield file

    def note_modules(self) -> None:
        """Depend on every loaded module, also on those that are compiled or came before."""
        for file in self._module_files():
            self._note_file(file)

    @contextmanager
    def watching(self, depth: Depth = Depth.CALLS) -> Iterator[None]:
        """Watch what this thread does in the block, unless there is a doubt already."""
        with ExitStack() as stack:
            if self._thread is None and not self.doubt:
                self._install(stack)
            if self._thread == threading.get_ident():
                stack.enter_context(self._at(depth))
            yield

    @contextmanager
    def _at(self, depth: Depth | None) -> Iterator[None]:
        before, profiler = self._depth, sys.getprofile()
        self._depth = depth
        sys.setprofile(self.calls.on_event if depth is Depth.CALLS and not self.doubt else None)
        try:
            yield
        finally:
            self._depth = before
            sys.setprofile(profiler)

    @property
    def _is_watching(self) -> bool:
        return self._depth is not None and self._thread == threading.get_ident()

    def _called_at(self, depth: Depth, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not self._is_watching:
                return function(*args, **kwargs)
            with self._at(depth):
                return function(*args, **kwargs)

        return wrapper

    def _telling(
        self, function: Callable[..., Any], note: Callable[..., None]
    ) -> Callable[..., Any]:
        """Wrap a function, so that `note` first gets the caller's frame and the arguments."""

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._is_watching:
                note(sys._getframe(1), *args, **kwargs)
            return function(*args, **kwargs)

        return wrapper

    def _install(self, stack: ExitStack) -> None:
        """Hook into what Python has no audit event for."""
        self._thread = threading.get_ident()
        stack.callback(setattr, self, "_thread", None)
        environ = type(os.environ)
        for owner, name, note in (
            (os, "stat", self._on_stat),
            (os, "lstat", self._on_stat),
            (os, "access", self._on_look),
            (os, "readlink", self._on_look),
            (environ, "__getitem__", self._on_variable),
            (environ, "__iter__", self._on_variable),
        ):
            patches.replace(stack, owner, name, self._telling(getattr(owner, name), note))
        methods = {name: self._telling(getattr(list, name), self._on_argv) for name in _READ_A_LIST}
        patches.replace(stack, sys, "argv", type("Arguments", (list,), methods)(sys.argv))
        loading = self._watched_loading(SourceFileLoader.exec_module)
        patches.replace(stack, SourceFileLoader, "exec_module", loading)
        composing = self._called_at(Depth.READS, ConfigLoaderImpl.load_configuration)
        patches.replace(stack, ConfigLoaderImpl, "load_configuration", composing)
        stack.enter_context(wrapping_resolvers(self._watched_resolver))
        sys.meta_path.insert(0, self)
        stack.callback(sys.meta_path.remove, self)

    def _add(self, method: str, subject: str = "") -> Any:
        with self._at(None):  # To answer is to read, too.
            return self._dependencies.add(method, subject)

    def _suspect(self, doubt: str) -> None:
        if self._depth is not Depth.LIBRARY:
            self._doubt = self._doubt or doubt

    def _path(self, given: Any) -> str | None:
        """The absolute path, or None for one that no answer depends on."""
        if not isinstance(given, str | bytes | os.PathLike):
            return None  # It is open already.
        path = os.path.join(os.getcwd(), os.fsdecode(given))
        if "/__pycache__" in path or path == os.devnull or path.startswith(self._temporary):
            return None
        if path.startswith(_SYSTEM) and not path.startswith("/dev/shm"):
            self._suspect(f"it reads {path}")
            return None
        return path

    def _note_file(self, given: Any) -> None:
        path = self._path(given)
        if path and not self.is_library(path):
            if self._add("content", path) in (stat.S_IFIFO, stat.S_IFCHR):
                self._suspect(f"it reads from {path}")
        elif path and (not path.startswith(_PYTHON) or "-packages/" in path):
            self._add("stamp", path)

    # The hooks.

    def _watched_resolver(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """orch's composer signs and stores `${now:...}` as it is written."""
        return function if name == "now" else self._called_at(Depth.CALLS, function)

    def _watched_loading(self, exec_module: Callable[..., None]) -> Callable[..., None]:
        def wrapper(loader: SourceFileLoader, module: ModuleType) -> None:
            if not self._is_watching:
                return exec_module(loader, module)
            self._note_file(loader.path)
            is_library = self.is_library(loader.path) or loader.path.startswith(self._temporary)
            with self._at(Depth.LIBRARY if is_library else Depth.CALLS):
                exec_module(loader, module)
                self.calls.note_import(module)
            return None

        return wrapper

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> None:
        """As a finder that finds nothing: depend on the places where a module is looked for."""
        if not self._is_watching:
            return
        for folder in filter(None, map(self._path, sys.path if path is None else path)):
            if not self.is_library(folder):
                self._add("module", f"{folder.rstrip('/')}/{name.rpartition('.')[2]}")
                self._add("module", f"{folder.rstrip('/')}/__init__")
            elif path is None:
                self._add("stamp", folder)  # It changes with each package that is installed.

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._depth is None or event in ("builtins.id", "sys._getframe", "object.__getattr__"):
            return
        if not self._is_watching:
            return
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            if path := self._path(arguments[0]):
                self._suspect(f"it writes {path}")
        elif event == "open":
            self._note_file(arguments[0])
        elif event in ("os.listdir", "os.scandir"):
            self._on_listing(sys._getframe(1), "." if arguments[0] is None else arguments[0])
        elif event == "os.mkdir":
            self._on_look(None, arguments[0])
        elif event.startswith("tempfile.") and self._depth is Depth.LIBRARY:
            self._temporary += (os.fsdecode(arguments[0]),)
        elif event.startswith(_UNREPEATABLE_EVENTS) and "/__pycache__/" not in str(arguments[:1]):
            self._suspect(f"it calls {event}")

    def _on_listing(self, frame: FrameType, given: Any) -> None:
        module, _ = _caller(frame)
        path = self._path(given)
        if path is None or "_bootstrap" in module or "_frozen" in module:  # `find_spec` has those.
            return
        if self.is_library(path):
            self._add("stamp", path)
        elif module.startswith("importlib") and "metadata" in module:
            self._add("module", f"{path.rstrip('/')}/{METADATA}")
        else:
            self._add("listing", path)

    def _on_look(self, frame: FrameType | None, path: Any, *args: Any, **kwargs: Any) -> None:
        path = self._path(path)
        if path and not self.is_library(path):
            self._add("kind", path)

    def _on_stat(self, frame: FrameType, path: Any, *args: Any, **kwargs: Any) -> None:
        is_paths_own = frame.f_code.co_name in ("stat", "lstat") and frame.f_back
        module, function = _caller(frame.f_back if is_paths_own else frame)
        if kwargs.get("dir_fd") is not None:
            self._suspect("it looks at a file through its open folder")
        elif not module.startswith(("importlib", "linecache")):
            self._on_look(frame, path)
            path = self._path(path)
            if path and function not in _ASK_ONLY_THE_KIND and not self.is_library(path):
                self._add("stamp", path)

    def _on_argv(self, frame: FrameType, argv: Any, *index: Any) -> None:
        if self._depth is Depth.CALLS and index != (0,):  # argparse takes the program's name.
            self._add("arguments")

    def _on_variable(self, frame: FrameType, environ: Any, name: Any = None) -> None:
        module, _ = _caller(frame, "os", "collections.abc", "_collections_abc")
        if module.startswith("orchestrator.secrets"):  # It goes through them all.
            return
        if name is None:
            self._add("variables")
        elif isinstance(name, str | bytes):
            name = os.fsdecode(name)
            if not (self._depth is Depth.LIBRARY and OF_SESSION.match(name)):
                self._add("variable", name)
