"""Telling that code has started over: to resume, it has to look at something that it had saved."""

import functools
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Any

from ..experiment import files
from ..experiment.attempt import Attempt
from ..experiment.xp import XP
from . import patches

_READ_UNSEEN = ("safetensors", "h5py", "tensorstore", "tensorflow", "xgboost", "lightgbm")
"""Packages whose compiled code opens checkpoints, which Python doesn't notice."""
_READ_FOR_THEMSELVES = ("importlib", "_frozen_importlib", "linecache", "logging", "orchestrator")
_NO_STATE = (".py", ".pyc", ".log")
_SYSTEM = ("/proc/", "/sys/")
_ASKS_ELSEWHERE = ("socket.connect", "sqlite3.connect", "subprocess.Popen", "os.system", "os.fork")
_EVENTS = frozenset({"open", "os.listdir", "os.scandir", *_ASKS_ELSEWHERE})


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_for_users_code(frame: FrameType | None) -> bool:
    """Whether a call comes from the user's code or a library, be it through Python's modules."""
    for caller in _callers(frame):
        package = _module_of(caller).partition(".")[0]
        if package in _READ_FOR_THEMSELVES:
            return False
        if package not in sys.stdlib_module_names:
            break
    return True


def _may_fetch_state(frame: FrameType | None) -> bool:
    """Whether a server or a process is asked, other than by a loader or a library's import."""
    for caller in _callers(frame):
        if _module_of(caller).startswith("torch.utils.data."):
            return False
        is_imported = caller.f_back is not None and "importlib" in _module_of(caller.f_back)
        if is_imported and "-packages/" in caller.f_code.co_filename:
            return False
        if _module_of(caller).startswith("orchestrator.worker."):  # It has called the user's code.
            break
    return _is_for_users_code(frame)


class ResumeWatch:
    """Watches this process, from now until `close`, for any way of learning of earlier attempts."""

    def __init__(self, attempt: Attempt) -> None:
        self._since = XP(attempt.xp_folder).attempts()[0].spec.created
        self._xp_folder = f"{attempt.xp_folder}/"
        self._snapshots = f"{attempt.xp_folder.parents[1]}/snapshots/"
        self._has_looked = False
        self._is_open = True
        self._stat = os.stat
        self._patches = ExitStack()
        patches.replace(self._patches, os, "stat", self._noting(os.stat))
        sys.addaudithook(self._on_event)

    def close(self) -> bool:
        """Stop watching, and return whether the code has surely started over."""
        self._is_open = False
        self._patches.close()
        return not self._has_looked and sys.modules.keys().isdisjoint(_READ_UNSEEN)

    def _noting(self, os_stat: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `os.stat`, by which code asks whether a file exists. It has no audit event."""

        @functools.wraps(os_stat)
        def wrapper(path: Any, **options: Any) -> Any:
            self._note(sys._getframe().f_back, path, stat.S_IFREG)
            return os_stat(path, **options)

        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if os_stat in able:
                able.add(wrapper)
        return wrapper

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        frame = sys._getframe().f_back if self._is_open and event in _EVENTS else None
        if frame is None:
            return
        # A process that `multiprocessing` spawns shows only by the pipe that is opened to it.
        if event in _ASKS_ELSEWHERE or _module_of(frame).startswith("multiprocessing.popen"):
            self._has_looked |= _may_fetch_state(frame)
        elif event != "open":
            self._note(frame, arguments[0] or ".", stat.S_IFDIR)
        elif not arguments[2] & os.O_WRONLY:
            self._note(frame, arguments[0], stat.S_IFREG)

    def _note(self, frame: FrameType | None, given: Any, kind: int) -> None:
        if self._is_open and not self._has_looked and _is_for_users_code(frame):
            with suppress(OSError, TypeError, ValueError):
                self._has_looked |= self._may_be_saved(os.path.abspath(os.fsdecode(given)), kind)

    def _may_be_saved(self, path: str, kind: int) -> bool:
        """Whether a path is in the XP's folder, or has been written since the XP began."""
        if path.endswith(_NO_STATE) or path.startswith((*_SYSTEM, self._snapshots)):
            return False
        status = self._stat(path)
        is_xps = path.startswith(self._xp_folder) and f"/{files.WORKSPACE}/" not in path
        return stat.S_IFMT(status.st_mode) == kind and (is_xps or status.st_mtime >= self._since)
