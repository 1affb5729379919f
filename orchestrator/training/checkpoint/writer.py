"""Writing checkpoints in the background: training waits only while the state is copied into reused buffers."""

import dataclasses
import functools
import json
import logging
import os
import pickle
import shutil
import threading
import warnings
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor

from ...config import settings
from ...errors import OrchError
from ...experiment import checkpoints
from ...experiment.checkpoints import MANIFEST, Manifest
from ...experiment.reasons import Reason
from ...util import records
from ...worker.context import Run
from ...worker.exits import RunFailure
from ..control_group import ControlGroup
from ..mesh import Mesh
from ..weights import local_shard
from .buffers import buffer_for
from .layout import METADATA, STATE, merged, rank_file, split
from .mirror import Mirror

logger = logging.getLogger(__name__)

# Said whenever there is one process, where it is the intent.
warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")


@dataclass
class _Snapshot:
    path: Path
    manifest: Manifest
    files: dict[str, bytes]
    history: str
    weights: list[str]
    """The keys of the staged tensors that belong to the model."""


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _Storage(dcp.FileSystemWriter):
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        """torch buries a failed write under errors that say less, and only the top one reaches the other ranks."""
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            cause: BaseException | None = error
            while cause and not isinstance(cause, OSError):
                cause = cause.__cause__ or cause.__context__
            raise cause or error from None


def _cause(error: BaseException) -> str:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return (
        (error.strerror or str(error))
        if isinstance(error, OSError)
        else f"{type(error).__name__}: {error}"
    )


