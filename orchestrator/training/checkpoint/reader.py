"""Reading a checkpoint under any number of ranks, sharded or not."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor

from ...errors import OrchError
from ...experiment import checkpoints
from ...experiment.checkpoints import Manifest
from ...experiment.reasons import Reason
from ...text import some
from ...worker.exits import RunFailure
from ..control_group import ControlGroup
from . import layout
from .layout import Slot
from .unpickling import PickledFile

logger = logging.getLogger(__name__)

T = TypeVar("T")
_TRIES = 20


@dataclass
class StoredCheckpoint:
    """A checkpoint that has been verified."""

    path: Path
    manifest: Manifest
    skeleton: dict[str, Any]
    damaged: list[Path]
    """Newer checkpoints that were passed over."""
    control_group: ControlGroup

    def of_ranks(self, ranks: Iterable[int]) -> dict[int, Any]:
        """The own state of each of these ranks. All ranks call this together, so that one's error is everyone's."""
        states: dict[int, Any] = {}

        def load_states() -> None:
            for rank in ranks:
                states[rank] = PickledFile.read(self.path / layout.rank_file(rank)).load()

        self.control_group.on_all_ranks(load_states)
        return states

    def load(
        self,
        skeleton: Any,
        like: Callable[[layout.Path], torch.Tensor | None],
        device: torch.device,
    ) -> Any:
        """A part of the skeleton with its tensors. `like` gives the live tensor, if any, that each is sharded as."""
        tensors: dict[str, torch.Tensor] = {}

        def allocate(path: layout.Path, slot: Slot) -> torch.Tensor:
            live = like(path)
            if isinstance(live, DTensor) and tuple(live.shape) == slot.shape:
                tensors[slot.key] = torch.empty_like(live, dtype=slot.dtype, requires_grad=False)
            else:  # What has a live twin is copied into it later. The rest goes back to where it was.
                home = device if slot.on_gpu and live is None else "cpu"
                tensors[slot.key] = torch.empty(slot.shape, dtype=slot.dtype, device=home)
            return tensors[slot.key]

        state = layout.transform(skeleton, Slot, allocate)
        self.control_group.on_all_ranks(lambda: _load_tensors(tensors, self.path))
        return state


class _Storage(dcp.FileSystemReader):
    """Reads `.metadata` as the checkpoint's other pickles are read. torch's own reader would trust it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._metadata: dcp.Metadata = PickledFile.read(path / layout.METADATA).load()

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata


class _TensorPlanner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: dcp.ReadItem, value: Any) -> None:
        """torch would unpickle these, and orch stores none."""
        raise OrchError(f"{read_item.dest_index.fqn} is not a tensor")


def _load_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    storage, planner = _Storage(path), _TensorPlanner(flatten_state_dict=False)
    try:
        dcp.load(tensors, storage_reader=storage, planner=planner, no_dist=True)
    except dcp.CheckpointException as error:
        raise OrchError(
            f"{path} can't be loaded: {next(iter(error.failures.values()))[0]}"
        ) from None


def _open_newest(candidates: list[Path], control_group: ControlGroup) -> StoredCheckpoint:
    damaged: dict[Path, str] = {}
    for path in candidates:
        findings = control_group.on_all_ranks(
            lambda path=path: checkpoints.find_damage(path, control_group.rank, control_group.size)  # type: ignore[misc]
        )
        if damage := next(filter(None, findings), None):
            damaged[path] = damage
            continue
        manifest, state = control_group.on_rank_zero(
            lambda path=path: (
                checkpoints.read_manifest(path),
                PickledFile.read(path / layout.STATE),
            )  # type: ignore[misc]
        )
        for bad, why in damaged.items():
            if bad.exists():
                logger.warning(
                    "The checkpoint %s is damaged (%s), so %s is used.", bad, why, path.name
                )
        return StoredCheckpoint(path, manifest, state.load(), list(damaged), control_group)
    listed = some(f"{path.name} ({why})" for path, why in damaged.items())
    raise RunFailure(
        Reason.DAMAGED_CHECKPOINTS,
        f"No checkpoint in {candidates[0].parent} is whole: {listed}. orch won't start again from scratch by itself: "
        "restore one from a backup, or use --clear.",
    )


def read_newest(
    source: Path, control_group: ControlGroup, use: Callable[[StoredCheckpoint], T]
) -> T | None:
    """Call `use` on the newest good checkpoint of an XP's folder, or on a checkpoint's folder. None if there is none.

    An XP that is training deletes old checkpoints, perhaps the one being read. The read then starts over.
    """

    def candidates() -> list[Path]:
        return checkpoints.checkpoints_at(source)

    tries = 0
    while found := control_group.on_rank_zero(candidates):
        try:
            return use(_open_newest(found, control_group))
        except (OrchError, FileNotFoundError):
            tries += 1
            if tries == _TRIES or control_group.on_rank_zero(candidates) == found:
                raise
    return None


def mismatches(saved: Mapping[str, Any], live: Mapping[str, Any]) -> list[str]:
    """How a module's saved state differs from what the module has."""
    problems = []
    if missing := [name for name in live if name not in saved]:
        problems.append(f"missing from the checkpoint: {some(missing, 20)}")
    if extra := [name for name in saved if name not in live]:
        problems.append(f"only in the checkpoint: {some(extra, 20)}")
    shapes = [
        f"{name} is {tuple(saved[name].shape)} in the checkpoint and {tuple(tensor.shape)} here"
        for name, tensor in live.items()
        if name in saved
        and isinstance(tensor, torch.Tensor)
        and tuple(saved[name].shape) != tuple(tensor.shape)
    ]
    return problems + shapes[:20] + [f"and {len(shapes) - 20} more shapes"] * (len(shapes) > 20)
