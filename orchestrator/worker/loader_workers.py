"""DataLoader workers that outlive the signals which stop a job.

Slurm and Ctrl-C signal every process of a job, and a dead worker would fail the last save.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from ..util import processes
from . import patches
from .signals import STOP_SIGNALS, blocking


def _exit_with(rank_process: processes.Process) -> None:
    """End this process once its rank has sent it SIGTERM, or is gone."""
    while processes.is_alive(rank_process):
        received = signal.sigtimedwait([signal.SIGTERM], 1)
        if received and received.si_pid == rank_process["pid"]:
            break
    os._exit(0)


def ignore_signals(rank_process: processes.Process) -> None:
    """Have this worker ignore stop signals from anyone but its rank."""
    if not hasattr(signal, "sigtimedwait"):  # On macOS, torch's own handling stays.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=[rank_process], daemon=True).start()


def _init_worker(
    rank_process: processes.Process, own_init: Callable[[int], object] | None, worker: int
) -> None:
    ignore_signals(rank_process)
    if own_init:
        own_init(worker)


def _start_workers(original: Any, iterator: Any, loader: Any) -> None:
    init = partial(_init_worker, processes.identify(), loader.worker_init_fn)
    with ExitStack() as stack, blocking(STOP_SIGNALS):  # The workers start with them blocked.
        patches.replace(stack, loader, "worker_init_fn", init)
        original(iterator, loader)


def protect_workers(stack: ExitStack) -> None:
    """Have the workers of every DataLoader ignore the job's signals."""
    iterator_class = sys.modules["torch.utils.data.dataloader"]._MultiProcessingDataLoaderIter
    patches.wrap_method(stack, iterator_class, "__init__", _start_workers)
