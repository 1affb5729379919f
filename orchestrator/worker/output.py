"""Each rank's output goes to its own log."""

import faulthandler
import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from ..secrets.secrecy import mask_pattern, masks
from ..text import without_colours
from .log_filter import Sieve
from .masking import masked_logging, sieved, sieved_redirections


class _Tee(io.TextIOBase):
    """Writes to both, and otherwise passes for the first, so that a debugger still finds its terminal."""

    def __init__(self, shown: TextIO, log: TextIO) -> None:
        self._shown, self._log, self._sieve = shown, log, Sieve(masks(), mask_pattern())

    def write(self, text: str) -> int:
        self._pass_on(self._sieve.feed(text))
        return len(text)

    def finish(self) -> None:
        self._pass_on(self._sieve.feed("", is_last=True))

    def _pass_on(self, text: str) -> None:
        with suppress(
            OSError, ValueError
        ):  # A closed terminal or pipe must not stop the save that follows.
            self._shown.write(text)
            self._shown.flush()
        with suppress(OSError, ValueError):
            self._log.write(text)
            self._log.flush()

    def fileno(self) -> int:
        return self._shown.fileno()

    def isatty(self) -> bool:
        return self._shown.isatty()

    def __getattribute__(self, name: str) -> Any:
        if name in ("encoding", "errors", "buffer", "reconfigure"):
            return getattr(self._shown, name)
        return super().__getattribute__(name)


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return without_colours(super().format(record))  # flashy's summaries come in bold.


class _OwnHandler(logging.StreamHandler):
    pass


class _OwnLevel(int):
    """Tells the level that orch gave the root logger from an equal one that the user's code has set."""

    replaced: int


@contextmanager
def _logging_to_stderr(level: str) -> Iterator[None]:
    handler = _OwnHandler(sys.stderr)
    handler.setFormatter(_Plain("[%(asctime)s %(levelname)s] %(message)s", "%m-%d %H:%M:%S"))
    root = logging.getLogger()
    own = _OwnLevel(logging.getLevelNamesMapping().get(level.upper(), logging.INFO))
    own.replaced = root.level
    root.addHandler(handler)
    root.setLevel(own)
    try:
        yield
    finally:
        root.removeHandler(handler)
        root.setLevel(own.replaced)


@contextmanager
def noting_basic_configs() -> Iterator[list[dict[str, Any]]]:
    """Gives the arguments of the calls of `logging.basicConfig` that did nothing because orch has a handler."""
    calls: list[dict[str, Any]] = []
    configure = logging.basicConfig

    def note(**options: Any) -> None:
        configure(**options)
        if [type(handler) for handler in logging.getLogger().handlers] == [_OwnHandler]:
            calls.append(options)

    logging.basicConfig = note
    try:
        yield calls
    finally:
        logging.basicConfig = configure


def revive_own_loggers() -> None:
    """Undo a project's `disable_existing_loggers`, so that the log still says why a job ended."""
    for name, logger in list(logging.getLogger().manager.loggerDict.items()):
        if name.startswith(f"{__package__}.") and isinstance(logger, logging.Logger):
            logger.disabled = False


@contextmanager
def project_logging(basic_configs: list[dict[str, Any]]) -> Iterator[None]:
    """Leave the root logger to the user's code, as Dora does. Only the worker's own messages keep orch's handler."""
    root, worker = logging.getLogger(), logging.getLogger(__package__)
    handlers, level = list(root.handlers), root.level
    with ExitStack() as stack:
        for handler in handlers:
            if isinstance(handler, _OwnHandler):
                root.removeHandler(handler)
                worker.addHandler(handler)
                stack.callback(worker.removeHandler, handler)
            elif isinstance(
                handler, logging.StreamHandler
            ):  # `orch run` imports the project before it captures.
                for tee in (sys.stdout, sys.stderr):
                    if isinstance(tee, _Tee) and handler.stream is tee._shown:
                        stack.callback(handler.setStream, handler.setStream(tee))
        if worker.handlers:
            worker.setLevel(logging.INFO)
            worker.propagate = False
        if isinstance(level, _OwnLevel):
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
            revive_own_loggers()


@contextmanager
def capture(path: Path, level: str, shown: bool, own_process: bool) -> Iterator[None]:
    """Log to `path`, and to the terminal too if `shown`. `own_process`: nothing else runs here afterwards."""
    with ExitStack() as stack:
        log = stack.enter_context(open(path, "a", encoding="utf-8", errors="backslashreplace"))
        if own_process:
            faulthandler.enable(os.dup(log.fileno()))  # It prints no values, so it needs no sieve.
        if own_process or not shown:
            pipe = stack.enter_context(sieved(log.fileno(), lasting=True))
            # At this level, so that what C code and child processes print is kept too.
            for descriptor in (2,) if shown else (1, 2):
                os.dup2(pipe, descriptor)
        if shown:
            stack.enter_context(sieved_redirections((1,) if own_process else (1, 2)))
            # Under torchrun, standard error is torchrun's log and only standard output reaches the terminal.
            out: Any = _Tee(sys.stdout, log)
            err: Any = _Tee(sys.stdout if own_process else sys.stderr, log)
            for tee, redirect in ((out, redirect_stdout), (err, redirect_stderr)):
                stack.callback(tee.finish)
                stack.enter_context(redirect(tee))
        with masked_logging(), _logging_to_stderr(level):
            yield
