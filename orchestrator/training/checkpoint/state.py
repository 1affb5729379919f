"""A solver's registered state, as it goes into a checkpoint and comes back."""

import logging
import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ...errors import OrchError, UsageError, did_you_mean
from ..metrics import Meter, merge_totals
from ..optimizers import (
    Hyperparameters,
    add_later_members,
    hyperparameters,
    load_optimizer_state,
    optimizer_state,
    replay_schedule,
)
from ..randomness import generator_state, is_generator, load_generator_state
from ..weights import copy_weights, weights_of
from . import layout
from .reader import StoredCheckpoint, mismatches

if TYPE_CHECKING:
    from ..solver import Solver

logger = logging.getLogger(__name__)

_WRITE_ONLY = "write_only"
_OPTIONAL = ("ema", "scaler", "scheduler", "orch_layers")
"""State that a checkpoint may lack."""
_WITH_WEIGHTS = ("model", "ema", "best_state")


def _as_text(scheduler: LRScheduler) -> dict[str, str]:
    """A scheduler's state as text that is the same in every process."""
    state = scheduler.state_dict()
    return {key: re.sub(r" at 0x\w+", "", repr(value)) for key, value in state.items()}


class SolverState:
    """The attributes that `register_stateful` has named. Random generators are each rank's own.

    A checkpoint also holds the settings that each optimizer and scheduler was built with. When it
    is loaded, a setting that the config has changed since then keeps its new value.
    """

    def __init__(self, solver: "Solver") -> None:
        self._solver = solver
        self._optimizer_settings: dict[str, Hyperparameters] = {}
        self._scheduler_settings: dict[str, dict[str, str]] = {}

    def note_initial_settings(self) -> None:
        """Note the settings of the optimizers and schedulers that have just been registered."""
        for name, value in self._values().items():
            if isinstance(value, Optimizer):
                self._optimizer_settings.setdefault(name, hyperparameters(value))
            elif isinstance(value, LRScheduler):
                self._scheduler_settings.setdefault(name, _as_text(value))

    def _values(self, kind: Any = object) -> dict[str, Any]:
        """The registered attributes of this type by name, without the write-only ones."""
        values = {
            name: getattr(source.owner, source.name)
            for name, source in self._solver.stateful.sources.items()
            if hasattr(source, "owner")
        }
        return {name: value for name, value in values.items() if isinstance(value, kind)}

    def _parameters(self) -> dict[str, nn.Parameter]:
        """The parameters of all registered modules, by "attribute/name"."""
        return {
            f"{name}/{key}": parameter
            for name, module in reversed(self._values(nn.Module).items())
            for key, parameter in module.named_parameters()
        }

    def _names_by_id(self) -> dict[int, str]:
        """Each parameter's name. That in the module which was registered first wins."""
        return {id(parameter): name for name, parameter in self._parameters().items()}

    def optimizers(self) -> list[Optimizer]:
        return list(self._values(Optimizer).values())

    def only_for_training(self) -> list[str]:
        """The names of the state that a model in use has no need of."""
        return [*self._values(Optimizer | LRScheduler), *_OPTIONAL, "best_state"]

    def generators(self) -> dict[str, Any]:
        """The states of the registered random generators."""
        values = self._values().items()
        return {name: generator_state(value) for name, value in values if is_generator(value)}

    def load_generators(self, states: Mapping[str, Any]) -> None:
        for name, value in self._values().items():
            if name in states and is_generator(value):
                load_generator_state(value, states[name])

    # Saving.

    def shared(self) -> dict[str, Any]:
        """The state that all ranks have in common, or hold shards of."""
        sources, values = self._solver.stateful.sources, self._values()
        names_by_id = self._names_by_id()
        state = {}
        for name, value in values.items():
            if isinstance(value, Optimizer):
                state[name] = optimizer_state(value, names_by_id, self._optimizer_settings[name])
            elif isinstance(value, LRScheduler):
                built_with = self._scheduler_settings[name]
                state[name] = {"state": value.state_dict(), "built_with": built_with}
            elif not is_generator(value):
                state[name] = sources[name].state_dict()
        write_only = [name for name in sources if name not in values and not name.startswith("xp.")]
        if write_only:
            state[_WRITE_ONLY] = {name: sources[name].state_dict() for name in write_only}
        return state

    def of_this_rank(self) -> dict[str, Any]:
        """The state that differs between ranks: the epoch's metrics so far, and the generators."""
        metrics = self._solver.orch_updates.stage_metrics
        states = metrics.objects.states() if metrics.paths else {}
        states = layout.transform(states, torch.Tensor, lambda _, tensor: tensor.cpu())
        return {
            "meter": self._solver.meter.totals(),
            "generators": self.generators(),
            "metric_objects": {"paths": metrics.paths, "states": states},
        }

    def model_keys(self) -> set[str]:
        """The keys that the model's tensors have in a checkpoint."""
        return {f"model/{name}" for name in weights_of(self._solver.model)}

    def replicated_keys(self, shared: Mapping[str, Any]) -> set[str]:
        """The keys of the tensors that are equal on all ranks. Buffers may differ."""
        keys = set()
        for name, _ in self._solver.model.named_parameters():
            keys |= {f"model/{name}", f"ema/weights/{name}", f"best_state/weights/{name}"}
            for optimizer in self._optimizer_settings:
                parts = shared[optimizer]["state"].get(f"model/{name}", ())
                keys |= {f"{optimizer}/state/model/{name}/{part}" for part in parts}
        return keys

    # Loading.

    def load(
        self, stored: StoredCheckpoint, ignore: Collection[str] = (), is_inherited: bool = False
    ) -> None:
        """Restore all but `ignore`. `is_inherited` says that the checkpoint is another XP's."""
        solver = self._solver
        skeleton = {name: stored.skeleton[name] for name in self._names_to_load(stored, ignore)}
        for name, module in self._values(nn.Module).items():
            if name in skeleton:
                self._require_fit(skeleton[name], module.state_dict(), name, stored)
        state = self._read(stored, skeleton)
        values = self._values()
        as_built = {optimizer: hyperparameters(optimizer) for optimizer in self.optimizers()}
        # An optimizer needs to know the unfrozen layers, and a scheduler its optimizer.
        first = [name for name in ("orch_layers", *self._values(Optimizer)) if name in state]
        for name in dict.fromkeys([*first, *state]):
            value = values[name]
            if isinstance(value, Optimizer):
                self._load_optimizer(name, value, state[name])
            elif not isinstance(value, LRScheduler):
                self._load_value(name, value, state[name])
            elif self._is_new_schedule(name, value, state[name], is_inherited, as_built):
                steps = state[name]["state"].get("last_epoch", stored.manifest.step)
                replay_schedule(value, steps, as_built[value.optimizer])
            else:
                self._load_scheduler(name, value, state[name])
        if solver.ema and "ema" not in state:
            solver.ema.reset()
        if "progress" in state and solver.is_training_run:
            self._load_rank_states(stored)

    def _names_to_load(self, stored: StoredCheckpoint, ignore: Collection[str]) -> list[str]:
        """The state that the solver and the checkpoint both have. Refuses one that lacks some."""
        values, saved = self._values(), stored.skeleton
        known = {*values, *saved, *_OPTIONAL}
        for name in ignore:
            if name not in known:
                raise UsageError(
                    f"There is no state {name!r} to ignore.{did_you_mean(name, known)} "
                    f"There is: {sorted(known)}."
                )
        wanted = [name for name in values if name not in ignore and not is_generator(values[name])]
        if missing := [name for name in wanted if name not in saved and name not in _OPTIONAL]:
            raise OrchError(
                f"{stored.path} has no state for {', '.join(missing)}, which the solver "
                "registers. Use continue_from to take only the weights."
            )
        if unused := [name for name in saved if name not in (*values, *ignore, _WRITE_ONLY)]:
            names = ", ".join(unused)
            logger.warning("The checkpoint has state that this solver doesn't use: %s.", names)
        return [name for name in wanted if name in saved]

    def _require_fit(
        self, saved: Mapping[str, Any], live: Mapping[str, Any], name: str, stored: StoredCheckpoint
    ) -> None:
        elsewhere = self._solver.runtime.mesh.elsewhere if name == "model" else {}
        if problems := mismatches(saved, {**live, **elsewhere}):
            listed = "".join(f"\n  - {problem}" for problem in problems)
            raise UsageError(
                f"{stored.path} doesn't fit the {name}:{listed}\n"
                "Use the config that it was trained with."
            )

    def _read(self, stored: StoredCheckpoint, skeleton: Mapping[str, Any]) -> Any:
        """Read this rank's part of `skeleton`, with each tensor sharded as its weight is."""
        weights, parameters = weights_of(self._solver.model), self._parameters()

        def like(path: layout.KeyPath) -> torch.Tensor | None:
            if path[0] in _WITH_WEIGHTS:
                return weights.get(path[-1])
            is_optimizer_state = path[0] in self._optimizer_settings and len(path) == 4
            return parameters.get(path[2]) if is_optimizer_state else None

        elsewhere = self._solver.runtime.mesh.elsewhere
        by_weight = (*_WITH_WEIGHTS, *self._optimizer_settings)
        held = {
            name: layout.without(part, elsewhere) if name in by_weight else part
            for name, part in skeleton.items()
        }
        return stored.load(held, like, self._solver.device)

    def _load_optimizer(self, name: str, optimizer: Optimizer, saved: Any) -> None:
        unfrozen = self._solver.orch_layers.unfrozen()
        add_later_members(optimizer, saved, {f"model/{key}": unfrozen[key] for key in unfrozen})
        load_optimizer_state(optimizer, saved, self._names_by_id(), self._optimizer_settings[name])

    def _is_new_schedule(
        self, name: str, scheduler: Any, saved: Any, is_inherited: bool, optimizers: Collection[Any]
    ) -> bool:
        """Whether a scheduler of one of the `optimizers` must be replayed in place of loaded.

        Another XP's may differ in ways that its state doesn't show, such as a horizon in a lambda.
        """
        if isinstance(scheduler, ReduceLROnPlateau) or "built_with" not in saved:
            return False
        has_changed = is_inherited or saved["built_with"] != self._scheduler_settings[name]
        return has_changed and scheduler.optimizer in optimizers

    def _load_scheduler(self, name: str, scheduler: LRScheduler, saved: Any) -> None:
        settings = self._scheduler_settings[name]
        unchanged = {key for key in settings if saved["built_with"].get(key) == settings[key]}
        kept = {key: value for key, value in scheduler.state_dict().items() if key not in unchanged}
        scheduler.load_state_dict({**saved["state"], **kept})

    def _load_value(self, name: str, value: Any, saved: Any) -> None:
        source = self._solver.stateful.sources[name]
        if isinstance(value, torch.Tensor) and value.shape == saved.shape:
            value.detach().copy_(saved)
        elif isinstance(value, torch.Tensor):
            source.load_state_dict(saved.to(value.device))
        elif name != "scaler" or saved:  # A scaler that was off has no state.
            source.load_state_dict(saved)

    def _load_rank_states(self, stored: StoredCheckpoint) -> None:
        """Load what `of_this_rank` gave. If the ranks have changed, rank 0 takes all metrics."""
        solver, group, saved_ranks = self._solver, stored.group, stored.manifest.ranks
        if group.size == saved_ranks:
            states = stored.rank_states([group.rank])
        else:
            states = stored.rank_states(range(saved_ranks) if group.rank == 0 else [])
        solver.meter = Meter(merge_totals(state["meter"] for state in states))
        objects = [state["metric_objects"] for state in states if "metric_objects" in state]
        metrics = solver.orch_updates.stage_metrics
        paths = {name: path for of_rank in objects for name, path in of_rank["paths"].items()}
        metrics.paths = {name: path for name, path in paths.items() if path in metrics.objects.all}
        metrics.objects.load_merged([of_rank["states"] for of_rank in objects])
        first = solver.runtime.mesh.first_of_replica  # The ranks of a replica must draw alike.
        for state in stored.rank_states([first] if first < saved_ranks else []):
            self.load_generators(state["generators"])

    def assign_weights(self, stored: StoredCheckpoint, weights: Mapping[str, Any]) -> None:
        """Load `weights`, a part of the checkpoint's skeleton, into the model."""
        targets = weights_of(self._solver.model)
        self._require_fit(weights, targets, "model", stored)
        copy_weights(targets, self._read(stored, {"model": weights})["model"])

    def load_best_weights(self, stored: StoredCheckpoint) -> str:
        """Give the model the checkpoint's best weights, and return words for which those were."""
        saved, best = stored.skeleton, stored.skeleton["best_state"]
        if best["weights"]:
            weights = best["weights"]
            words = f"best weights ({best['metric']}={best['value']:.4g}, epoch {best['epoch']})"
        elif "ema" in saved:
            weights = saved["ema"]["weights"]
            words = "EMA weights (it has no best state)"
        else:
            tensors = layout.Slot, torch.Tensor
            weights = {
                key: item for key, item in saved["model"].items() if isinstance(item, tensors)
            }
            words = "last weights (it has no best state)"
        self._solver.take_weights(stored, weights)
        if self._solver.ema:
            self._solver.ema.reset()
        return words
