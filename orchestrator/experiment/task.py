"""What a mode is asked to do, and what came of it."""

import hashlib
import json
import time
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from ..errors import RecordError, UsageError
from .attempt import EVAL, EXPORT, PREDICT, Attempt

WEIGHTS = ("best", "ema", "last")
RESULT = "result.json"
PREDICTIONS = "predictions.jsonl"
"""Where in its attempt's folder a submitted `predict` without an output file writes."""


def check_code_choice(code: str | None) -> None:
    if code not in (None, "own", "today"):
        raise UsageError(
            f"--code is {code!r}, but must be own, for the code that trained the XP, or today."
        )


@dataclass
class Task:
    """All paths are absolute."""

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
    """Inputs that were given themselves."""
    batch_size: int | None = None
    output: str | None = None
    force: bool = False
    format: str | None = None
    adapter: bool = False
    code: str = "today"
    """Or "own", which trained the XP. Format 1 knew only today's."""

    @property
    def noun(self) -> str:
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
        """Equal requests share their attempts, and so their claim."""
        asked = json.dumps(asdict(self) | {"force": None}, sort_keys=True)
        return f"{self.mode}.{hashlib.sha1(asked.encode()).hexdigest()[:10]}"

    @classmethod
    def of(cls, attempt: Attempt) -> "Task":
        try:
            return cls(
                **{
                    k: v
                    for k, v in (attempt.spec.task or {}).items()
                    if k in cls.__dataclass_fields__
                }
            )
        except TypeError:
            raise RecordError(
                f"{attempt.folder / 'attempt.json'} can't be read: its 'task' is incomplete"
            ) from None


@dataclass
class Done:
    """The record of a task that was carried out."""

    FORMAT = 2

    weights: str
    checkpoint: str
    step: int
    """The checkpoint's."""
    best_epoch: int | None = None
    """The epoch that the weights are from, if they are the best."""
    name: str | None = None
    data: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    count: int | None = None
    """Of predictions."""
    output: str | None = None
    time: float = field(default_factory=time.time)
    code: str = "today"
    attempt: str | None = None
    """The name of the attempt's folder."""
    split: str | None = None
    """What an evaluation read."""

    @property
    def source_text(self) -> str:
        """What an evaluation is of."""
        data = ", ".join(self.data) or (self.split and f"the {self.split} split")
        return self.weights_text + (f", on {data}" if data else "")

    @property
    def weights_text(self) -> str:
        if self.best_epoch:
            return f"best weights (of epoch {self.best_epoch}) as of step {self.step:,}"
        return f"{'EMA' if self.weights == 'ema' else self.weights} weights of step {self.step:,}"
