"""Reading a checkpoint on any number of ranks, sharded or not."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor

from ...errors import OrchError
from ...experiment import checkpoints
from ...experiment.checkpoints import STATE, Manifest
from ...experiment.reasons import Reason
from ...text import some
from ...worker.exits import RunFailure
from ..control_group import ControlGroup
from .layout import METADATA, KeyPath, Slot, rank_file, transform
from .unpickling import PickledFile

logger = logging.getLogger(__name__)

T = TypeVar("T")
_TRIES = 20
_MAX_LISTED = 20


@dataclass
class StoredCheckpoint:
    """A checkpoint whose files have been verified. All ranks call its methods together."""

    path: Path
    manifest: Manifest
    skeleton: dict[str, Any]
    damaged: list[Path]
    """Newer checkpoints that were passed over."""
    group: ControlGroup

    def rank_states(self, ranks: Iterable[int]) -> list[Any]:
        """What each of these ranks saved for itself. An error on one rank is raised on all."""
        states: list[Any] = []
        files = (PickledFile.read(self.path / rank_file(rank)) for rank in ranks)
        self.group.on_all_ranks(lambda: states.extend(file.load() for file in files))
        return states

    def load(
        self, skeleton: Any, like: Callable[[KeyPath], torch.Tensor | None], device: torch.device
    ) -> Any:
        """A part of the skeleton, with its tensors read in.

        Args:
            skeleton: The part to read.
            like: Gives the live tensor, if there is one, that the one at a path is sharded as.
            device: Where a tensor goes that was on a GPU, unless it will be copied to a live one.
        """
        tensors: dict[str, torch.Tensor] = {}

        def allocate(path: KeyPath, slot: Slot) -> torch.Tensor:
            live = like(path)
            if isinstance(live, DTensor) and tuple(live.shape) == slot.shape:
                tensors[slot.key] = torch.empty_like(live, dtype=slot.dtype, requires_grad=False)
            else:
                home = device if slot.on_gpu and live is None else "cpu"
                tensors[slot.key] = torch.empty(slot.shape, dtype=slot.dtype, device=home)
            return tensors[slot.key]

        state = transform(skeleton, Slot, allocate)
        self.group.on_all_ranks(lambda: _load_tensors(tensors, self.path))
        return state


class _TensorReader(dcp.FileSystemReader):
    """Reads `.metadata` as the checkpoint's other pickles are read. torch's would trust it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._metadata: dcp.Metadata = PickledFile.read(path / METADATA).load()

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata


class _TensorsOnlyPlanner(dcp.DefaultLoadPlanner):
    """Refuses items that are no tensors. torch would unpickle them, and orch stores none."""

    def load_bytes(self, read_item: dcp.ReadItem, value: Any) -> None:
        raise OrchError(f"{read_item.dest_index.fqn} is not a tensor")


def _load_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    planner = _TensorsOnlyPlanner(flatten_state_dict=False)
    try:
        dcp.load(tensors, storage_reader=_TensorReader(path), planner=planner, no_dist=True)
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise OrchError(f"{path} can't be loaded: {cause}") from None


def _read_shared_files(path: Path) -> tuple[Manifest, PickledFile]:
    return checkpoints.read_manifest(path), PickledFile.read(path / STATE)


def _open_first_intact(candidates: list[Path], group: ControlGroup) -> StoredCheckpoint:
    """Open the first of these checkpoints that isn't damaged. The ranks share the checking."""
    damaged: dict[Path, str] = {}
    for path in candidates:
        findings = group.on_all_ranks(
            partial(checkpoints.find_damage, path, group.rank, group.size)
        )
        if damage := next(filter(None, findings), None):
            damaged[path] = damage
            continue
        manifest, skeleton = group.on_rank_zero(partial(_read_shared_files, path))
        for skipped, why in damaged.items():
            if skipped.exists():
                logger.warning(
                    "The checkpoint %s is damaged (%s), so %s is used.", skipped, why, path.name
                )
        return StoredCheckpoint(path, manifest, skeleton.load(), list(damaged), group)
    listed = some(f"{path.name} ({why})" for path, why in damaged.items())
    raise RunFailure(
        Reason.DAMAGED_CHECKPOINTS,
        f"No checkpoint in {candidates[0].parent} is whole: {listed}. orch won't start again from "
        "scratch by itself: restore one from a backup, or use --clear.",
    )


def read_newest(
    source: Path, group: ControlGroup, load: Callable[[StoredCheckpoint], T]
) -> T | None:
    """Call `load` on the newest good checkpoint and return its result, or None if there is none.

    `source` is an XP's folder or one checkpoint's. An XP that is training deletes old checkpoints,
    perhaps the one being read. The read then starts over.
    """
    list_candidates = partial(checkpoints.checkpoints_at, source)
    tries = 0
    while candidates := group.on_rank_zero(list_candidates):
        try:
            return load(_open_first_intact(candidates, group))
        except (OrchError, FileNotFoundError):
            tries += 1
            if tries == _TRIES or group.on_rank_zero(list_candidates) == candidates:
                raise
    return None


def mismatches(saved: Mapping[str, Any], live: Mapping[str, Any]) -> list[str]:
    """The ways in which a module's saved state differs from what the module has, in words."""
    problems = []
    if missing := [name for name in live if name not in saved]:
        problems.append(f"missing from the checkpoint: {some(missing, _MAX_LISTED)}")
    if extra := [name for name in saved if name not in live]:
        problems.append(f"only in the checkpoint: {some(extra, _MAX_LISTED)}")
    shapes = [
        f"{name} is {tuple(saved[name].shape)} in the checkpoint and {tuple(tensor.shape)} here"
        for name, tensor in live.items()
        if name in saved
        and isinstance(tensor, torch.Tensor)
        and tuple(saved[name].shape) != tuple(tensor.shape)
    ]
    problems += shapes[:_MAX_LISTED]
    if len(shapes) > _MAX_LISTED:
        problems.append(f"and {len(shapes) - _MAX_LISTED} more shapes")
    return problems
