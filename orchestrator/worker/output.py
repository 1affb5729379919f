"""A rank's log: its standard streams, and Python's `logging`."""

import faulthandler
import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from ..secrets import mask_pattern, masks
from ..text import without_colours
from .log_filter import LogFilter
from .masking import filtered, filtered_redirections, masked_logging


class _Tee(io.TextIOBase):
    """Writes to a stream and to the log. It passes for the stream, so debuggers find a terminal."""

    def __init__(self, shown: TextIO, log: TextIO) -> None:
        self.shown = shown
        self._log = log
        self._filter = LogFilter(masks(), mask_pattern())

    def write(self, text: str) -> int:
        self._pass_on(self._filter.feed(text))
        return len(text)

    def finish(self) -> None:
        self._pass_on(self._filter.feed("", is_last=True))

    def _pass_on(self, text: str) -> None:
        for stream in (self.shown, self._log):
            # A closed terminal or pipe must not stop the save that follows.
            with suppress(OSError, ValueError):
                stream.write(text)
                stream.flush()

    def __getattribute__(self, name: str) -> Any:
        if name in ("fileno", "isatty", "encoding", "errors", "buffer", "reconfigure"):
            return getattr(self.shown, name)
        return super().__getattribute__(name)


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return without_colours(super().format(record))  # flashy's summaries come in bold.


class _OrchHandler(logging.StreamHandler):
    """The handler that orch gives the root logger, told from the user's by its class."""


class _OrchLevel(int):
    """The level that orch gives the root logger, told from an equal one that the user has set."""

    replaced: int


@contextmanager
def _logging_to_stderr(level_name: str) -> Iterator[None]:
    handler = _OrchHandler(sys.stderr)
    formatter = _PlainFormatter("[%(asctime)s %(levelname)s] %(message)s", "%m-%d %H:%M:%S")
    handler.setFormatter(formatter)
    root = logging.getLogger()
    level = _OrchLevel(logging.getLevelNamesMapping().get(level_name.upper(), logging.INFO))
    level.replaced = root.level
    root.addHandler(handler)
    root.setLevel(level)
    try:
        yield
    finally:
        root.removeHandler(handler)
        root.setLevel(level.replaced)


@contextmanager
def noting_basic_configs() -> Iterator[list[dict[str, Any]]]:
    """Collect the arguments of the calls of `logging.basicConfig` that orch's handler voids."""
    calls: list[dict[str, Any]] = []
    basic_config = logging.basicConfig

    def note(**options: Any) -> None:
        basic_config(**options)
        if [type(handler) for handler in logging.getLogger().handlers] == [_OrchHandler]:
            calls.append(options)

    logging.basicConfig = note
    try:
        yield calls
    finally:
        logging.basicConfig = basic_config


def enable_worker_loggers() -> None:
    """Undo a project's `disable_existing_loggers`, so that the log still says why a job ended."""
    for name, logger in list(logging.getLogger().manager.loggerDict.items()):
        if name.startswith(f"{__package__}.") and isinstance(logger, logging.Logger):
            logger.disabled = False


def _point_at_tee(stack: ExitStack, handler: logging.StreamHandler) -> None:
    """Have a handler write to the log too. `orch run` imports the project before it captures."""
    for tee in (sys.stdout, sys.stderr):
        if isinstance(tee, _Tee) and handler.stream is tee.shown:
            stack.callback(handler.setStream, handler.setStream(tee))


@contextmanager
def project_logging(basic_configs: list[dict[str, Any]]) -> Iterator[None]:
    """Leave the root logger to the user's code. Only the worker's messages keep orch's handler."""
    root, worker = logging.getLogger(), logging.getLogger(__package__)
    handlers, level = list(root.handlers), root.level
    with ExitStack() as stack:
        for handler in handlers:
            if isinstance(handler, _OrchHandler):
                root.removeHandler(handler)
                worker.addHandler(handler)
                stack.callback(worker.removeHandler, handler)
            elif isinstance(handler, logging.StreamHandler):
                _point_at_tee(stack, handler)
        if worker.handlers:
            worker.setLevel(logging.INFO)
            worker.propagate = False
        if isinstance(level, _OrchLevel):
            root.setLevel(level.replaced)
        for options in basic_configs:
            logging.basicConfig(**options)
        try:
            yield
        finally:
            for handler in set(root.handlers) - set(handlers):
                with suppress(OSError, ValueError):
                    handler.close()
            root.handlers[:] = handlers
            root.setLevel(level)
            worker.setLevel(logging.NOTSET)
            worker.propagate = True
            enable_worker_loggers()


@contextmanager
def capture(path: Path, level: str, shown: bool, own_process: bool) -> Iterator[None]:
    """Send all output of the block to a rank's log.

    Args:
        path: The log.
        level: The name of the root logger's level.
        shown: The output goes to the terminal too.
        own_process: Nothing else runs in this process afterwards.
    """
    with ExitStack() as stack:
        log = stack.enter_context(open(path, "a", encoding="utf-8", errors="backslashreplace"))
        if own_process:
            faulthandler.enable(os.dup(log.fileno()))  # It prints no values, so needs no filter.
        if own_process or not shown:
            pipe = stack.enter_context(filtered(log.fileno(), lasting=True))
            # At this level, so that what C code and child processes print is kept too.
            os.dup2(pipe, 2)
            if not shown:
                os.dup2(pipe, 1)
        if shown:
            stack.enter_context(filtered_redirections((1,) if own_process else (1, 2)))
            # Under torchrun, only standard output reaches the terminal.
            out: Any = _Tee(sys.stdout, log)
            err: Any = _Tee(sys.stdout if own_process else sys.stderr, log)
            for tee, redirect in ((out, redirect_stdout), (err, redirect_stderr)):
                stack.callback(tee.finish)
                stack.enter_context(redirect(tee))
        with masked_logging(), _logging_to_stderr(level):
            yield
