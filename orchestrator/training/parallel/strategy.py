"""The strategy of a split model. FSDP2 holds all its weights, for DDP sharded over one rank."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.optim import Optimizer

from ...config.settings import Fsdp
from ..layers import eval_mode
from ..metrics import Step, StepFunction, detached
from ..optimizers import parameters_of
from ..randomness import derive, preserved_rng, seed_all
from ..runtime import Runtime
from ..strategies import NO_WEIGHT, StepModule, Strategy, scale_gradients
from ..torch_internals import combined, sharded_over
from ..weights import local_shard
from .pipeline import Pipeline
from .stages import PipelineStages


def _copies(gradient: Any, ranks: int) -> int:
    """How many of a stage's `ranks` have the same piece of this gradient."""
    dimensions = zip(gradient.device_mesh.shape, gradient.placements, strict=True)
    return ranks // math.prod(size for size, place in dimensions if not place.is_replicate())


def _dim_to_shard(parameter: torch.Tensor, mesh: DeviceMesh) -> int:
    """0, unless FSDP would have to pad that: 8 experts on 64 ranks would take 8 times the room."""
    shape, ranks = local_shard(parameter).shape, mesh.shape[-1]
    return 1 if len(shape) > 2 and shape[0] % ranks and not shape[1] % ranks else 0


