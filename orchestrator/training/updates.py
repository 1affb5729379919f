"""What surrounds each update of a solver: its metrics, skipping it whole, and parameters that were unfrozen."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from ..errors import UsageError
from ..experiment.attempt import TRAIN
from ..text import some
from .accumulation import Accumulation, MetricObjects
from .buffers import BufferGuard
from .metrics import Step
from .stepping import Stepper
from .strategies import StepFunction

if TYPE_CHECKING:
    from .solver import Solver


def _unless_skipped(step: Step, finite: torch.Tensor) -> Step:
    """For a GPU, where nobody waits to learn whether the update was made."""
    return Step(torch.where(finite, step.loss, 0), step.weight * finite, step.metrics)


class Updates:
    def __init__(self, solver: "Solver") -> None:
        self._solver, self._buffers = solver, BufferGuard(solver.model)
        self._samples = (
            solver.settings.dataset.batch_size_of(TRAIN) // solver.runtime.mesh.data_size
        )
        self.accumulation = Accumulation(MetricObjects(solver), gathers=False)
        self.stepper = Stepper(self.accumulation)
        self.sizes: Sequence[int | None] = ()
        """Of the batches of the step that is being taken."""

    def optimize(
        self, optimizer: Optimizer, function: StepFunction, batches: Sequence[Any], name: str
    ) -> None:
        solver = self._solver
        sizes = (
            dict(zip(map(id, batches), self.sizes, strict=True))
            if len(batches) == len(self.sizes)
            else {}
        )
        if solver.orch_layers.has_changed():
            self._follow_layers()
        self._buffers.remember()
        solver.strategy.orch_outcome = None  # A strategy of the user's need not set it.

        def step(batch: Any) -> Step:
            return self.stepper.run(function, batch, sizes.get(id(batch)), name)

        max_norm = solver.settings.optim.max_norm
        steps, is_made = solver.strategy.update(optimizer, step, batches, self._samples, max_norm)
        is_made = (
            is_made if isinstance(is_made, torch.Tensor) and not is_made.is_cpu else bool(is_made)
        )
        self._buffers.restore_unless(is_made)
        outcome = solver.strategy.orch_outcome
        is_sound = is_made | outcome.has_overflowed if outcome else is_made
        solver.progress.note_update(is_sound)
        if is_sound is False or not solver.runtime.mesh.counts:
            steps = []
        elif isinstance(is_sound, torch.Tensor):
            steps = [_unless_skipped(step, is_sound) for step in steps]
        if name == "loss":
            solver.progress.has_bare_loss = self.stepper.is_bare
        parts = [solver.meter.add(step, name) for step in steps]
        solver.orch_step_log.note_update(name, optimizer, parts, outcome)

    def _follow_layers(self) -> None:
        """Have the optimizer and the strategy take in what was frozen or unfrozen."""
        solver = self._solver
        optimizers = solver.state.optimizers()
        known = {
            parameter
            for optimizer in optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        unfrozen = solver.orch_layers.unfrozen()
        if unsaved := sorted(unfrozen.keys() - solver.model.state_dict().keys()):
            raise UsageError(
                f"{some(unsaved, 3)} was unfrozen, but the model's state_dict() leaves it out, so what it learned "
                "would be lost. Leave it frozen. With LoRA, set model.lora.use=false to train it."
            )
        new = {name: parameter for name, parameter in unfrozen.items() if parameter not in known}
        if new and solver.optimizer and len(optimizers) == len(solver.optimizer.param_groups) == 1:
            solver.optimizer.param_groups[0]["params"] += new.values()
        elif new and optimizers:
            raise UsageError(
                f"{some(list(new), 3)} was unfrozen and is in no optimizer, and there are several groups that it could "
                "join. Give it to its optimizer from the start, frozen or not, or call add_param_group()."
            )
        solver.strategy.orch_follow_layers()
