"""What surrounds each update: its metrics, undoing one that is skipped, and unfrozen layers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..errors import UsageError
from ..experiment.attempt import TRAIN
from ..text import some
from .gathering import StageMetrics
from .metric_objects import MetricObjects
from .metrics import Step, StepFunction
from .optimizers import parameters_of
from .stepping import StepRunner
from .weights import local_shard

if TYPE_CHECKING:
    from .solver import Solver


class Updates:
    """Carries out `Solver.optimize`, around the strategy's update."""

    def __init__(self, solver: "Solver") -> None:
        self._solver = solver
        self._buffers = BufferGuard(solver.model)
        batch_size = solver.settings.dataset.batch_size_of(TRAIN)
        self._samples_per_rank = batch_size // solver.runtime.mesh.data_size
        self.stage_metrics = StageMetrics(MetricObjects(solver), gathers=False)
        self._runner = StepRunner(self.stage_metrics)
        self.batch_sizes: Sequence[int | None] = ()
        """The sizes of the micro-batches of the step that is being taken."""

    def optimize(
        self, optimizer: Optimizer, function: StepFunction, batches: Sequence[Any], name: str
    ) -> None:
        solver, strategy = self._solver, self._solver.strategy
        are_the_steps = len(batches) == len(self.batch_sizes)  # The user may pass others.
        sizes = dict(zip(map(id, batches), self.batch_sizes, strict=True)) if are_the_steps else {}

        def run_step(batch: Any) -> Step:
            return self._runner.run(function, batch, sizes.get(id(batch)), name)

        if solver.orch_layers.has_changed():
            self._follow_layers()
        self._buffers.remember()
        strategy.orch_outcome = None  # A strategy of the user's need not set it.
        steps, is_made = strategy.update(
            optimizer, run_step, batches, self._samples_per_rank, solver.settings.optim.max_norm
        )
        if not isinstance(is_made, torch.Tensor) or is_made.is_cpu:
            is_made = bool(is_made)
        self._buffers.restore_unless(is_made)

        result = strategy.orch_outcome
        is_sound = is_made | result.has_overflowed if result else is_made
        solver.progress.note_update(is_sound)
        if is_sound is False or not solver.runtime.mesh.is_counted:
            steps = []
        elif isinstance(is_sound, torch.Tensor):  # On a GPU, which nobody waits for.
            steps = [
                Step(torch.where(is_sound, step.loss, 0), step.weight * is_sound, step.metrics)
                for step in steps
            ]
        if name == "loss":
            solver.progress.has_bare_loss = self._runner.is_bare
        terms = [solver.meter.add(step, name) for step in steps]
        solver.orch_step_log.note_update(name, optimizer, terms, result)

    def _follow_layers(self) -> None:
        """Have the optimizer and the strategy take in what was frozen or unfrozen."""
        solver = self._solver
        unfrozen = solver.orch_layers.unfrozen()
        if unsaved := sorted(unfrozen.keys() - solver.model.state_dict().keys()):
            raise UsageError(
                f"{some(unsaved, 3)} was unfrozen, but the model's state_dict() leaves it out, so "
                "what it learned would be lost. Leave it frozen. With LoRA, set "
                "model.lora.use=false to train it."
            )
        optimizers = solver.state.optimizers()
        known = {parameter for optimizer in optimizers for parameter in parameters_of(optimizer)}
        new = {name: parameter for name, parameter in unfrozen.items() if parameter not in known}
        if new and solver.optimizer and len(optimizers) == len(solver.optimizer.param_groups) == 1:
            solver.optimizer.param_groups[0]["params"] += new.values()
        elif new and optimizers:
            raise UsageError(
                f"{some(list(new), 3)} was unfrozen and is in no optimizer, and there are several "
                "groups that it could join. Give it to its optimizer from the start, frozen or "
                "not, or call add_param_group()."
            )
        solver.strategy.orch_follow_layers()


def _has_values(buffer: torch.Tensor | None) -> bool:
    if buffer is None or nn.parameter.is_lazy(buffer):
        return False
    return buffer.layout == torch.strided


class BufferGuard:
    """Undoes what a skipped update's forward pass did to buffers, such as BatchNorm's statistics.

    It covers the buffers that checkpoints hold. The others are caches.
    """

    def __init__(self, model: nn.Module) -> None:
        stored = model.state_dict().keys()
        self._slots = [
            (module, name)
            for path, module in model.named_modules()
            for name, _ in module.named_buffers(recurse=False)
            if f"{path}.{name}".removeprefix(".") in stored
        ]
        self._copied_slots: list[tuple[nn.Module, str]] = []
        self._copies: list[torch.Tensor] = []
        self._formats: list[Any] = []

    def remember(self) -> None:
        """Copy the buffers, into the last copies if those still fit."""
        self._copied_slots = [slot for slot in self._slots if _has_values(getattr(*slot))]
        buffers = [local_shard(getattr(*slot)) for slot in self._copied_slots]
        formats = [(buffer.shape, buffer.dtype, buffer.device) for buffer in buffers]
        if buffers and formats == self._formats:
            torch._foreach_copy_(self._copies, buffers)
        else:
            self._copies, self._formats = [buffer.clone() for buffer in buffers], formats

    def restore_unless(self, is_made: Any) -> None:
        """Put the copies back unless `is_made`, which may be a GPU tensor and isn't waited for."""
        if is_made is True:
            return
        for (module, name), copy in zip(self._copied_slots, self._copies, strict=True):
            buffer = getattr(module, name)
            shard = None if buffer is None else local_shard(buffer)
            if shard is None or (shard.shape, shard.dtype) != (copy.shape, copy.dtype):
                setattr(module, name, buffer if is_made else copy.clone())
            elif 0 not in buffer.stride():  # An expanded tensor can't be written to.
                torch.where(torch.as_tensor(is_made, device=shard.device), shard, copy, out=shard)
