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
from ..metrics import Meter, merge
from ..optimizers import (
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


def _as_built(scheduler: LRScheduler) -> dict[str, str]:
    """A scheduler's state as text that is the same in every process."""
    return {
        key: re.sub(r" at 0x\w+", "", repr(item)) for key, item in scheduler.state_dict().items()
    }


class SolverState:
    """What `register_stateful` has named. Random generators among it are each rank's own."""

    def __init__(self, solver: "Solver") -> None:
        self._solver = solver
        self._schedules: dict[str, dict[str, str]] = {}
        self._built_with: dict[str, list[dict[str, Any]]] = {}

    def _values(self) -> dict[str, Any]:
        sources = self._solver.stateful.sources.items()
        return {
            name: getattr(source.owner, source.name)
            for name, source in sources
            if hasattr(source, "owner")
        }

    def _parameters(self) -> dict[str, nn.Parameter]:
        modules = {
            name: value for name, value in self._values().items() if isinstance(value, nn.Module)
        }
        return {
            f"{name}/{key}": value
            for name in reversed(modules)
            for key, value in modules[name].named_parameters()
        }

    def optimizers(self) -> list[Optimizer]:
        return [value for value in self._values().values() if isinstance(value, Optimizer)]

    def only_for_training(self) -> list[str]:
        """The names of the state that a model in use has no need of."""
        own = [
            name
            for name, value in self._values().items()
            if isinstance(value, Optimizer | LRScheduler)
        ]
        return [*own, *_OPTIONAL, "best_state"]

    def note_optimizers(self) -> None:
        for name, value in self._values().items():
            if isinstance(value, Optimizer):
                self._built_with.setdefault(name, hyperparameters(value))
            elif isinstance(value, LRScheduler):
                self._schedules.setdefault(name, _as_built(value))

    def shared(self) -> dict[str, Any]:
        names, state = {id(value): key for key, value in self._parameters().items()}, {}
        for name, value in self._values().items():
            if isinstance(value, Optimizer):
                state[name] = optimizer_state(value, names, self._built_with[name])
            elif isinstance(value, LRScheduler):
                state[name] = {"state": value.state_dict(), "built_with": self._schedules[name]}
            elif not is_generator(value):
                state[name] = self._solver.stateful.sources[name].state_dict()
        sources = self._solver.stateful.sources
        if write_only := [
            name for name in sources if name not in self._values() and not name.startswith("xp.")
        ]:
            state[_WRITE_ONLY] = {name: sources[name].state_dict() for name in write_only}
        return state

    def own(self) -> dict[str, Any]:
        accumulation = self._solver.orch_updates.accumulation
        objects = {
            "paths": accumulation.paths,
            "states": accumulation.objects.states() if accumulation.paths else {},
        }
        objects = layout.transform(objects, torch.Tensor, lambda _, tensor: tensor.cpu())
        return {
            "meter": self._solver.meter.totals(),
            "generators": self.generators(),
            "metric_objects": objects,
        }

    def generators(self) -> dict[str, Any]:
        return {
            name: generator_state(value)
            for name, value in self._values().items()
            if is_generator(value)
        }

    def load_generators(self, states: Mapping[str, Any]) -> None:
        for name, value in self._values().items():
            if name in states and is_generator(value):
                load_generator_state(value, states[name])

    def model_keys(self) -> set[str]:
        return {f"model/{name}" for name in weights_of(self._solver.model)}

    def replicated_keys(self, state: Mapping[str, Any]) -> set[str]:
        """The model's parameters and what is shaped after them. Buffers may differ between ranks."""
        keys = {f"model/{name}" for name, _ in self._solver.model.named_parameters()}
        for key in list(keys):
            keys.update(
                f"{copy}/weights/{key.removeprefix('model/')}" for copy in ("ema", "best_state")
            )
            for optimizer in self._built_with:
                keys.update(
                    f"{optimizer}/state/{key}/{part}"
                    for part in state[optimizer]["state"].get(key, ())
                )
        return keys

    def _like(self) -> Any:
        """For a path in the state, the live tensor that its value is sharded as."""
        weights, parameters = weights_of(self._solver.model), self._parameters()

        def like(path: layout.Path) -> torch.Tensor | None:
            if path[0] in ("model", "ema", "best_state"):
                return weights.get(path[-1])
            return (
                parameters.get(path[2]) if path[0] in self._built_with and len(path) == 4 else None
            )

        return like

    def _check_fit(
        self, saved: Mapping[str, Any], live: Mapping[str, Any], name: str, stored: StoredCheckpoint
    ) -> None:
        elsewhere = self._solver.runtime.mesh.elsewhere if name == "model" else {}
        if problems := mismatches(saved, {**live, **elsewhere}):
            listed = "".join(f"\n  - {problem}" for problem in problems)
            raise UsageError(
                f"{stored.path} doesn't fit the {name}:{listed}\nUse the config that it was trained with."
            )

    def _read(self, stored: StoredCheckpoint, skeleton: Mapping[str, Any]) -> Any:
        """This rank's part of it."""
        elsewhere = self._solver.runtime.mesh.elsewhere
        of_model = ("model", "ema", "best_state", *self._built_with)
        own = {
            name: layout.without(part, elsewhere) if name in of_model else part
            for name, part in skeleton.items()
        }
        return stored.load(own, self._like(), self._solver.device)

    def load(
        self, stored: StoredCheckpoint, ignore: Collection[str] = (), is_inherited: bool = False
    ) -> None:
        """Restore everything but `ignore`. `is_inherited` says that the checkpoint is another XP's."""
        solver, values = self._solver, self._values()
        known = {*values, *stored.skeleton, *_OPTIONAL}
        for name in ignore:
            if name not in known:
                raise UsageError(
                    f"There is no state {name!r} to ignore.{did_you_mean(name, known)} There is: {sorted(known)}."
                )
        wanted = [
            name for name, value in values.items() if name not in ignore and not is_generator(value)
        ]
        if missing := [
            name for name in wanted if name not in stored.skeleton and name not in _OPTIONAL
        ]:
            raise OrchError(
                f"{stored.path} has no state for {', '.join(missing)}, which the solver registers. "
                "Use continue_from to take only the weights."
            )
        if unused := [
            name for name in stored.skeleton if name not in (*values, *ignore, _WRITE_ONLY)
        ]:
            logger.warning(
                "The checkpoint has state that this solver doesn't use: %s.", ", ".join(unused)
            )
        skeleton = {name: stored.skeleton[name] for name in wanted if name in stored.skeleton}
        for name in skeleton:
            if isinstance(values[name], nn.Module):
                self._check_fit(skeleton[name], values[name].state_dict(), name, stored)
        state = self._read(stored, skeleton)
        names = {id(value): key for key, value in self._parameters().items()}
        as_built = {optimizer: hyperparameters(optimizer) for optimizer in self.optimizers()}
        # An optimizer needs to know the unfrozen layers, and a scheduler its optimizer.
        for name in sorted(
            state, key=lambda name: (name != "orch_layers", not isinstance(values[name], Optimizer))
        ):
            value = values[name]
            if (
                self._has_new_schedule(name, value, state[name], is_inherited)
                and value.optimizer in as_built
            ):
                steps = state[name]["state"].get("last_epoch", stored.manifest.step)
                replay_schedule(value, steps, as_built[value.optimizer])
            else:
                self._load_one(name, value, state[name], names)
        if solver.ema and "ema" not in state:
            solver.ema.reset()
        if "progress" in state and solver.is_training_run:
            self._load_own(stored)

    def _has_new_schedule(self, name: str, value: Any, state: Any, is_inherited: bool) -> bool:
        """Another XP's may differ in ways that its state doesn't show, such as the horizon inside a lambda."""
        if (
            not isinstance(value, LRScheduler)
            or isinstance(value, ReduceLROnPlateau)
            or "built_with" not in state
        ):
            return False
        return is_inherited or state["built_with"] != self._schedules[name]

    def _load_one(self, name: str, value: Any, state: Any, names: Mapping[int, str]) -> None:
        if isinstance(value, Optimizer):
            unfrozen = self._solver.orch_layers.unfrozen()
            add_later_members(
                value, state, {f"model/{key}": parameter for key, parameter in unfrozen.items()}
            )
            load_optimizer_state(value, state, names, self._built_with[name])
        elif isinstance(value, torch.Tensor):
            if value.shape == state.shape:
                value.detach().copy_(state)
            else:
                self._solver.stateful.sources[name].load_state_dict(state.to(value.device))
        elif isinstance(value, LRScheduler):
            # What it is now built with, such as another patience under resume_from, wins over what it was.
            same = {
                key
                for key, text in self._schedules[name].items()
                if state["built_with"].get(key) == text
            }
            value.load_state_dict(
                {**state["state"], **{k: v for k, v in value.state_dict().items() if k not in same}}
            )
        elif name != "scaler" or state:  # A scaler that was off has no state.
            self._solver.stateful.sources[name].load_state_dict(state)

    def _load_own(self, stored: StoredCheckpoint) -> None:
        control_group, ranks = stored.control_group, stored.manifest.ranks
        if control_group.size != ranks:
            states = stored.of_ranks(range(ranks) if control_group.rank == 0 else [])
        else:
            states = stored.of_ranks([control_group.rank])
        self._solver.meter = Meter(merge(state["meter"] for state in states.values()))
        objects = [
            state["metric_objects"] for state in states.values() if "metric_objects" in state
        ]
        accumulation = self._solver.orch_updates.accumulation
        paths = {name: path for own in objects for name, path in own["paths"].items()}
        accumulation.paths = {
            name: path for name, path in paths.items() if path in accumulation.objects.all
        }
        accumulation.objects.merge([own["states"] for own in objects])
        first = self._solver.runtime.mesh.first_of_replica  # Its ranks must draw alike.
        for state in stored.of_ranks([first] if first < ranks else []).values():
            self.load_generators(state["generators"])

    def assign_weights(self, stored: StoredCheckpoint, weights: Mapping[str, Any]) -> None:
        """`weights` are a part of the checkpoint's skeleton, and must fit the model."""
        own = weights_of(self._solver.model)
        self._check_fit(weights, own, "model", stored)
        copy_weights(own, self._read(stored, {"model": weights})["model"])

    def load_best_weights(self, stored: StoredCheckpoint) -> str:
        """Give the model the checkpoint's best weights, and return words for which those were."""
        saved = stored.skeleton
        if saved["best_state"]["weights"]:
            best = saved["best_state"]
            weights, words = (
                best["weights"],
                f"best weights ({best['metric']}={best['value']:.4g}, epoch {best['epoch']})",
            )
        elif "ema" in saved:
            weights, words = saved["ema"]["weights"], "EMA weights (it has no best state)"
        else:
            weights = {
                k: v for k, v in saved["model"].items() if isinstance(v, layout.Slot | torch.Tensor)
            }
            words = "last weights (it has no best state)"
        self._solver.take_weights(stored, weights)
        if self._solver.ema:
            self._solver.ema.reset()
        return words
