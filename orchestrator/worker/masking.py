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

from ..secrets.secrecy import mask_pattern, masks
from ..text import masked
from . import log_filter, patches

DRAIN_SECONDS = 5.0

_controls: dict[socket.socket, int] = {}
"""The line to each sieve, and the process that started it."""


def _start(target: int) -> tuple[int, socket.socket]:
    """A pipe that leads through a sieve to `target`, and the line to that sieve.

    The sieve is a process, so what a rank wrote just before it crashed or was killed still arrives. It holds nothing
    open that a scheduler waits for, and ends with the last writer.
    """
    (source, pipe), (control, theirs) = os.pipe(), socket.socketpair()
    # Slurm signals every process of a job. The sieve inherits this mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        starter = subprocess.Popen(
            [sys.executable, "-I", "-S", log_filter.__file__, str(source)],
            stdin=theirs.fileno(),
            stdout=target,
            stderr=target,
            pass_fds=[source],
            start_new_session=True,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        os.close(source)
        theirs.close()
    control.sendall(json.dumps([masks(), mask_pattern()]).encode() + b"\n")
    starter.wait()
    control.settimeout(DRAIN_SECONDS)
    return pipe, control


def drain() -> None:
    """Wait until all that has been written is in the log. Slurm kills what is left of a job when its tasks end."""
    for control, pid in list(_controls.items()):
        if pid == os.getpid():
            with suppress(OSError):
                control.sendall(b".", socket.MSG_NOSIGNAL if hasattr(socket, "MSG_NOSIGNAL") else 0)
                control.recv(1)


atexit.register(drain)


@contextmanager
def sieved(target: int, lasting: bool = False) -> Iterator[int]:
    """A descriptor that leads to `target`. `lasting`: copies of it are in use until this process ends."""
    if not masks():
        yield target
        return
    pipe, control = _start(target)
    _controls[control] = os.getpid()
    try:
        yield pipe
    finally:
        drain()
        os.close(pipe)
        if not lasting:
            del _controls[control]
            control.close()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


@contextmanager
def sieved_redirections(descriptors: tuple[int, ...]) -> Iterator[None]:
    """For `orch run > file`. A terminal is left as it is, since debuggers and progress bars need it."""
    with ExitStack() as stack:
        pipes: dict[
            tuple[int, int], int
        ] = {}  # After 2>&1 both share one, which keeps their order.
        for descriptor in descriptors if masks() else ():
            if not os.isatty(descriptor):
                _flush()
                status = os.fstat(descriptor)
                if (key := (status.st_dev, status.st_ino)) not in pipes:
                    pipes[key] = stack.enter_context(sieved(descriptor))
                stack.callback(os.close, original := os.dup(descriptor))
                stack.callback(os.dup2, original, descriptor)
                stack.callback(_flush)
                os.dup2(pipes[key], descriptor)
        yield


@contextmanager
def masked_logging() -> Iterator[None]:
    """Hydra and flashy add handlers that write log files of their own."""
    plain = logging.Handler.format
    with ExitStack() as stack:
        if masks():
            patches.replace(
                stack, logging.Handler, "format", lambda self, record: masked(plain(self, record))
            )
        yield
