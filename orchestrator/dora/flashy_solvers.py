"""Making solvers on plain `flashy.BaseSolver` resume: on current torch, and after any kill.

The wrappers ask for the current run each time, since a module that imports one by name keeps it
after the run.
"""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import dora
import dora.utils
import flashy
import flashy.utils
import torch

from ..experiment.attempt import Attempt
from ..experiment.retries import note_epoch
from ..worker import fence, patches
from ..worker.context import current_run
from ..worker.dora_xp import FencedLink
from .cpu_ranks import wrapping_on_cpu
from .safe_loading import restoring

Function = Callable[..., Any]

_committing: ContextVar[Any] = ContextVar("committing", default=None)


@contextmanager
def _during(activity: ContextVar[Any], solver: Any) -> Iterator[None]:
    token = activity.set(solver)
    try:
        yield
    finally:
        activity.reset(token)


def _attempt_writing(path: Any) -> Attempt | None:
    """The running attempt, if the path is in its XP's folder."""
    run = current_run()
    if run and run.attempt and isinstance(path, str | os.PathLike):
        return run.attempt if fence.is_in_xp(run.attempt, path) else None
    return None


def _fenced_rename(write_and_rename: Function) -> Function:
    """Wrap `write_and_rename`, so that only the newest attempt replaces an XP's file."""

    @functools.wraps(write_and_rename)
    def wrapper(path: Any, mode: str = "wb", *args: Any, **kwargs: Any) -> Any:
        if attempt := _attempt_writing(path):
            return fence.replacing(attempt, path, mode)
        return write_and_rename(path, mode, *args, **kwargs)

    return wrapper


def _fenced_save(save: Function) -> Function:
    """Wrap `torch.save` likewise, for a `commit` that saves straight to a path."""

    @functools.wraps(save)
    def wrapper(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        attempt = _attempt_writing(f) if _committing.get() is not None else None
        if attempt is None or os.path.islink(f):
            return save(obj, f, *args, **kwargs)
        with fence.replacing(attempt, f) as file:
            return save(obj, file, *args, **kwargs)

    return wrapper


def _history_last(commit: Function) -> Function:
    """Wrap `commit` to write the history last, so that it has no epoch that no checkpoint has."""

    @functools.wraps(commit)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        link = self.xp.link
        if not isinstance(link, FencedLink):
            return commit(self, *args, **kwargs)
        with link.held_back(), _during(_committing, self):
            result = commit(self, *args, **kwargs)
        if link.attempt and dora.distrib.is_master():
            note_epoch(link.attempt, len(link.history))
        return result

    return wrapper


def _as_progress(method: Function) -> Function:
    """Wrap a method, so that each call of it tells the watchdog that the code doesn't hang."""

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        if run := current_run():
            run.progressed()
        return result

    return wrapper


def _mending_history(restore: Function) -> Function:
    """Wrap `restore` to complete a history whose last epoch only the checkpoint has."""

    @functools.wraps(restore)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_outermost = restoring.get() is not self
        with _during(restoring, self):
            result = restore(self, *args, **kwargs)
        link = self.xp.link
        has_history = isinstance(link, FencedLink) and link.history
        if is_outermost and has_history and dora.distrib.is_master():
            link.mend_file()
        return result

    return wrapper


def guard_solvers(stack: ExitStack) -> None:
    """Wrap flashy and torch until the stack closes.

    A solver's class is wrapped when it is first built, so that its overrides are too.
    """
    flashys_init = flashy.BaseSolver.__init__
    guarded_classes = set()

    @functools.wraps(flashys_init)
    def guarding_init(self: Any, *args: Any, **kwargs: Any) -> None:
        cls = type(self)
        is_orchs = any(base.__module__ == "orchestrator.training.solver" for base in cls.__mro__)
        if cls not in guarded_classes and not is_orchs:
            guarded_classes.add(cls)
            patches.replace(stack, cls, "commit", _as_progress(_history_last(cls.commit)))
            patches.replace(stack, cls, "restore", _as_progress(_mending_history(cls.restore)))
            patches.replace(stack, cls, "run_stage", _as_progress(cls.run_stage))
        flashys_init(self, *args, **kwargs)

    patches.replace(stack, flashy.BaseSolver, "__init__", guarding_init)
    bar = flashy.logging.LogProgressBar
    patches.replace(stack, bar, "__next__", _as_progress(bar.__next__))
    patches.wrap_everywhere(stack, flashy.distrib, "wrap", wrapping_on_cpu)
    patches.wrap_everywhere(stack, torch, "save", _fenced_save)
    for module in (flashy.utils, dora.utils):
        patches.wrap_everywhere(stack, module, "write_and_rename", _fenced_rename)
