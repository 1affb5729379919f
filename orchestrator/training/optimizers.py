"""The optimizer and schedule that the config names, and optimizer state by parameter name."""

import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..config import settings
from ..errors import OrchError, UsageError, did_you_mean
from ..text import some

Hyperparameters = list[dict[str, Any]]
"""The settings of each of an optimizer's parameter groups."""

_NOT_HYPERPARAMETERS = ("params", "param_names", "fused", "foreach", "capturable")


def optimizer_class(name: str) -> type[Optimizer]:
    """The class of `torch.optim` with this name, in any case."""
    classes = {
        key.lower(): value
        for key, value in vars(torch.optim).items()
        if isinstance(value, type) and issubclass(value, Optimizer)
    }
    del classes["optimizer"], classes["lbfgs"]
    if name.lower() not in classes:
        raise UsageError(
            f"optim.optimizer is {name!r}, which torch.optim doesn't have."
            f"{did_you_mean(name, classes)} For another, override build_optimizer."
        )
    return classes[name.lower()]


def build_optimizer(
    parameters: Iterable[torch.nn.Parameter], optim: settings.Optim, device: torch.device
) -> Optimizer:
    """The configured optimizer of the parameters that train, with the settings that it takes."""
    make = optimizer_class(optim.optimizer)
    offered: dict[str, Any] = {
        "lr": optim.lr,
        "betas": tuple(optim.betas),
        "momentum": optim.momentum,
        "weight_decay": optim.weight_decay,
    }
    if device.type == "cuda" and make in (torch.optim.Adam, torch.optim.AdamW):
        offered["fused"] = True
    accepted = inspect.signature(make).parameters
    arguments = {key: value for key, value in offered.items() if key in accepted}
    return make([parameter for parameter in parameters if parameter.requires_grad], **arguments)


class Scheduler:
    """Linear warm-up, then the decay that `schedule.name` names. The rate follows from the step."""

    def __init__(
        self, optimizer: Optimizer, schedule: settings.Schedule, total_steps: Callable[[], int]
    ) -> None:
        self._optimizer = optimizer
        self._schedule = schedule
        self._total_steps = total_steps
        self._peak_rates = [group["lr"] for group in optimizer.param_groups]
        self._go_to(0)

    def _factor(self, step: int) -> float:
        name, warmup, floor = self._schedule.name, self._schedule.warmup, self._schedule.min_ratio
        if step < warmup:
            return (step + 1) / warmup
        if name == "constant" or step == warmup:
            return 1.0
        if name == "inverse_sqrt":
            return max(floor, math.sqrt(max(1, warmup) / step))
        done = min(1.0, (step - warmup) / max(1, self._total_steps() - warmup))
        decay = (1 + math.cos(math.pi * done)) / 2 if name == "cosine" else 1 - done
        return floor + (1 - floor) * decay

    def _go_to(self, steps: int) -> None:
        self._steps = steps
        factor = self._factor(steps)
        for group, peak in zip(self._optimizer.param_groups, self._peak_rates, strict=False):
            group["lr"] = peak * factor

    def step(self) -> None:
        self._go_to(self._steps + 1)

    def state_dict(self) -> dict[str, int]:
        return {"steps": self._steps}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._go_to(state["steps"])


def replay_schedule(scheduler: LRScheduler, steps: int, as_built: Hyperparameters) -> None:
    """Bring a new scheduler to `steps`, starting from the hyperparameters `as_built`.

    Most of torch's derive each rate from the one before, so a rate that another schedule has left
    in the optimizer would stay in all that follow.
    """
    for group, values in zip(scheduler.optimizer.param_groups, as_built, strict=False):
        group.update(values)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That the optimizer has not stepped.
        for _ in range(steps):
            scheduler.step()


def follow_direction(scheduler: ReduceLROnPlateau, direction: str) -> None:
    """Have the scheduler agree with `best.mode` on what is better, since it gets `best.metric`."""
    scheduler.mode = direction
    scheduler.best = scheduler.mode_worse = math.inf if direction == "min" else -math.inf


def parameters_of(optimizer: Optimizer) -> list[torch.nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def hyperparameters(optimizer: Optimizer) -> Hyperparameters:
    """The settings of the optimizer's groups, without those that depend on the machine."""
    return [
        {key: value for key, value in group.items() if key not in _NOT_HYPERPARAMETERS}
        for group in optimizer.param_groups
    ]


def _parameter_names(optimizer: Optimizer, names_by_id: Mapping[int, str]) -> list[str]:
    numbered = enumerate(parameters_of(optimizer))
    return [names_by_id.get(id(parameter), f"parameter{index}") for index, parameter in numbered]


def optimizer_state(
    optimizer: Optimizer, names_by_id: Mapping[int, str], built_with: Hyperparameters
) -> dict[str, Any]:
    """The optimizer's state by parameter name, so that it loads in any order of parameters."""
    names = _parameter_names(optimizer, names_by_id)
    remaining = iter(names)
    members = {
        number: dict.fromkeys(itertools.islice(remaining, len(group["params"])))
        for number, group in enumerate(optimizer.param_groups)
    }
    state = optimizer.state_dict()["state"]
    return {
        "state": {names[index]: values for index, values in state.items()},
        "groups": hyperparameters(optimizer),
        "built_with": built_with,
        "members": members,
    }


def add_later_members(
    optimizer: Optimizer, saved: Mapping[str, Any], unfrozen: Mapping[str, Any]
) -> None:
    """Give the optimizer those of the `unfrozen` parameters that it had when it was saved."""
    known = set(parameters_of(optimizer))
    for number, names in saved.get("members", {}).items():
        new = [unfrozen[name] for name in names if name in unfrozen and unfrozen[name] not in known]
        if number < len(optimizer.param_groups):
            optimizer.param_groups[number]["params"] += new
        elif new:
            optimizer.add_param_group({**saved["groups"][number], "params": new})


def _option_names(groups: Hyperparameters) -> set[str]:
    """The names of the settings that tell the kind of optimizer. Schedulers add rates."""
    return {key for group in groups for key in group if "lr" not in key}


def load_optimizer_state(
    optimizer: Optimizer,
    saved: Mapping[str, Any],
    names_by_id: Mapping[int, str],
    built_with: Hyperparameters,
) -> None:
    """Load what `optimizer_state` gave. A hyperparameter that the config has changed stays so."""
    indices = {name: index for index, name in enumerate(_parameter_names(optimizer, names_by_id))}
    unknown = [name for name in saved["state"] if name not in indices]
    is_other_kind = _option_names(saved["built_with"]) - _option_names(built_with)
    if unknown or is_other_kind or len(saved["groups"]) != len(optimizer.param_groups):
        detail = f": {some(unknown)}" if unknown else ""
        raise OrchError(
            f"The checkpoint's optimizer is of another kind or has other parameters{detail}. "
            "Use continue_from to take only the weights."
        )
    groups = optimizer.state_dict()["param_groups"]
    rows = zip(groups, saved["groups"], saved["built_with"], built_with, strict=False)
    for group, stored, old_config, new_config in rows:
        unchanged = [key for key in stored if old_config.get(key) == new_config.get(key)]
        group.update({key: stored[key] for key in unchanged})
        if old_config["lr"] and old_config["lr"] != new_config["lr"]:
            for key in stored.keys() & {"lr", "initial_lr"}:  # As far along its schedule as it was.
                group[key] = stored[key] * new_config["lr"] / old_config["lr"]
    state = {indices[name]: values for name, values in saved["state"].items()}
    optimizer.load_state_dict({"state": state, "param_groups": groups})
