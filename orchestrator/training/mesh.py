"""A rank's place in the layout. Without one, every rank is a replica of its own, and all of this is free."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from ..config.layout import Parallel
from ..errors import UsageError
from .metrics import Step, as_step
from .torch_internals import flattened


def whole(value: Any) -> Any:
    """A result that tensor parallelism has left in pieces, as an ordinary tensor. Its ranks call this together."""
    return value.full_tensor() if isinstance(value, DTensor) else value


class Mesh:
    """Ranks are numbered with tp varying fastest, then ep, cp, the rest of dp, and pp. So those that talk most are
    neighbours."""

    def __init__(self, layout: Parallel | None = None, rank: int = 0, size: int = 1) -> None:
        self.layout = layout = layout or Parallel()
        self.rank, self.size = rank, size
        self.data_size = size // layout.replica_ranks
        rest, self.tp_rank = divmod(rank, layout.tp)
        rest, ep_rank = divmod(rest, layout.ep)
        rest, self.cp_rank = divmod(rest, layout.cp)
        self.pp_rank, outer = divmod(rest, self.data_size // layout.ep)
        self.data_rank = outer * layout.ep + ep_rank
        """Ranks with the same one get the same samples."""
        self.first_of_replica = (outer * layout.cp * layout.ep + ep_rank) * layout.tp
        self.counts = self.tp_rank == self.pp_rank == 0
        """Whether this rank's steps go into the metrics. The others' are copies."""
        self.leads_stage = rank % (size // layout.pp) == 0
        self.elsewhere: dict[str, torch.Tensor] = {}
        """The model's state that other pipeline ranks hold, on the meta device."""
        self.devices: DeviceMesh
        self.dense: DeviceMesh
        """The ranks that use the same weights as this one, experts aside."""
        self.sparse: DeviceMesh
        """Those that use the same experts."""
        self._has_cut = False

    def data_ranks(self) -> list[int]:
        """The `data_rank` of each rank."""
        return [Mesh(self.layout, rank, self.size).data_rank for rank in range(self.size)]

    def connect(self, device: torch.device) -> None:
        """Make the device mesh. Its dimension `alone` has size 1, and is what DDP shards over."""
        layout = self.layout
        sizes = {
            "pp": layout.pp,
            "outer": self.data_size // layout.ep,
            "cp": layout.cp,
            "ep": layout.ep,
        }
        sizes |= {"alone": 1, "tp": layout.tp}
        self.devices = init_device_mesh(
            device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes)
        )
        self.dense = flattened(self.devices["outer", "cp", "ep"], "dense")
        self.sparse = (
            flattened(self.devices["outer", "cp"], "sparse") if layout.ep > 1 else self.dense
        )

    def cut(self, tensor: torch.Tensor, dim: int = 1) -> torch.Tensor:
        """This rank's part of a sequence. Under cp, `step` cuts its inputs, their positions and its targets."""
        self._has_cut = True
        if (length := tensor.shape[dim]) % (parts := self.layout.cp):
            raise UsageError(
                f"A sequence of {length} doesn't divide by parallel.cp={parts}. Pad it to a multiple."
            )
        return tensor if parts == 1 else tensor.chunk(parts, dim)[self.cp_rank]

    def join(self, tensor: torch.Tensor, dim: int = 1) -> torch.Tensor:
        """The whole of a model's output, which tp and cp may have left in pieces. It carries no gradient."""
        tensor = whole(tensor).detach()
        if self.layout.cp == 1:
            return tensor
        parts = [
            torch.empty_like(tensor, memory_format=torch.contiguous_format)
            for _ in range(self.layout.cp)
        ]
        torch.distributed.all_gather(parts, tensor.contiguous(), self.devices.get_group("cp"))
        return torch.cat(parts, dim)

    def sum_in_stage(self, tensor: torch.Tensor) -> None:
        """Sum in place over the ranks that run the same layers on other tokens."""
        if self.data_size * self.layout.cp > 1:
            torch.distributed.all_reduce(
                tensor, group=self.dense.get_group() if self.layout.is_split else None
            )

    def sharded_loss(self) -> AbstractContextManager[Any]:
        """Inside, `cross_entropy` and its backward pass take logits that tp has split along the vocabulary."""
        if self.layout.tp == 1:
            return nullcontext()
        from torch.distributed.tensor.parallel import loss_parallel

        return loss_parallel()

    def take_step(self, function: Callable[[Any], Any], batch: Any) -> Step:
        self._has_cut = False
        step = as_step(function(batch))
        if self.layout.cp > 1 and not self._has_cut:
            raise UsageError(
                f"With parallel.cp={self.layout.cp}, each rank must take its own part of the sequence, and step() "
                "didn't. Pass its inputs, positions and targets through self.runtime.mesh.cut()."
            )
        if self.layout.tp == 1:
            return step
        return Step(
            whole(step.loss),
            whole(step.weight),
            {key: whole(value) for key, value in step.metrics.items()},
        )

    def run_step(self, function: Callable[[Any], Any], batch: Any) -> Step:
        """For a batch that isn't trained on."""
        with self.sharded_loss():
            return self.take_step(function, batch)
