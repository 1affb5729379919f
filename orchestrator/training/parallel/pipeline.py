"""An update's micro-batches, run through torch's pipeline schedules."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from ...errors import UsageError
from ..mesh import Mesh
from ..torch_internals import tree_leaves
from .stages import PipelineStages

StageForward = Callable[[int, int, torch.Tensor], torch.Tensor]
"""From a stage, a micro-batch's index and what the stage before sent, to activations or a loss."""


def _shapes_of(batch: Any) -> list[tuple[int, ...]]:
    return [tuple(leaf.shape) for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor)]


class _StageModule(nn.Module):
    """What torch runs as a stage. It counts the micro-batches, which come in order."""

    compute: StageForward

    def __init__(self, stage: int) -> None:
        super().__init__()
        self.stage = stage
        self.done = 0

    def forward(self, received: torch.Tensor) -> torch.Tensor:
        self.done += 1
        return self.compute(self.stage, self.done - 1, received)


class _HookedStage(PipelineStage):
    """Calls `before_backward` with its index, and with whether the micro-batch is the last."""

    before_backward: Callable[[int, bool], None]

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        self.before_backward(self.stage_index, bwd_chunk_id + 1 == self.chunks)
        super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)


class Pipeline:
    """torch's 1F1B schedule over this rank's stages, for micro-batches shaped like `batches`."""

    def __init__(
        self,
        mesh: Mesh,
        stages: PipelineStages,
        batches: Sequence[Any],
        device: torch.device,
        before_backward: Callable[[int, bool], None],
    ) -> None:
        self._shapes = _shapes_of(batches[0])
        self._modules = [_StageModule(stage) for stage in stages.held]
        self._dummy = torch.zeros(len(batches), device=device)
        """The input and the target that torch splits. Each stage has the real batches already."""
        # torch is told what passes between stages. To find out, it would run a micro-batch twice.
        activations = [tensor.detach().requires_grad_() for tensor in stages.boundaries[:-1]]
        passed = [self._dummy[:1], *activations, torch.zeros((), requires_grad=True)]
        group = mesh.devices.get_group("pp")
        held: list[Any] = []
        for module in self._modules:
            given, result = passed[module.stage : module.stage + 2]
            stage = _HookedStage(
                module, module.stage, stages.count, device, given, result, group=group
            )
            stage.before_backward = before_backward
            held.append(stage)
        options: dict[str, Any] = {"loss_fn": lambda loss, _: loss, "scale_grads": False}
        # Plain 1F1B refuses fewer micro-batches than stages, and GPipe would keep all the logits.
        if len(held) > 1 or len(batches) < stages.count:
            self._schedule: Any = ScheduleInterleaved1F1B(held, len(batches), **options)
        else:
            self._schedule = Schedule1F1B(held[0], len(batches), **options)

    def run(self, batches: Sequence[Any], forward: StageForward) -> None:
        """Run the forward and backward passes of all micro-batches."""
        for shapes in map(_shapes_of, batches):
            if shapes != self._shapes:
                raise UsageError(
                    f"A pipeline needs batches of one shape, and got {shapes} after {self._shapes}."
                    " Have collate() pad them to a fixed size, or set parallel.pp=1."
                )
        for module in self._modules:
            module.done, module.compute = 0, forward
        try:
            self._schedule.step(self._dummy, target=self._dummy, return_outputs=False)
        except RuntimeError as error:
            # torch wraps the cause in an error that only lists the stage's inputs.
            if error.__cause__ and "failed to run" in str(error).lower():
                raise error.__cause__ from None
            raise
