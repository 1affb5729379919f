"""Finding, among the calls that the project's code makes, those whose answer may change by itself.

The clock and random numbers are compiled functions, which only a profiler sees being called.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FrameType, ModuleType
from typing import Any

from ..worker import patches

MAX_EVENTS = 3_000_000
"""Following more calls would cost seconds."""
_OF_THE_CLOCK = {"now", "utcnow", "today"}
_OF_CHANCE = {
    *("random", "getrandbits", "urandom", "getrandom", "generate_time_safe"),
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "normal", "multinomial"),
    *("bernoulli", "poisson", "random_", "uniform_", "normal_"),
}
_OF_THE_MACHINE = {"getpid", "getppid", "times", "fstat", "statvfs", "getloadavg"}
_VARYING = _OF_THE_CLOCK | _OF_CHANCE | _OF_THE_MACHINE
_KEEP_IT_TO_THEMSELVES = ("logging", "warnings", "threading", "retrying", "hydra.core.plugins")
"""Modules that read the clock, but whose callers get nothing that depends on it."""
_WRAPPED_BY_OBSERVER = {"stat", "lstat", "access", "readlink"}
_MAY_LOOK_DIRECTLY = (f"{__package__}.observer", "importlib", "_frozen_importlib", "zipimport")
_READ_THROUGH_PYTHON = {"torch", "numpy", "yaml", "wrapt", *sys.stdlib_module_names}
"""Packages with compiled parts that open no file by themselves."""


def _package_of(value: Any) -> str:
    with suppress(Exception):  # Any object may be asked.
        name = vars(value)["__name__"] if isinstance(value, ModuleType) else value.__module__
        return name.partition(".")[0]
    return ""


def _numpy_state() -> Any:
    with suppress(Exception):
        _, keys, *position = sys.modules["numpy.random"].get_state()
        return keys.tobytes(), position
    return None


class CallInspector:
    """A profiler's callback, with what it has found.

    Args:
        is_library: Tells whether a file is of an installed package.
    """

    def __init__(self, is_library: Callable[[str], bool]) -> None:
        self.doubt: str | None = None
        self.is_importing = False
        """The module of `main` is being imported, which may print, and names all its libraries."""
        self._is_library = is_library
        self._events = 0
        self._seen: dict[int, CodeType] = {}
        self._called_packages: set[str] = set()
        self._own_code: list[tuple[CodeType, dict[str, Any]]] = []
        self._numpy_state = _numpy_state()

    def note_import(self, module: ModuleType) -> None:
        if vars(module).get("__name__") == "numpy.random":
            self._numpy_state = _numpy_state()

    def on_event(self, frame: FrameType, event: str, function: Any) -> None:
        self._events += 1
        if event == "c_call":
            self._inspect_builtin(frame, function)
        elif event == "call" and id(frame.f_code) not in self._seen:
            self._inspect_code(frame)
        if self._events > MAX_EVENTS:
            self.doubt = self.doubt or "it runs too much code to follow"
        if self.doubt:
            sys.setprofile(None)

    def _inspect_builtin(self, frame: FrameType, function: Any) -> None:
        name, owner = function.__name__, getattr(function, "__self__", None)
        if name in ("hash", "id"):  # They differ from process to process.
            varies = not frame.f_code.co_filename.startswith("<")
            varies = varies and not self._is_library(frame.f_code.co_filename)
        elif name == "print" or (name == "write" and owner in (sys.stdout, sys.stderr)):
            varies = not self.is_importing  # What it says would be missing the next time.
        elif name in _WRAPPED_BY_OBSERVER and owner is sys.modules["posix"]:
            # A module that took the function before it was wrapped, as `glob` does in Python 3.13.
            caller = str(frame.f_globals.get("__name__"))
            varies = not caller.startswith(_MAY_LOOK_DIRECTLY)
        else:
            is_entry = name == "stat" and type(owner) is os.DirEntry
            varies = name in _VARYING or owner is sys.modules["time"] or is_entry
        if varies and not str(frame.f_globals.get("__name__")).startswith(_KEEP_IT_TO_THEMSELVES):
            self.doubt = f"{frame.f_code.co_filename}, line {frame.f_lineno}, calls {name}()"

    def _inspect_code(self, frame: FrameType) -> None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if module.startswith("logging") and code.co_name == "emit":
            if not self.is_importing:
                self.doubt = "it logs"
            return
        if self._is_library(code.co_filename):
            self._seen[id(code)] = code
            self._called_packages.add(module.partition(".")[0])
        elif not self.is_importing:
            self._seen[id(code)] = code
            self._own_code.append((code, frame.f_globals))
            if "stdin" in code.co_names:
                self.doubt = f"{code.co_filename} may read its input"

    def _used_packages(self) -> Iterator[str]:
        """Those that were called, and those that the code names: no profiler sees into Cython."""
        yield from self._called_packages
        for code, its_globals in self._own_code:
            yield from (_package_of(its_globals.get(name)) for name in code.co_names)

    def conclude(self) -> None:
        """Look for the doubts that show only afterwards."""
        if _numpy_state() != self._numpy_state:
            self.doubt = self.doubt or "it uses NumPy's random numbers"
        used = set(self._used_packages()) - _READ_THROUGH_PYTHON
        for name, _, its_globals in patches.loaded_modules():
            package = name.partition(".")[0]
            if package in used and str(its_globals.get("__file__")).endswith(".so"):
                self.doubt = self.doubt or f"it uses {package}, whose compiled code may read files"
