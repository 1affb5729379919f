"""Loader workers that outlive the signals which stop a job."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from ...util import processes
from ...worker.loader_workers import ignore_signals
from ...worker.signals import STOP_SIGNALS, blocking
from .plan import BatchPlan, no_collate


def _init_worker(rank_process: processes.Process, worker: int) -> None:
    ignore_signals(rank_process)
    info: Any = get_worker_info()
    plan: BatchPlan = info.dataset.plan
    object.__setattr__(info, "dataset", plan.dataset)  # The user's code expects its own there.
    if plan.worker_init:
        plan.worker_init(worker)


def hide_worker() -> None:
    """Have `get_worker_info()` return None, so that a stream reads as it would in the rank itself.

    Hugging Face's would shuffle another way. torch has no public way to do this.
    """
    torch.utils.data._utils.worker._worker_info = None


def in_workers(source: Any, workers: int, requests: Iterable[Any] | None = None) -> Iterator[Any]:
    """Read `source` in new loader workers, which get a copy of the dataset as it is at this call.

    Args:
        source: A dataset with a `plan`.
        workers: How many processes to start.
        requests: Yield `source[request]` for each, in order. With None, each worker iterates.
    """
    loader = DataLoader(
        source,
        batch_size=None,
        sampler=requests,
        num_workers=workers,
        collate_fn=no_collate,
        worker_init_fn=functools.partial(_init_worker, processes.identify()),
        generator=torch.Generator(),
    )
    with blocking(STOP_SIGNALS):  # The workers start with them blocked.
        return iter(loader)
