"""Loader workers that outlive the signals which stop a job."""

import functools
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from ...util import processes
from ...worker.signals import STOP_SIGNALS
from .plan import BatchPlan, as_it_is


def _exit_with(owner: processes.Process) -> None:
    while processes.is_alive(owner):
        if (got := signal.sigtimedwait([signal.SIGTERM], 1)) and got.si_pid == owner["pid"]:
            break
    os._exit(0)


def _ignore_signals(owner: processes.Process) -> None:
    """Slurm and Ctrl-C signal every process of a job, and a worker that died of it would take the last save with it.
    So a worker ends only when its rank tells it to, or is gone."""
    if not hasattr(signal, "sigtimedwait"):  # On macOS, torch's own handling stays.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=[owner], daemon=True).start()


def _start_worker(owner: processes.Process, worker: int) -> None:
    _ignore_signals(owner)
    info: Any = get_worker_info()
    plan: BatchPlan = info.dataset.plan
    object.__setattr__(info, "dataset", plan.dataset)  # The user's code expects its own there.
    if plan.worker_init:
        plan.worker_init(worker)


def hide_worker() -> None:
    """From here on `get_worker_info()` says that this is no worker, so a stream reads as it would in the rank itself.

    Hugging Face's would shuffle another way. torch has no public way to say so.
    """
    torch.utils.data._utils.worker._worker_info = None


def in_workers(source: Any, workers: int, requests: Iterable[Any] | None = None) -> Iterator[Any]:
    """`source[request]` for each request in order, or without requests the items of each worker's `iter(source)`.

    `source.plan` is its plan. The workers have the dataset as it is now.
    """
    loader = DataLoader(
        source,
        batch_size=None,
        sampler=requests,
        num_workers=workers,
        collate_fn=as_it_is,
        worker_init_fn=functools.partial(_start_worker, processes.identify()),
        generator=torch.Generator(),
    )
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