class Writer:
    def __init__(
        self,
        run: Run,
        policy: settings.Checkpoint,
        device: torch.device,
        mirror: Mirror | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        assert run.attempt
        self._run, self._attempt, self._policy, self._mirror = run, run.attempt, policy, mirror
        self._control_group = ControlGroup(alone=False)
        self._mesh = mesh or Mesh(rank=self._control_group.rank, size=self._control_group.size)
        self._thread = ThreadPoolExecutor(1, "orch-checkpoint")
        self._writing: Future[None] | None = None
        self._buffers: dict[str, torch.Tensor] = {}
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._serial = 0
        self._guarded: list[torch.optim.Optimizer] = []
        self._copied = threading.Event()
        self._copied.set()

    def guard(self, optimizer: torch.optim.Optimizer) -> None:
        """Make the optimizer's step wait until its state has been copied."""
        if optimizer not in self._guarded:
            self._guarded.append(optimizer)
            optimizer.register_step_pre_hook(lambda *_: self._wait_for_copy())

    def _wait_for_copy(self) -> None:
        self._copied.wait()

    def has_failed(self) -> bool:
        return (
            self._writing is not None
            and self._writing.done()
            and self._writing.exception() is not None
        )

    def wait(self) -> None:
        """Return once no write is in flight. If the last one failed, every rank raises its cause."""
        if self._writing:
            writing, self._writing = self._writing, None
            writing.result()

    def save(
        self,
        state: dict[str, Any],
        own_state: Any,
        manifest: Manifest,
        replicated: Collection[str],
        weights: Collection[str],
    ) -> Path:
        """Start a checkpoint, after the one in flight. All ranks call this together.

        `replicated` are the keys of tensors that are equal on all ranks, and `weights` those that must be finite.
        """
        self.wait()
        skeleton, tensors = split(state)
        share = self._own_share(tensors, replicated)
        # Only a step changes an optimizer's state, so that is copied beside the next forward and backward pass.
        held = {
            id(value)
            for one in self._guarded
            for values in one.state.values()
            for value in values.values()
        }
        later = {key: tensor for key, tensor in share.items() if id(tensor) in held}
        self._drop_stale_buffers(share)
        self._stage({key: tensor for key, tensor in share.items() if key not in later})
        files = {rank_file(self._control_group.rank): pickle.dumps(own_state)}
        if self._mesh.leads_stage:
            files[STATE] = pickle.dumps(skeleton)
        self._serial += 1
        name = checkpoints.checkpoint_name(self._attempt.number, self._serial, manifest.step)
        path = self._run.xp.folder / "checkpoints" / name
        snapshot = _Snapshot(
            path,
            manifest,
            files,
            json.dumps(state["history"]),
            [k for k in weights if k in self._buffers],
        )
        self._copied.clear()
        self._writing = self._thread.submit(self._write, snapshot, later)
        return path

    def _own_share(
        self, tensors: dict[str, torch.Tensor], replicated: Collection[str]
    ) -> dict[str, torch.Tensor]:
        """Each rank writes its shards and an equal part of what all have. Whatever may differ is rank 0's."""
        loads, own = [0] * self._control_group.size, {}
        for key in sorted(tensors, key=lambda key: (-tensors[key].numel(), key)):
            tensor, owner = tensors[key], 0
            if isinstance(tensor, DTensor):
                owner = self._control_group.rank
            elif self._mesh.layout.pp > 1:  # Of what several stages have, the first's is kept.
                owner = self._control_group.rank if self._mesh.leads_stage else -1
            elif key in replicated:
                owner = loads.index(min(loads))
                loads[owner] += tensor.nbytes
            if owner == self._control_group.rank:
                own[key] = tensor
        return own

    def _drop_stale_buffers(self, tensors: dict[str, torch.Tensor]) -> None:
        for key, buffer in list(self._buffers.items()):
            if key not in tensors or (buffer.shape, buffer.dtype) != (
                tensors[key].shape,
                tensors[key].dtype,
            ):
                del self._buffers[key]

    def _stage(self, tensors: dict[str, torch.Tensor]) -> None:
        """On return the copies are whole, and the GPU has done all that this thread gave it before them."""
        gpu = self._stream.device if self._stream is not None else None
        for key, tensor in tensors.items():
            if key not in self._buffers:
                self._buffers[key] = buffer_for(tensor)
            local_shard(self._buffers[key]).copy_(
                local_shard(tensor), non_blocking=tensor.device == gpu
            )
        if gpu:
            torch.cuda.current_stream(gpu).synchronize()

    def _write(self, snapshot: _Snapshot, later: dict[str, torch.Tensor]) -> None:
        try:
            if (
                self._stream is not None
            ):  # A new thread starts on GPU 0, and on the stream that trains.
                torch.cuda.set_device(self._stream.device)
                torch.cuda.set_stream(self._stream)
            self._stage(later)
        finally:
            self._copied.set()
        control_group, draft = (
            self._control_group,
            snapshot.path.with_name(f".{snapshot.path.name}.tmp"),
        )
        try:
            control_group.on_all_ranks(lambda: self._prepare(snapshot, draft))
            is_staged = self._mesh.layout.pp > 1
            if is_staged:
                self._join_skeletons(snapshot.files)
            planner = dcp.DefaultSavePlanner(
                flatten_state_dict=False, dedup_save_to_lowest_rank=is_staged
            )
            storage = _Storage(draft, per_thread_copy_ahead=0)
            dcp.save(
                self._buffers,
                storage_writer=storage,
                planner=planner,
                process_group=control_group.process_group,
                no_dist=control_group.size == 1,
            )
            parts = control_group.on_all_ranks(lambda: self._write_own_files(snapshot, draft))
            files = {name: fingerprint for part in parts for name, fingerprint in part.items()}
            control_group.on_rank_zero(lambda: self._publish(snapshot, draft, files))
        except (OSError, dcp.CheckpointException) as error:
            free = shutil.disk_usage(self._run.store.folder).free
            raise RunFailure(
                Reason.CHECKPOINT_FAILED,
                f"The checkpoint of step {snapshot.manifest.step} can't be written in {draft.parent}: "
                f"{_cause(error)} ({free / 1e6:,.0f} MB free). Earlier checkpoints are intact. "
                "Make room or mend the cause, then run again with --retry.",
            ) from None
        finally:
            if control_group.rank == 0:
                shutil.rmtree(draft, ignore_errors=True)
        self._run.report["saved_step"] = snapshot.manifest.step

    def _join_skeletons(self, files: dict[str, bytes]) -> None:
        """A checkpoint describes the whole model, whatever layout has written it."""
        parts = self._control_group.gather(files.pop(STATE, None))
        if self._control_group.rank == 0:
            files[STATE] = pickle.dumps(
                functools.reduce(merged, [pickle.loads(part) for part in parts if part])
            )

    def _check_claim(self) -> None:
        if self._attempt.is_superseded():
            raise OrchError(
                "The XP was cleared or has a newer attempt, so this one stops without writing."
            )

    def _prepare(self, snapshot: _Snapshot, draft: Path) -> None:
        self._check_claim()
        for key in snapshot.weights:
            values = local_shard(self._buffers[key])
            # A sum is NaN if any term is, and needs no second copy of the tensor.
            if values.is_floating_point() and values.sum().isnan() and values.isnan().any():
                raise RunFailure(
                    Reason.DIVERGED,
                    f"The weights hold NaN at step {snapshot.manifest.step}, in {key.removeprefix('model/')}, "
                    "so they were not saved. Earlier checkpoints are intact.",
                )
        draft.parent.mkdir(exist_ok=True)
        draft.mkdir(exist_ok=True)

    def _write_own_files(self, snapshot: _Snapshot, draft: Path) -> dict[str, list[int]]:
        rank, files = self._control_group.rank, dict(snapshot.files)
        if rank == 0:
            files["config.yaml"] = self._run.xp.config_path.read_bytes()
        for name, content in files.items():
            with open(draft / name, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        shards = [path.name for path in draft.glob(f"__{rank}_*")] + [METADATA] * (rank == 0)
        return {name: checkpoints.fingerprint(draft / name) for name in [*files, *shards]}

    def _publish(self, snapshot: _Snapshot, draft: Path, files: dict[str, list[int]]) -> None:
        records.write(draft / MANIFEST, dataclasses.replace(snapshot.manifest, files=files))
        _sync_folder(draft)
        if self._run.recorder:
            self._run.recorder.sync()  # A run that resumes from here won't record these steps again.
        self._check_claim()
        draft.rename(snapshot.path)
        _sync_folder(draft.parent)
        records.write_text(self._run.xp.folder / "history.json", snapshot.history)
        checkpoints.prune(
            self._run.xp.folder, self._policy, self._mirror.in_use if self._mirror else ()
        )
        logger.debug("Saved %s", snapshot.path)
        if self._mirror:
            self._mirror.notify()