class MeshStrategy(Strategy):
    """Trains a model that is split over the mesh, with DDP or any ZeRO stage across replicas."""

    orch_runs_together = True

    def __init__(
        self, model: nn.Module, runtime: Runtime, fsdp: Fsdp, stages: PipelineStages | None
    ) -> None:
        super().__init__(model, runtime)
        self._mesh = runtime.mesh
        self._stages = stages
        self._zero_stage = fsdp.stage if fsdp.use else 0
        self._roots: dict[int, Any] = {}
        """FSDP's root module for each pipeline stage of this rank."""
        self._expert_modules = nn.ModuleList()
        self._pipeline: Pipeline | None = None
        self._is_inside = False

    def shard(self, blocks: Iterable[nn.Module], experts: Iterable[nn.Module]) -> None:
        """Apply FSDP. Each block is gathered by itself, and a stage's other weights together."""
        policy = MixedPrecisionPolicy()
        if self.runtime.dtype != torch.float32:
            policy = MixedPrecisionPolicy(
                self.runtime.dtype, torch.float32, cast_forward_inputs=False
            )
        dense, sparse = self._mesh.dense, self._mesh.sparse
        if not self._zero_stage:
            alone = self._mesh.devices["alone"]
            dense, sparse = combined(dense, alone), combined(sparse, alone)
        self._expert_modules = nn.ModuleList(experts)
        of_experts = set(self._expert_modules.parameters())
        on_sparse = sharded_over(sparse)

        def place(parameter: nn.Parameter) -> Any:
            if parameter in of_experts:
                return on_sparse(_dim_to_shard(parameter, sparse))
            return Shard(_dim_to_shard(parameter, dense))

        shard = partial(fully_shard, mesh=dense, mp_policy=policy, shard_placement_fn=place)
        for block in blocks:
            shard(block, reshard_after_forward=self._zero_stage == 3)
        for stage in self._stages.held if self._stages else [0]:
            modules = nn.ModuleList(self._stages.modules(stage)) if self._stages else self.model
            self._roots[stage] = StepModule(modules)
            shard(self._roots[stage], reshard_after_forward=False)
        forward = self.model.forward
        self.model.forward = lambda *args, **kwargs: self.call(lambda: forward(*args, **kwargs))

    def call(self, work: Callable[[], Any]) -> Any:
        if self._is_inside:
            return work()
        results = []
        try:
            self._inside(self._roots.values(), lambda: results.append(work()))
        finally:
            self._reshard()
        return results[0]

    def synchronize(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            dist.broadcast(local_shard(tensor), group=self._mesh.dense.get_group(), group_src=0)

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
            if self._stages:
                steps = self._run_pipeline(self._stages, function, batches, samples)
            else:
                steps = self._run_in_turn(function, batches, samples)
        self._reshard()
        self.orch_stop_vote.start()
        if self._stages:
            steps = self._from_last_stage(steps)
        totals = torch.empty(2, device=self.runtime.device)
        totals[0].fill_(sum(step.weight for step in steps))
        totals[1].fill_(sum(step.loss for step in steps))
        mesh.sum_in_stage(totals)
        weight, total_loss = totals

        # FSDP has averaged over the ranks that share a weight. Fewer share an expert, although it
        # has seen the others' tokens too.
        scale_gradients(self._expert_modules.parameters(), 1 / mesh.layout.ep)
        factor = samples * mesh.data_size * mesh.layout.cp / (weight + NO_WEIGHT)
        parameters = parameters_of(optimizer)
        norm = self._grad_norm(parameters) * factor
        if max_norm:
            factor = factor * (max_norm / (norm + 1e-6)).clamp(max=1)
        scale_gradients(parameters, factor)
        return steps, self._step_if_finite(optimizer, total_loss, weight, norm)

    def _reshard(self) -> None:
        for root in self._roots.values():
            for module in root.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()

    def _inside(self, roots: Iterable[Any], work: Callable[[], Any]) -> Any:
        """Do the work as the forward pass of these root modules, which gather their weights."""
        for root in roots:
            work = partial(root, work)
        self._is_inside = True
        try:
            return work()
        finally:
            self._is_inside = False

    def _before_backward(self, stage: int, is_last: bool) -> None:
        """Between micro-batches, keep weights gathered below ZeRO-3, and gradients below ZeRO-2."""
        self._roots[stage].set_requires_gradient_sync(is_last or self._zero_stage >= 2)
        self._roots[stage].set_reshard_after_backward(is_last or self._zero_stage == 3)

    def _take_step(self, function: StepFunction, batch: Any) -> Step:
        with self.runtime.autocast():
            return self._mesh.take_step(function, batch)

    def _run_in_turn(
        self, function: StepFunction, batches: Sequence[Any], samples: int
    ) -> list[Step]:
        """Run each micro-batch's forward and backward pass, and return their steps."""
        steps = []

        def compute_loss(batch: Any) -> torch.Tensor:
            step = self._take_step(function, batch)
            steps.append(detached(step))
            return step.loss / samples

        for number, batch in enumerate(batches, 1):
            loss = self._inside([self._roots[0]], partial(compute_loss, batch))
            self._before_backward(0, is_last=number == len(batches))
            loss.backward()
        return steps

    def _run_pipeline(
        self, stages: PipelineStages, function: StepFunction, batches: Sequence[Any], samples: int
    ) -> list[Step]:
        """Run the micro-batches through the pipeline. Only the last stage returns steps."""
        mesh, device, seed = self._mesh, self.runtime.device, torch.initial_seed()
        steps = []

        def take_step(index: int) -> Step:
            # Each stage runs step() again, and must draw the same before it reaches its blocks.
            seed_all(derive(seed, index), device)
            return self._take_step(function, batches[index])

        def run_stage(stage: int, index: int, received: Any) -> torch.Tensor:
            seed_blocks = partial(seed_all, derive(seed, index, stage, mesh.cp_rank), device)
            result = stages.run(stage, partial(take_step, index), received, seed_blocks)
            if not isinstance(result, Step):
                return result
            steps.append(detached(result))
            return result.loss / samples

        def forward(stage: int, index: int, received: Any) -> torch.Tensor:
            return self._inside([self._roots[stage]], partial(run_stage, stage, index, received))

        if self._pipeline is None:
            self._try_out(stages, partial(take_step, 0))
            self._pipeline = Pipeline(mesh, stages, batches, device, self._before_backward)
        self._pipeline.run(batches, forward)
        return steps

    def _try_out(self, stages: PipelineStages, step: Callable[[], Step]) -> None:
        """Run the model as a whole, to see what its stages pass on. It leaves no trace."""

        def compute_loss() -> float:
            with torch.no_grad(), preserved_rng(self.runtime.device):
                return float(self.call(step).loss)

        with eval_mode(self.model):
            stages.require_separable(compute_loss)

    def _from_last_stage(self, steps: list[Step]) -> list[Step]:
        """The last stage's steps, on all ranks of the pipeline."""
        numbers = []
        for loss, weight, metrics in steps:
            numbers.append(
                (float(loss), float(weight), {key: float(metrics[key]) for key in metrics})
            )
        sent, group = [numbers], self._mesh.devices.get_group("pp")
        last = group.size() - 1
        dist.broadcast_object_list(sent, group=group, group_src=last, device=self.runtime.device)
        return [Step(torch.tensor(loss), weight, metrics) for loss, weight, metrics in sent[0]]

    def _grad_norm(self, parameters: list[nn.Parameter]) -> torch.Tensor:
        """The norm over all ranks. torch's needs one mesh, and knows nothing of other stages."""
        ranks = self._mesh.size // self._mesh.layout.pp
        by_copies: dict[int, list[torch.Tensor]] = {}
        for parameter in parameters:
            if parameter.grad is not None:
                copies = _copies(parameter.grad, ranks)
                by_copies.setdefault(copies, []).append(local_shard(parameter.grad))
        total = torch.zeros((), device=self.runtime.device)
        for copies in sorted(by_copies):
            total += nn.utils.get_total_norm(by_copies[copies]).square() / copies
        dist.all_reduce(total)
        return total.sqrt()
