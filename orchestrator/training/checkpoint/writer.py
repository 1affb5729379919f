"""Writing checkpoints in the background. Training waits only while the state is copied."""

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
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ...config import settings
from ...experiment import checkpoints
from ...experiment.checkpoints import MANIFEST, STATE, Manifest
from ...experiment.files import CHECKPOINTS, CONFIG, HISTORY
from ...experiment.reasons import Reason
from ...util import records
from ...worker.context import Run
from ...worker.exits import RunFailure
from ...worker.fence import require_claim
from ..control_group import ControlGroup
from ..runtime import Runtime
from ..weights import local_shard
from .layout import METADATA, merged, rank_file, split
from .mirror import Mirror
from .staging import StagingArea
from .state import SolverState

logger = logging.getLogger(__name__)

# torch says this whenever there is one process, where it is the intent.
warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")


@dataclasses.dataclass
class _PendingCheckpoint:
    """What the writing thread needs besides the staged tensors."""

    path: Path
    manifest: Manifest
    pickles: dict[str, bytes]
    history: str
    weight_keys: list[str]
    """The keys of the staged tensors that belong to the model."""

    @property
    def draft(self) -> Path:
        """The folder that it is written in, and that is then renamed."""
        return self.path.with_name(f".{self.path.name}.tmp")


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _TensorWriter(dcp.FileSystemWriter):
    """Raises a failed write's own `OSError`. torch buries it under errors that say less."""

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            cause: BaseException | None = error
            while cause and not isinstance(cause, OSError):
                cause = cause.__cause__ or cause.__context__
            raise cause or error from None


def _describe(error: BaseException) -> str:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    if isinstance(error, OSError):
        return error.strerror or str(error)
    return f"{type(error).__name__}: {error}"


