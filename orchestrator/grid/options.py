"""The keywords of `run_grid`, `launch` and `run`, as objects that check their own values."""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from ..errors import did_you_mean
from ..scheduling.options import Rules, SubmitOptions

Function = TypeVar("Function", bound=Callable[..., Any])
ConfigName = str | os.PathLike[str] | None


def takes_keywords_of(options: type) -> Callable[[Function], Function]:
    """Declare that a function's `**keywords` are the fields of the dataclass `options`.

    Its signature then lists them, for `help` and a notebook's completion, and any other keyword
    is refused with the nearest as a hint.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        parameters = dict(signature.parameters)
        del parameters["keywords"]
        for name, parameter in inspect.signature(options).parameters.items():
            parameters.setdefault(name, parameter)

        @functools.wraps(function)
        def checked(*args: Any, **keywords: Any) -> Any:
            for name in keywords:
                if name not in parameters:
                    hint = did_you_mean(name, parameters)
                    raise TypeError(f"{function.__name__}() has no keyword {name!r}.{hint}")
            return function(*args, **keywords)

        vars(checked)["__signature__"] = signature.replace(parameters=list(parameters.values()))
        return cast(Function, checked)

    return decorate


@dataclass(kw_only=True)
class GridOptions(SubmitOptions):
    """The flags of `orch grid`, which `run_grid` describes."""

    patterns: Sequence[str] = ()
    init: bool = False
    monitor: bool = True
    interval: float | None = None
    trim: int | None = None
    trim_last: bool = False
    all_rows: bool = False
    table: bool = True
    silent: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.patterns, str):
            self.patterns = [self.patterns]
        self.table = self.table and not self.silent
        self.monitor = self.monitor and not (self.dry_run or self.cancel)

    @property
    def only_creates(self) -> bool:
        return self.dry_run and self.init


@dataclass(kw_only=True)
class RunOptions:
    """The flags of `orch run`, which `run` describes."""

    distributed: bool = False
    torchrun: Sequence[str] = ()
    snapshot: bool = False
    clear: bool = False
    yes: bool = True
    on_drift: str | None = None
    on_stale: str | None = None
    code: str | None = None
    rules: Rules = field(init=False)

    def __post_init__(self) -> None:
        # To run a failed XP is to retry it.
        self.rules = Rules(
            retry=True, on_drift=self.on_drift, on_stale=self.on_stale, code=self.code
        )
