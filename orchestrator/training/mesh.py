"""A rank's place in the layout of data, tensor, pipeline, context and expert parallelism."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel

from ..config.layout import Parallel
from ..errors import UsageError
from .metrics import Step, StepFunction, as_step
from .torch_internals import flattened


def _full(value: Any) -> Any:
    """A result that tp has left in pieces, as an ordinary tensor. Its ranks call this together."""
    return value.full_tensor() if isinstance(value, DTensor) else value


class Mesh:
    """This rank's coordinates. Without a layout, every rank is a replica of its own.

    Ranks are numbered with tp varying fastest, then ep, cp, the rest of dp, and pp. So those that
    talk most are neighbours.
    """

    devices: DeviceMesh
    """All ranks. `connect` sets it and the next two."""
    dense: DeviceMesh
    """The ranks that use the same weights as this one, experts aside."""
    sparse: DeviceMesh
    """The ranks that use the same experts."""

    def __init__(self, layout: Parallel | None = None, rank: int = 0, size: int = 1) -> None:
        self.layout = layout = layout or Parallel()
        self.rank = rank
        self.size = size
        self.data_size = size // layout.replica_ranks
        rest, self.tp_rank = divmod(rank, layout.tp)
        rest, ep_rank = divmod(rest, layout.ep)
        rest, self.cp_rank = divmod(rest, layout.cp)
        self.pp_rank, outer_rank = divmod(rest, self.data_size // layout.ep)
        self.data_rank = outer_rank * layout.ep + ep_rank
        """Ranks with the same one get the same samples."""
        self.first_of_replica = (outer_rank * layout.cp * layout.ep + ep_rank) * layout.tp
        """The lowest rank that gets the same samples."""
        self.is_counted = self.tp_rank == self.pp_rank == 0
        """Whether this rank's steps go into the metrics. The others' are copies."""
        self.leads_stage = rank % (size // layout.pp) == 0
        """Whether this is the first rank of its pipeline stage."""
        self.elsewhere: dict[str, torch.Tensor] = {}
        """The model's state that other pipeline ranks hold, on the meta device."""
        self._has_cut = False

    def data_ranks(self) -> list[int]:
        """The `data_rank` of each rank."""
        return [Mesh(self.layout, rank, self.size).data_rank for rank in range(self.size)]

    def connect(self, device: torch.device) -> None:
        """Make the device mesh. Its dimension `alone` has size 1, and is what DDP shards over."""
        layout = self.layout
        names = ("pp", "outer", "cp", "ep", "alone", "tp")
        sizes = (layout.pp, self.data_size // layout.ep, layout.cp, layout.ep, 1, layout.tp)
        self.devices = init_device_mesh(device.type, sizes, mesh_dim_names=names)
        self.dense = self.sparse = flattened(self.devices["outer", "cp", "ep"], "dense")
        if layout.ep > 1:
            self.sparse = flattened(self.devices["outer", "cp"], "sparse")

    def cut(self, tensor: torch.Tensor, dim: int = 1) -> torch.Tensor:
        """This rank's part of a sequence under cp, and without cp all of it.

        Args:
            tensor: A step's inputs, their positions or its targets.
            dim: The dimension of the sequence.
        """
        self._has_cut = True
        length, parts = tensor.shape[dim], self.layout.cp
        if length % parts:
            raise UsageError(
                f"A sequence of {length} doesn't divide by parallel.cp={parts}. Pad it to a "
                "multiple."
            )
        return tensor if parts == 1 else tensor.chunk(parts, dim)[self.cp_rank]

    def join(self, tensor: torch.Tensor, dim: int = 1) -> torch.Tensor:
        """The whole of an output that tp and cp may have left in pieces, without its gradient."""
        tensor = _full(tensor).detach()
        if self.layout.cp == 1:
            return tensor
        tensor = tensor.contiguous()
        parts = [torch.empty_like(tensor) for _ in range(self.layout.cp)]
        dist.all_gather(parts, tensor, self.devices.get_group("cp"))
        return torch.cat(parts, dim)

    def sum_in_stage(self, tensor: torch.Tensor) -> None:
        """Sum in place over the ranks that run the same layers on other tokens."""
        if self.data_size * self.layout.cp > 1:
            dist.all_reduce(tensor, group=self.dense.get_group() if self.layout.is_split else None)

    def sharded_loss(self) -> AbstractContextManager[Any]:
        """A context in which `cross_entropy` takes logits that tp has split by vocabulary."""
        return loss_parallel() if self.layout.tp > 1 else nullcontext()

    def take_step(self, function: StepFunction, batch: Any) -> Step:
        """The step of a batch, in ordinary tensors."""
        self._has_cut = False
        step = as_step(function(batch))
        if self.layout.cp > 1 and not self._has_cut:
            raise UsageError(
                f"With parallel.cp={self.layout.cp}, each rank must take its own part of the "
                "sequence, and step() didn't. Pass its inputs, positions and targets through "
                "self.runtime.mesh.cut()."
            )
        loss, weight = _full(step.loss), _full(step.weight)
        return Step(loss, weight, {key: _full(value) for key, value in step.metrics.items()})