class CheckpointWriter:
    """Writes one checkpoint at a time, on a thread with a control group of its own."""

    def __init__(
        self, run: Run, policy: settings.Checkpoint, runtime: Runtime, mirror: Mirror | None
    ) -> None:
        assert run.attempt
        self._run = run
        self._attempt = run.attempt
        self._policy = policy
        self._mirror = mirror
        self._mesh = runtime.mesh
        self._group = ControlGroup(alone=False)
        self._staging = StagingArea(runtime.device)
        self._thread = ThreadPoolExecutor(1, "orch-checkpoint")
        self._writing: Future[None] | None = None
        self._serial = 0
        self._guarded: list[Optimizer] = []
        self._is_copied = threading.Event()
        self._is_copied.set()
        run.cleanup.callback(self._close)

    def _close(self) -> None:
        """Have this thread and the mirror's end after the write in flight, and return at once."""
        if self._mirror:
            self._thread.submit(self._mirror.close)
        self._thread.shutdown(wait=False)

    def has_failed(self) -> bool:
        return bool(self._writing and self._writing.done() and self._writing.exception())

    def wait(self) -> None:
        """Return once no write is in flight. If the last one failed, raise its cause."""
        if self._writing:
            writing, self._writing = self._writing, None
            writing.result()

    def save(self, state: SolverState, manifest: Manifest) -> Path:
        """Start a checkpoint after the one in flight, and return its path. All ranks call this."""
        self.wait()
        shared = state.shared()
        skeleton, tensors = split(shared)
        tensors = self._assigned_to_this_rank(tensors, state.replicated_keys(shared))
        # Only a step changes an optimizer's state, so that is copied beside the next forward pass.
        guarded = self._guard(state.optimizers())
        later = {key: tensor for key, tensor in tensors.items() if id(tensor) in guarded}
        self._staging.keep_only_for(tensors)
        self._staging.copy({key: tensor for key, tensor in tensors.items() if key not in later})
        pickles = {rank_file(self._group.rank): pickle.dumps(state.of_this_rank())}
        if self._mesh.leads_stage:
            pickles[STATE] = pickle.dumps(skeleton)
        self._serial += 1
        name = checkpoints.checkpoint_name(self._attempt.number, self._serial, manifest.step)
        pending = _PendingCheckpoint(
            path=self._run.xp.folder / CHECKPOINTS / name,
            manifest=manifest,
            pickles=pickles,
            history=json.dumps(shared["history"]),
            weight_keys=[key for key in state.model_keys() if key in tensors],
        )
        self._is_copied.clear()
        self._writing = self._thread.submit(self._write, pending, later)
        return pending.path

    def _guard(self, optimizers: list[Optimizer]) -> set[int]:
        """Have these optimizers' steps wait for the copy. Returns the ids of their tensors."""
        for optimizer in optimizers:
            if optimizer not in self._guarded:
                self._guarded.append(optimizer)
                optimizer.register_step_pre_hook(self._wait_for_copy)
        states = [state for optimizer in optimizers for state in optimizer.state.values()]
        return {id(value) for state in states for value in state.values()}

    def _wait_for_copy(self, *_: Any) -> None:
        self._is_copied.wait()

    def _assigned_to_this_rank(
        self, tensors: dict[str, torch.Tensor], replicated: Collection[str]
    ) -> dict[str, torch.Tensor]:
        """This rank's shards, and its equal part of what all have. What may differ is rank 0's."""
        rank = self._group.rank
        bytes_by_rank = [0] * self._group.size
        assigned = {}
        for key in sorted(tensors, key=lambda key: (-tensors[key].numel(), key)):
            if isinstance(tensors[key], DTensor):
                is_assigned = True
            elif self._mesh.layout.pp > 1:  # Of what several stages have, the first's is kept.
                is_assigned = self._mesh.leads_stage
            elif key in replicated:
                least_loaded = bytes_by_rank.index(min(bytes_by_rank))
                bytes_by_rank[least_loaded] += tensors[key].nbytes
                is_assigned = rank == least_loaded
            else:
                is_assigned = rank == 0
            if is_assigned:
                assigned[key] = tensors[key]
        return assigned

    # The rest runs on the writing thread.

    def _write(self, pending: _PendingCheckpoint, later: dict[str, torch.Tensor]) -> None:
        try:
            self._staging.use_side_stream()
            self._staging.copy(later)
        finally:
            self._is_copied.set()
        group = self._group
        try:
            group.on_all_ranks(lambda: self._prepare(pending))
            if self._mesh.layout.pp > 1:
                self._join_skeletons(pending.pickles)
            self._write_tensors(pending.draft)
            by_rank = group.on_all_ranks(lambda: self._write_pickles(pending))
            files = {name: fingerprint for part in by_rank for name, fingerprint in part.items()}
            group.on_rank_zero(lambda: self._publish(pending, files))
        except (OSError, dcp.CheckpointException) as error:
            free = shutil.disk_usage(self._run.store.folder).free
            raise RunFailure(
                Reason.CHECKPOINT_FAILED,
                f"The checkpoint of step {pending.manifest.step} can't be written in "
                f"{pending.path.parent}: {_describe(error)} ({free / 1e6:,.0f} MB free). Earlier "
                "checkpoints are intact. Make room or mend the cause, then run again with --retry.",
            ) from None
        finally:
            if group.rank == 0:
                shutil.rmtree(pending.draft, ignore_errors=True)
        self._run.report["saved_step"] = pending.manifest.step

    def _prepare(self, pending: _PendingCheckpoint) -> None:
        """Refuse weights that hold NaN, and make the draft's folder."""
        require_claim(self._attempt)
        for key in pending.weight_keys:
            values = local_shard(self._staging.buffers[key])
            # A sum is NaN if any term is, and needs no second copy of the tensor.
            if values.is_floating_point() and values.sum().isnan() and values.isnan().any():
                raise RunFailure(
                    Reason.DIVERGED,
                    f"The weights hold NaN at step {pending.manifest.step}, in "
                    f"{key.removeprefix('model/')}, so they were not saved. Earlier checkpoints "
                    "are intact.",
                )
        pending.draft.parent.mkdir(exist_ok=True)
        pending.draft.mkdir(exist_ok=True)

    def _join_skeletons(self, pickles: dict[str, bytes]) -> None:
        """Give rank 0 the skeleton of all pipeline stages, so that any layout can load it."""
        of_stages = filter(None, self._group.gather(pickles.pop(STATE, None)))
        if self._group.rank == 0:
            pickles[STATE] = pickle.dumps(functools.reduce(merged, map(pickle.loads, of_stages)))

    def _write_tensors(self, draft: Path) -> None:
        is_pipeline = self._mesh.layout.pp > 1
        dcp.save(
            self._staging.buffers,
            storage_writer=_TensorWriter(draft, per_thread_copy_ahead=0),
            planner=dcp.DefaultSavePlanner(
                flatten_state_dict=False, dedup_save_to_lowest_rank=is_pipeline
            ),
            process_group=self._group.process_group,
            no_dist=self._group.size == 1,
        )

    def _write_pickles(self, pending: _PendingCheckpoint) -> dict[str, list[int]]:
        """Write this rank's other files. Returns the fingerprints of all that it has written."""
        rank, draft = self._group.rank, pending.draft
        contents = dict(pending.pickles)
        tensor_files = [path.name for path in draft.glob(f"__{rank}_*")]
        if rank == 0:
            contents[CONFIG] = self._run.xp.config_path.read_bytes()
            tensor_files.append(METADATA)
        for name, content in contents.items():
            with open(draft / name, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        return {name: checkpoints.fingerprint(draft / name) for name in [*contents, *tensor_files]}

    def _publish(self, pending: _PendingCheckpoint, files: dict[str, list[int]]) -> None:
        """Add the manifest, give the folder its name, and delete the checkpoints that expire."""
        folder = self._run.xp.folder
        records.write(pending.draft / MANIFEST, dataclasses.replace(pending.manifest, files=files))
        _sync_folder(pending.draft)
        if self._run.recorder:
            self._run.recorder.sync()  # A run that resumes from here won't record these steps.
        require_claim(self._attempt)
        pending.draft.rename(pending.path)
        _sync_folder(pending.path.parent)
        records.write_text(folder / HISTORY, pending.history)
        checkpoints.prune(folder, self._policy, self._mirror.in_use if self._mirror else ())
        logger.debug("Saved %s", pending.path)
        if self._mirror:
            self._mirror.notify()
