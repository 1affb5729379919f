"""Setting up a process to train: device, precision, threads, and the other ranks."""

import multiprocessing
import os
import socket
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from ..backends.registry import capabilities_of
from ..config.settings import Settings
from ..errors import OrchError, UsageError
from ..worker.context import Run
from .control_group import ControlGroup, join_ranks
from .dynamo import defer_dynamo
from .mesh import Mesh


@dataclass
class Runtime:
    device: torch.device
    dtype: torch.dtype
    """Of the forward pass. Weights stay in the precision that the model gave them."""
    control_group: ControlGroup
    owns_group: bool = False
    mesh: Mesh = field(default_factory=Mesh)

    def autocast(self) -> AbstractContextManager[Any]:
        return (
            nullcontext()
            if self.dtype == torch.float32
            else torch.autocast(self.device.type, self.dtype)
        )

    def close(self) -> None:
        if self.owns_group and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def parse_device(name: str, key: str) -> torch.device:
    try:
        return torch.device(name)
    except RuntimeError:
        raise UsageError(f"{key} is {name!r}, but must be auto, cpu, cuda or cuda:N.") from None


def resolve_device(name: str, local_rank: int = 0, local_ranks: int = 1) -> torch.device:
    device = parse_device(
        ("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name, "device"
    )
    if device.type != "cuda":
        return device
    gpus = torch.cuda.device_count()
    if not gpus:
        raise UsageError(
            f"device={name}, but torch {torch.__version__} sees no GPU here. Use device=auto or device=cpu."
        )
    if device.index is not None and local_ranks > 1:
        raise UsageError(
            f"device={name} would put {local_ranks} ranks on one GPU. Use device=cuda."
        )
    # Slurm can bind each task to its own GPU, which each then sees as the only one.
    is_bound = (
        gpus == 1 and "SLURM_PROCID" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ
    )
    index = device.index if device.index is not None else 0 if is_bound else local_rank
    if index >= gpus:
        raise UsageError(
            f"This rank needs GPU {index}, but torch sees only {gpus}. Run fewer ranks, or use device=cpu."
        )
    return torch.device("cuda", index)


def resolve_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type != "cuda":
        return torch.float32
    return (
        torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    )


def _check_shared_folder(control_group: ControlGroup, run: Run) -> None:
    assert run.attempt
    views = control_group.gather((run.attempt.spec.token, socket.gethostname(), str(run.xp.folder)))
    for rank, (token, host, folder) in enumerate(views):
        if token != views[0][0]:
            raise OrchError(
                f"The ranks don't see the same XP folder: rank 0 on {views[0][1]} has {views[0][2]}, and rank {rank} "
                f"on {host} has another, {folder}. Put ORCH_DIR on a file system that all nodes share."
            )


def set_up(settings: Settings, run: Run) -> Runtime:
    if run.attempt is None:  # A notebook's process is not ours to change.
        device = resolve_device(settings.device)
        return Runtime(device, resolve_dtype(settings.dtype, device), ControlGroup(alone=True))
    run.stops_itself = True
    may_be_debugged = (
        not capabilities_of(run.attempt.spec).is_queued and bool(sys.stdin) and sys.stdin.isatty()
    )
    run.hang_seconds = None if may_be_debugged else (settings.watchdog.hang_minutes or 0) * 60
    run.progressed()
    defer_dynamo()
    if run.threads:
        torch.set_num_threads(run.threads)
    if settings.mp_start_method:
        multiprocessing.set_start_method(settings.mp_start_method, force=True)
    device = resolve_device(
        settings.device, *(int(os.environ.get(k, 0)) for k in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    settings.check_ranks(int(os.environ.get("WORLD_SIZE", 1)))
    owns_group = join_ranks(device)
    control_group = ControlGroup(alone=False)
    _check_shared_folder(control_group, run)
    mesh = Mesh(settings.parallel, control_group.rank, control_group.size)
    return Runtime(device, resolve_dtype(settings.dtype, device), control_group, owns_group, mesh)
