"""The optimizer and schedule that the config names, and optimizer state that doesn't depend on parameter order."""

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

_OF_THE_MACHINE = ("params", "param_names", "fused", "foreach", "capturable")


def optimizer_class(optimizer: str) -> type[Optimizer]:
    kinds = {
        name.lower(): kind
        for name, kind in vars(torch.optim).items()
        if isinstance(kind, type)
        and issubclass(kind, Optimizer)
        and name not in ("Optimizer", "LBFGS")
    }
    kind = kinds.get(optimizer.lower())
    if kind is None:
        raise UsageError(
            f"optim.optimizer is {optimizer!r}, which torch.optim doesn't have."
            f"{did_you_mean(optimizer, kinds)} For another, override build_optimizer."
        )
    return kind


def build_optimizer(
    parameters: Iterable[torch.nn.Parameter], optim: settings.Optim, device: torch.device
) -> Optimizer:
    kind = optimizer_class(optim.optimizer)
    offered = {
        "lr": optim.lr,
        "betas": tuple(optim.betas),
        "momentum": optim.momentum,
        "weight_decay": optim.weight_decay,
    }
    if device.type == "cuda" and kind in (torch.optim.Adam, torch.optim.AdamW):
        offered["fused"] = True
    arguments: Any = {
        key: value for key, value in offered.items() if key in inspect.signature(kind).parameters
    }
    return kind([parameter for parameter in parameters if parameter.requires_grad], **arguments)


class Scheduler:
    """Linear warm-up, then the decay that `schedule.name` names. The rate is a function of the step alone."""

    def __init__(
        self, optimizer: Optimizer, schedule: settings.Schedule, total_steps: Callable[[], int]
    ) -> None:
        self._optimizer, self._schedule, self._total_steps = optimizer, schedule, total_steps
        self._peaks = [group["lr"] for group in optimizer.param_groups]
        self.load_state_dict({"steps": 0})

    def _factor(self, step: int) -> float:
        name, warmup, floor = self._schedule.name, self._schedule.warmup, self._schedule.min_ratio
        if step < warmup:
            return (step + 1) / warmup
        if name == "constant" or step == warmup:
            return 1.0
        if name == "inverse_sqrt":
            return max(floor, math.sqrt(max(1, warmup) / step))
        done = min(1.0, (step - warmup) / max(1, self._total_steps() - warmup))
        return floor + (1 - floor) * (
            (1 + math.cos(math.pi * done)) / 2 if name == "cosine" else 1 - done
        )

    def step(self) -> None:
        self.load_state_dict({"steps": self._steps + 1})

    def state_dict(self) -> dict[str, int]:
        return {"steps": self._steps}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._steps: int = state["steps"]
        factor = self._factor(self._steps)
        for group, peak in zip(self._optimizer.param_groups, self._peaks, strict=False):
            group["lr"] = peak * factor


def hyperparameters(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [
        {key: value for key, value in group.items() if key not in _OF_THE_MACHINE}
        for group in optimizer.param_groups
    ]


def _names(optimizer: Optimizer, names: Mapping[int, str]) -> list[str]:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return [
        names.get(id(parameter), f"parameter{index}") for index, parameter in enumerate(parameters)
    ]


def optimizer_state(
    optimizer: Optimizer, names: Mapping[int, str], built_with: list[dict[str, Any]]
) -> dict[str, Any]:
    """The state by parameter name. `built_with` are the hyperparameters before any step."""
    listed = _names(optimizer, names)
    state = {listed[index]: values for index, values in optimizer.state_dict()["state"].items()}
    names_left = iter(listed)
    members = [
        dict.fromkeys(itertools.islice(names_left, len(group["params"])))
        for group in optimizer.param_groups
    ]
    return {
        "state": state,
        "groups": hyperparameters(optimizer),
        "built_with": built_with,
        "members": dict(enumerate(members)),
    }


def add_later_members(
    optimizer: Optimizer, saved: Mapping[str, Any], unfrozen: Mapping[str, Any]
) -> None:
    """Give the optimizer those of the `unfrozen` parameters that it had taken in when it was saved."""
    known = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    for number, names in saved.get("members", {}).items():
        new = [unfrozen[name] for name in names if name in unfrozen and unfrozen[name] not in known]
        if number < len(optimizer.param_groups):
            optimizer.param_groups[number]["params"] += new
        elif new:
            optimizer.add_param_group({**saved["groups"][number], "params": new})


def replay_schedule(scheduler: LRScheduler, steps: int, as_built: list[dict[str, Any]]) -> None:
    """Bring a new scheduler to `steps`. Most of torch's derive each rate from the one before, so a rate that another
    schedule has left in the optimizer would stay in all that follow. `as_built` are the groups before that."""
    for group, values in zip(scheduler.optimizer.param_groups, as_built, strict=False):
        group.update(values)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That the optimizer has not stepped.
        for _ in range(steps):
            scheduler.step()


def follow_direction(scheduler: ReduceLROnPlateau, direction: str) -> None:
    """It is given the metric that chooses the best state, so better must mean the same to both."""
    scheduler.mode = direction
    scheduler.best = scheduler.mode_worse = math.inf if direction == "min" else -math.inf


def load_optimizer_state(
    optimizer: Optimizer,
    saved: Mapping[str, Any],
    names: Mapping[int, str],
    built_with: list[dict[str, Any]],
) -> None:
    """Load the state. A hyperparameter that the config now sets differently, as with `resume_from`, is the config's."""
    numbers = {name: number for number, name in enumerate(_names(optimizer, names))}
    unknown = [name for name in saved["state"] if name not in numbers]
    kinds = [
        {key for group in groups for key in group if "lr" not in key}
        for groups in (saved["built_with"], built_with)
    ]
    if unknown or len(saved["groups"]) != len(optimizer.param_groups) or kinds[0] - kinds[1]:
        raise OrchError(
            f"The checkpoint's optimizer is of another kind or has other parameters"
            f"{f': {some(unknown)}' * bool(unknown)}. Use continue_from to take only the weights."
        )
    groups = optimizer.state_dict()["param_groups"]
    for group, old, then, now in zip(
        groups, saved["groups"], saved["built_with"], built_with, strict=False
    ):
        group.update({key: value for key, value in old.items() if then.get(key) == now.get(key)})
        if then["lr"] != now["lr"] and then["lr"]:  # As far along its schedule as it was.
            group["lr"] = old["lr"] * now["lr"] / then["lr"]
            if "initial_lr" in old:
                group["initial_lr"] = old["initial_lr"] * now["lr"] / then["lr"]
    state = {numbers[name]: values for name, values in saved["state"].items()}
    optimizer.load_state_dict({"state": state, "param_groups": groups})
