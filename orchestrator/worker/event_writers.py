"""The TensorBoard writers that the user's code makes in the worker's own process."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from . import patches

_WRITER_MODULES = ("tensorboard.summary.writer.event_file_writer", "tensorboardX.event_file_writer")


def _after_init(stack: ExitStack, module: str, name: str, action: Callable[[Any], None]) -> None:
    """Pass each new object of a class to `action`, if and when its module is imported."""

    def patch() -> None:
        kind = getattr(sys.modules[module], name)
        original = kind.__init__

        @functools.wraps(original)
        def init(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            action(self)

        patches.replace(stack, kind, "__init__", init)

    patches.when_imported(stack, module, patch)


def note_writers(stack: ExitStack, note: Callable[[Any], None]) -> None:
    """Tell of each writer. One that is never closed holds its last events until Python exits."""
    for module in _WRITER_MODULES:
        _after_init(stack, module, "EventFileWriter", note)


def note_flashy_folders(stack: ExitStack, note: Callable[[Path], None]) -> None:
    """Tell where each of flashy's loggers writes its copy of the history."""
    module = "flashy.loggers.tensorboard"
    _after_init(stack, module, "TensorboardLogger", lambda logger: note(Path(logger.save_dir)))


def call_each(writers: list[Any], method: str) -> None:
    """Flush or close the writers."""
    for writer in writers:
        with suppress(Exception):  # It is closed already, or its thread has failed.
            getattr(writer, method)()
