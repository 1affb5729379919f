"""Setting up a process to train: its device, precision and threads, and the other ranks."""

import multiprocessing
import os
import socket
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from ..backends.registry import capabilities_of
from ..config.settings import Settings
from ..errors import OrchError, UsageError
from ..worker.context import Run
from .control_group import TIMEOUT, ControlGroup
from .mesh import Mesh
from .randomness import derive, seed_all


@dataclass
class Runtime:
    """Where a solver computes, and with which other ranks."""

    device: torch.device
    dtype: torch.dtype
    """The precision of the forward pass. Weights keep the one that the model gave them."""
    control_group: ControlGroup
    owns_group: bool = False
    """Whether orch started torch's default process group, and so must end it."""
    mesh: Mesh = field(default_factory=Mesh)

    def autocast(self) -> AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype)

    def seed(self, *place: object) -> None:
        """Seed the global generators for this place in the run, differently in each replica."""
        seed_all(derive(*place, self.mesh.data_rank), self.device)

    def close(self) -> None:
        if self.owns_group and dist.is_initialized():
            dist.destroy_process_group()


def parse_device(name: str, key: str) -> torch.device:
    """The device that the setting `key` names."""
    try:
        return torch.device(name)
    except RuntimeError:
        raise UsageError(f"{key} is {name!r}, but must be auto, cpu, cuda or cuda:N.") from None


def resolve_device(name: str, local_rank: int = 0, local_ranks: int = 1) -> torch.device:
    """The device of one of this node's ranks, from the setting `device`."""
    default = "cuda" if name == "auto" and torch.cuda.is_available() else "cpu"
    device = parse_device(default if name == "auto" else name, "device")
    if device.type != "cuda":
        return device
    gpus = torch.cuda.device_count()
    if not gpus:
        raise UsageError(
            f"device={name}, but torch {torch.__version__} sees no GPU here. Use device=auto or "
            "device=cpu."
        )
    if device.index is not None and local_ranks > 1:
        raise UsageError(
            f"device={name} would put {local_ranks} ranks on one GPU. Use device=cuda."
        )
    index = device.index
    if index is None:
        # Slurm can bind each task to its own GPU, which each then sees as the only one.
        is_slurm_task = "SLURM_PROCID" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ
        index = 0 if gpus == 1 and is_slurm_task else local_rank
    if index >= gpus:
        raise UsageError(
            f"This rank needs GPU {index}, but torch sees only {gpus}. Run fewer ranks, or use "
            "device=cpu."
        )
    return torch.device("cuda", index)


def resolve_dtype(name: str, device: torch.device) -> torch.dtype:
    """The precision of autocast, from the setting `dtype`."""
    if name != "auto":
        return getattr(torch, name)
    if device.type != "cuda":
        return torch.float32
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 else torch.float16


def _init_process_group(device: torch.device) -> None:
    if device.type == "cuda":
        dist.init_process_group("cpu:gloo,cuda:nccl", timeout=TIMEOUT, device_id=device)
    else:
        dist.init_process_group("gloo", timeout=TIMEOUT)


def _require_shared_folder(group: ControlGroup, run: Run) -> None:
    """Refuse ranks that each have an XP folder of their own, as on a node's local disk."""
    assert run.attempt
    views = group.gather((run.attempt.spec.token, socket.gethostname(), str(run.xp.folder)))
    first_token, first_host, first_folder = views[0]
    for rank, (token, host, folder) in enumerate(views):
        if token != first_token:
            raise OrchError(
                f"The ranks don't see the same XP folder: rank 0 on {first_host} has "
                f"{first_folder}, and rank {rank} on {host} has another, {folder}. Put ORCH_DIR "
                "on a file system that all nodes share."
            )


def set_up(settings: Settings, run: Run) -> Runtime:
    """Prepare this process as the settings ask, and join the other ranks."""
    if run.attempt is None:  # A notebook's process is not orch's to change.
        device = resolve_device(settings.device)
        return Runtime(device, resolve_dtype(settings.dtype, device), ControlGroup(alone=True))
    run.stops_itself = True
    has_terminal = bool(sys.stdin) and sys.stdin.isatty()
    may_be_debugged = has_terminal and not capabilities_of(run.attempt.spec).is_queued
    run.hang_seconds = None if may_be_debugged else (settings.watchdog.hang_minutes or 0) * 60
    run.progressed()
    if run.threads:
        torch.set_num_threads(run.threads)
    if settings.mp_start_method:
        multiprocessing.set_start_method(settings.mp_start_method, force=True)

    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    device = resolve_device(settings.device, local_rank, local_ranks)
    if device.type == "cuda":
        torch.cuda.set_device(device)

    ranks = int(os.environ.get("WORLD_SIZE", 1))
    settings.check_ranks(ranks)
    owns_group = ranks != 1 and not dist.is_initialized()
    if owns_group:
        _init_process_group(device)
    group = ControlGroup(alone=False)
    _require_shared_folder(group, run)
    mesh = Mesh(settings.parallel, group.rank, group.size)
    return Runtime(device, resolve_dtype(settings.dtype, device), group, owns_group, mesh)
