"""An update's micro-batches, run through torch's pipeline schedules."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from ...errors import UsageError
from ..mesh import Mesh
from ..torch_internals import tree_leaves

Forward = Callable[[int, int, torch.Tensor], torch.Tensor]
"""From a stage, a micro-batch's number and what the stage before has sent, to activations or the loss."""


def shapes_of(batch: Any) -> list[tuple[int, ...]]:
    return [tuple(leaf.shape) for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor)]


class _Work(nn.Module):
    """Every schedule gives a stage its micro-batches in order."""

    def __init__(self, stage: int) -> None:
        super().__init__()
        self.stage, self.done = stage, 0
        self.compute: Forward

    def forward(self, received: torch.Tensor) -> torch.Tensor:
        self.done += 1
        return self.compute(self.stage, self.done - 1, received)


class _Stage(PipelineStage):
    before_backward: Callable[[int, bool], None]

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        self.before_backward(self.stage_index, bwd_chunk_id + 1 == self.chunks)
        super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)


class Pipeline:
    def __init__(
        self,
        mesh: Mesh,
        own: Sequence[int],
        boundaries: Sequence[torch.Tensor],
        batches: Sequence[Any],
        device: torch.device,
        before_backward: Callable[[int, bool], None],
    ) -> None:
        """torch is told the `boundaries`. To find them itself, it would run each start's first micro-batch twice."""
        self._shapes, self._works = shapes_of(batches[0]), [_Work(stage) for stage in own]
        self._nothing = torch.zeros(len(batches), device=device)
        loss = torch.zeros((), requires_grad=True)
        passed = [
            self._nothing[:1],
            *(one.detach().requires_grad_() for one in boundaries[:-1]),
            loss,
        ]
        group, stages = mesh.devices.get_group("pp"), []
        for work in self._works:
            given, result = passed[work.stage : work.stage + 2]
            stages.append(
                _Stage(work, work.stage, len(boundaries), device, given, result, group=group)
            )
            stages[-1].before_backward = before_backward
        options: dict[str, Any] = {"loss_fn": lambda loss, _: loss, "scale_grads": False}
        self._schedule: Any
        # torch's 1F1B refuses fewer micro-batches than stages. Its GPipe would have the last keep all their logits.
        if len(stages) > 1 or len(batches) < len(boundaries):
            self._schedule = ScheduleInterleaved1F1B(list(stages), len(batches), **options)
        else:
            self._schedule = Schedule1F1B(stages[0], len(batches), **options)

    def run(self, batches: Sequence[Any], forward: Forward) -> None:
        for shapes in map(shapes_of, batches):
            if shapes != self._shapes:
                raise UsageError(
                    f"A pipeline needs batches of one shape, and got {shapes} after {self._shapes}. "
                    "Have collate() pad them to a fixed size, or set parallel.pp=1."
                )
        for work in self._works:
            work.done, work.compute = 0, forward
        try:
            self._schedule.step(self._nothing, target=self._nothing, return_outputs=False)
        except (
            RuntimeError
        ) as error:  # torch wraps the cause in one that only lists the stage's inputs.
            if error.__cause__ and "failed to run" in str(error).replace("Failed", "failed"):
                raise error.__cause__ from None
            raise
