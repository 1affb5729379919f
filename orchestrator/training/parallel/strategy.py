"""The strategy of a split model. FSDP2 holds all of its weights; under DDP it shards them over one rank."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.optim import Optimizer

from ...config.settings import Fsdp
from ..metrics import Step
from ..randomness import derive, preserved_rng, seed_all
from ..runtime import Runtime
from ..strategies import NO_WEIGHT, Caller, StepFunction, Strategy, UpdateResult, detached
from ..torch_internals import combined, sharded_over
from ..weights import local_shard
from .pipeline import Pipeline
from .stages import Stages


def _copies(gradient: Any, ranks: int) -> int:
    """How many of a stage's ranks have the same piece of it."""
    sizes = zip(gradient.device_mesh.shape, gradient.placements, strict=True)
    return ranks // math.prod(size for size, place in sizes if not place.is_replicate())


def _dim_to_shard(parameter: torch.Tensor, mesh: DeviceMesh) -> int:
    """FSDP pads the first dimension to a multiple of the ranks. 8 experts on 64 would take 8 times their size."""
    shape, ranks = local_shard(parameter).shape, mesh.shape[-1]
    return int(len(shape) > 2 and shape[0] % ranks > 0 and shape[1] % ranks == 0)


class MeshStrategy(Strategy):
    orch_runs_together = True

    def __init__(
        self, model: nn.Module, runtime: Runtime, fsdp: Fsdp, stages: Stages | None
    ) -> None:
        super().__init__(model, runtime)
        self._mesh, self._stages = runtime.mesh, stages
        self._zero = fsdp.stage if fsdp.use else 0
        self._roots: dict[int, Any] = {}
        self._experts: list[nn.Module] = []
        self._pipeline: Pipeline | None = None
        self._is_inside = False

    def shard(self, blocks: Iterable[nn.Module], experts: Iterable[nn.Module]) -> None:
        """Each block is gathered by itself. A stage's other weights are gathered for its whole pass."""
        devices, dtype = self._mesh.devices, self.runtime.dtype
        is_mixed = dtype != torch.float32
        policy = (
            MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
            if is_mixed
            else MixedPrecisionPolicy()
        )

        dense, sparse = (
            one if self._zero else combined(one, devices["alone"])
            for one in (self._mesh.dense, self._mesh.sparse)
        )
        self._experts = list(experts)
        of_experts = {one for module in self._experts for one in module.parameters()}
        on_sparse = sharded_over(sparse)

        def place(parameter: nn.Parameter) -> Any:
            if parameter in of_experts:
                return on_sparse(_dim_to_shard(parameter, sparse))
            return Shard(_dim_to_shard(parameter, dense))

        shard = partial(fully_shard, mesh=dense, mp_policy=policy, shard_placement_fn=place)
        for block in blocks:
            shard(block, reshard_after_forward=self._zero == 3)
        for stage in self._stages.own if self._stages else [0]:
            held = (
                nn.ModuleList(self._stages.modules(stage).values()) if self._stages else self.model
            )
            shard(root := Caller(held), reshard_after_forward=False)
            self._roots[stage] = root
        forward = self.model.forward
        self.model.forward = lambda *args, **kwargs: self.call(lambda: forward(*args, **kwargs))

    def _units(self) -> list[FSDPModule]:
        return [
            one
            for root in self._roots.values()
            for one in root.modules()
            if isinstance(one, FSDPModule)
        ]

    def _inside(self, roots: Iterable[Any], work: Callable[[], Any]) -> Any:
        for root in roots:
            work = partial(root, work)
        self._is_inside = True
        try:
            return work()
        finally:
            self._is_inside = False

    def call(self, work: Callable[[], Any]) -> Any:
        if self._is_inside:
            return work()
        results = []
        try:
            self._inside(self._roots.values(), lambda: results.append(work()))
        finally:
            for unit in self._units():
                unit.reshard()
        return results[0]

    def synchronize(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            dist.broadcast(local_shard(tensor), group=self._mesh.dense.get_group(), group_src=0)

    def _before_backward(self, stage: int, is_last: bool) -> None:
        """Between micro-batches, ZeRO-2 keeps the weights gathered, and ZeRO-1 and DDP the gradients too."""
        self._roots[stage].set_requires_gradient_sync(is_last or self._zero >= 2)
        self._roots[stage].set_reshard_after_backward(is_last or self._zero == 3)

    def _run(self, function: StepFunction, batches: Sequence[Any], samples: int) -> list[Step]:
        """The forward and backward passes. Only the last stage has steps."""
        mesh, stages, device, steps = self._mesh, self._stages, self.runtime.device, list[Step]()
        seed = torch.initial_seed()

        def take(number: int) -> Step:
            if (
                stages
            ):  # Each stage runs step() again, and must draw the same before it reaches its blocks.
                seed_all(derive(seed, number), device)
            with self.runtime.autocast():
                return mesh.take_step(function, batches[number])

        def work(stage: int, number: int, received: Any) -> torch.Tensor:
            own_numbers = partial(seed_all, derive(seed, number, stage, mesh.cp_rank), device)
            result = (
                stages.run(stage, partial(take, number), received, own_numbers)
                if stages
                else take(number)
            )
            if not isinstance(result, Step):
                return result
            steps.append(detached(result))
            return result.loss / samples

        def forward(stage: int, number: int, received: Any) -> torch.Tensor:
            return self._inside([self._roots[stage]], partial(work, stage, number, received))

        if stages is None:
            for number in range(len(batches)):
                loss = forward(0, number, None)
                self._before_backward(0, number + 1 == len(batches))
                loss.backward()
            return steps
        if self._pipeline is None:
            self._try_out(stages, partial(take, 0))
            self._pipeline = Pipeline(
                mesh, stages.own, stages.boundaries, batches, device, self._before_backward
            )
        self._pipeline.run(batches, forward)
        return steps

    def _try_out(self, stages: Stages, step: Callable[[], Step]) -> None:
        """Run the model as a whole, to see what its stages pass on. It leaves no trace."""

        def loss() -> float:
            with torch.no_grad(), preserved_rng(self.runtime.device):
                return float(self.call(step).loss)

        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        stages.require_separable(loss)
        for module, mode in modes:
            module.training = mode

    def _from_last_stage(self, steps: list[Step]) -> list[Step]:
        sent = [
            [
                (float(s.loss), float(s.weight), {k: float(v) for k, v in s.metrics.items()})
                for s in steps
            ]
        ]
        group = self._mesh.devices.get_group("pp")
        dist.broadcast_object_list(
            sent, group=group, group_src=group.size() - 1, device=self.runtime.device
        )
        return [Step(torch.tensor(loss), weight, metrics) for loss, weight, metrics in sent[0]]

    def _norm(self, gradients: list[DTensor]) -> torch.Tensor:
        """torch's own needs all gradients on one mesh, and knows nothing of other stages."""
        total, ranks = (
            torch.zeros((), device=self.runtime.device),
            self._mesh.size // self._mesh.layout.pp,
        )
        for copies in {_copies(one, ranks) for one in gradients}:
            pieces = [local_shard(one) for one in gradients if _copies(one, ranks) == copies]
            total += nn.utils.get_total_norm(pieces).square() / copies
        dist.all_reduce(total)
        return total.sqrt()

    def update(
        self,
        optimizer: Optimizer,
        function: StepFunction,
        batches: Sequence[Any],
        samples: int,
        max_norm: float | None,
    ) -> tuple[list[Step], Any]:
        mesh = self._mesh
        optimizer.zero_grad()
        with mesh.sharded_loss():
            steps = self._run(function, batches, samples)
        for unit in self._units():
            unit.reshard()
        self.ballot.open()
        steps = self._from_last_stage(steps) if self._stages else steps
        totals = torch.empty(2, device=self.runtime.device)
        totals[0].fill_(sum(step.weight for step in steps))
        totals[1].fill_(sum(step.loss for step in steps))
        mesh.sum_in_stage(totals)
        weight, total = totals
        # FSDP has averaged over the ranks that share a weight. An expert has fewer, and has seen the others' tokens.
        factor = samples * mesh.data_size * mesh.layout.cp / (weight + NO_WEIGHT)
        gradients: list[Any] = [
            p.grad
            for group in optimizer.param_groups
            for p in group["params"]
            if p.grad is not None
        ]
        _scale(
            (p.grad for module in self._experts for p in module.parameters()), 1 / mesh.layout.ep
        )
        norm = self._norm(gradients) * factor
        _scale(gradients, factor * (max_norm / (norm + 1e-6)).clamp(max=1) if max_norm else factor)
        return steps, self._step(optimizer, UpdateResult(total, weight, norm))


def _scale(gradients: Iterable[torch.Tensor | None], factor: Any) -> None:
    if pieces := [local_shard(one) for one in gradients if one is not None]:
        torch._foreach_mul_(pieces, factor)
