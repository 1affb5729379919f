"""What `orch eval`, `predict` or `export` is asked to do, and the record of what came of it."""

import hashlib
import json
import time
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from typing import Any

from ..errors import RecordError, UsageError
from .attempt import EVAL, EXPORT, PREDICT, Attempt
from .files import SPEC

WEIGHTS = ("best", "ema", "last")


def check_code_choice(code: str | None) -> None:
    """Raise unless this is a value of `--code`."""
    if code not in (None, "own", "today"):
        raise UsageError(
            f"--code is {code!r}, but must be own, for the code that trained the XP, or today."
        )


@dataclass
class Task:
    """The work of a mode's attempt, as the attempt stores it. All paths are absolute."""

    mode: str
    source: str
    """A checkpoint, or an XP's folder for its newest when the work starts."""
    solver: str
    weights: str = "best"
    overrides: list[str] = field(default_factory=list)
    name: str | None = None
    """What an evaluation is recorded as."""
    files: list[str] = field(default_factory=list)
    """The data to evaluate on, or the inputs to predict for."""
    values: list[Any] = field(default_factory=list)
    """The inputs to predict for, if they are in no file."""
    batch_size: int | None = None
    output: str | None = None
    force: bool = False
    format: str | None = None
    adapter: bool = False
    code: str = "today"
    """Or "own", which trained the XP. Format 1 knew only today's."""

    @property
    def noun(self) -> str:
        """The word for it in messages."""
        return {EVAL: "evaluation", PREDICT: "prediction"}.get(self.mode, self.mode)

    @property
    def data(self) -> str | list[str]:
        """What `datasource.evaluate` is set to."""
        return self.files[0] if len(self.files) == 1 else list(self.files)

    @property
    def writes_folder(self) -> bool:
        return self.mode == EXPORT and not str(self.output).endswith(".pt2")

    @cached_property
    def kind(self) -> str:
        """The kind of its attempts. Equal tasks share their attempts, and so their claim."""
        text = json.dumps(asdict(self) | {"force": None}, sort_keys=True)
        return f"{self.mode}.{hashlib.sha1(text.encode()).hexdigest()[:10]}"

    @classmethod
    def of(cls, attempt: Attempt) -> "Task":
        """The task that an attempt has stored."""
        stored = attempt.spec.task or {}
        known = {key.name: stored[key.name] for key in fields(cls) if key.name in stored}
        try:
            return cls(**known)
        except TypeError:
            path = attempt.folder / SPEC
            raise RecordError(f"{path} can't be read: its 'task' is incomplete") from None


@dataclass
class TaskRecord:
    """The record of a task that was carried out."""

    FORMAT = 2

    weights: str
    checkpoint: str
    step: int
    """The checkpoint's step."""
    best_epoch: int | None = None
    """The epoch that the weights are from, if they are the best."""
    name: str | None = None
    data: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    count: int | None = None
    """The number of predictions."""
    output: str | None = None
    time: float = field(default_factory=time.time)
    code: str = "today"
    attempt: str | None = None
    """The name of the attempt's folder."""
    split: str | None = None
    """The splits that an evaluation read."""

    @property
    def source_text(self) -> str:
        """The weights and the data of an evaluation, in words."""
        if self.data:
            return f"{self.weights_text}, on {', '.join(self.data)}"
        if self.split:
            return f"{self.weights_text}, on the {self.split} split"
        return self.weights_text

    @property
    def weights_text(self) -> str:
        """Which weights were used, in words."""
        if self.best_epoch:
            return f"best weights (of epoch {self.best_epoch}) as of step {self.step:,}"
        return f"{self.weights.replace('ema', 'EMA')} weights of step {self.step:,}"
