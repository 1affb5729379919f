"""Keeping secrets out of what a rank writes. Without secrets, nothing here changes anything."""

import atexit
import json
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ..secrets import mask_pattern, masks
from ..text import masked
from . import log_filter, patches
from .signals import blocking

DRAIN_SECONDS = 5.0

_controls: dict[socket.socket, int] = {}
"""The socket to each filter process, and the id of the process that started it."""


def _start_filter(target: int) -> tuple[int, socket.socket]:
    """Start a filter that writes to `target`. Returns the pipe into it, and its control socket.

    The filter is a process, so what a rank wrote just before it crashed still arrives. It holds
    nothing open that a scheduler waits for, and ends with the last writer.
    """
    source, pipe = os.pipe()
    control, its_end = socket.socketpair()
    try:
        with blocking(signal.valid_signals()):
            starter = subprocess.Popen(
                [sys.executable, "-I", "-S", log_filter.__file__, str(source)],
                stdin=its_end.fileno(),
                stdout=target,
                stderr=target,
                pass_fds=[source],
                start_new_session=True,
            )
    finally:
        os.close(source)
        its_end.close()
    control.sendall(json.dumps([masks(), mask_pattern()]).encode() + b"\n")
    starter.wait()
    control.settimeout(DRAIN_SECONDS)
    return pipe, control


def drain() -> None:
    """Wait until all that was written is in the log. Slurm kills what is left when tasks end."""
    for control, pid in list(_controls.items()):
        if pid == os.getpid():
            with suppress(OSError):
                control.sendall(b".", getattr(socket, "MSG_NOSIGNAL", 0))
                control.recv(1)


atexit.register(drain)


@contextmanager
def filtered(target: int, lasting: bool = False) -> Iterator[int]:
    """A descriptor that leads to `target`, with secrets masked on the way.

    Args:
        target: The descriptor of the log.
        lasting: Copies of the new descriptor stay in use until this process ends.
    """
    if not masks():
        yield target
        return
    pipe, control = _start_filter(target)
    _controls[control] = os.getpid()
    try:
        yield pipe
    finally:
        drain()
        os.close(pipe)
        if not lasting:
            del _controls[control]
            control.close()


def _flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


@contextmanager
def filtered_redirections(descriptors: tuple[int, ...]) -> Iterator[None]:
    """Mask what goes to those descriptors that are redirected, as in `orch run > file`.

    A terminal is left as it is, since debuggers and progress bars need it.
    """
    pipes: dict[tuple[int, int], int] = {}  # After 2>&1 both share one, which keeps their order.
    with ExitStack() as stack:
        for descriptor in descriptors:
            if not masks() or os.isatty(descriptor):
                continue
            _flush_streams()
            status = os.fstat(descriptor)
            file_id = (status.st_dev, status.st_ino)
            if file_id not in pipes:
                pipes[file_id] = stack.enter_context(filtered(descriptor))
            original = os.dup(descriptor)
            stack.callback(os.close, original)
            stack.callback(os.dup2, original, descriptor)
            stack.callback(_flush_streams)
            os.dup2(pipes[file_id], descriptor)
        yield


@contextmanager
def masked_logging() -> Iterator[None]:
    """Mask the records of every log handler: Hydra and flashy write log files of their own."""
    unmasked_format = logging.Handler.format

    def masked_format(handler: logging.Handler, record: logging.LogRecord) -> str:
        return masked(unmasked_format(handler, record))

    with ExitStack() as stack:
        if masks():
            patches.replace(stack, logging.Handler, "format", masked_format)
        yield
