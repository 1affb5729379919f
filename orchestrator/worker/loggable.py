"""Checking what is logged: steps, names, numbers and text. `what` names the value in an error."""

import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ..errors import UsageError
from ..experiment.history import flatten
from ..experiment.steps import MAX_STEP
from ..text import masked, shorten

METRICS_VARIABLE = "ORCH_METRICS"
MAX_METRICS = 1000
MAX_NAME_CHARS = 200
MAX_DEPTH = 8
MAX_EPOCH = 100_000
MAX_TEXT_CHARS = 10_000_000


def checked_step(value: Any, what: str) -> int:
    """The number of a step or an epoch, as an int."""
    with suppress(TypeError):
        number = operator.index(value)
        if 0 <= number <= MAX_STEP:
            return number
    raise UsageError(
        f"The {what} to log at is {shorten(repr(value))}, but must be a whole number from 0."
    )


def as_whole(value: Any) -> Any:
    """A float such as 3.0 as an int, and anything else as it is."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def checked_epoch(value: Any) -> int | None:
    """The number of an epoch of the history, if one is given."""
    number = None if value is None else checked_step(value, "epoch")
    if number is not None and number > MAX_EPOCH:
        raise UsageError(
            f"The epoch to log at is {number:,}, but must be at most {MAX_EPOCH:,}. "
            "Log so many points as steps."
        )
    return number


def checked_name(name: Any, what: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_CHARS:
        raise UsageError(
            f"{what} is {shorten(repr(name))}, "
            f"but must be text of 1 to {MAX_NAME_CHARS} characters."
        )
    return name


def refuse_sharded(value: Any, what: str) -> None:
    """Refuse a DTensor: reading it gives one rank's part, or starts a collective on one rank."""
    if hasattr(value, "full_tensor"):
        raise UsageError(
            f"{what} is spread over the ranks. "
            "Call .full_tensor() on it, on every rank, and log that."
        )


def as_number(value: Any) -> float:
    """A number, or a tensor or an array of one element, as a float."""
    if isinstance(value, str | bytes):
        raise TypeError("text is not a number")
    return float(value.item() if hasattr(value, "item") else value)


def _not_a_number(name: str, value: Any) -> UsageError:
    shape = getattr(value, "shape", ())
    problem = f"has shape {tuple(shape)}" if shape else f"is {shorten(repr(value))}"
    return UsageError(
        f"The metric {name!r} {problem}, but must be one real number. "
        "For anything else there are log_text, log_image and log_audio."
    )


def _metrics(
    metrics: Mapping[Any, Any],
    convert: Callable[[Any], Any],
    complain: Callable[[str], None] | None,
    prefix: str = "",
    depth: int = 1,
) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in metrics.items():
        name = checked_name(f"{prefix}{key}", "A metric's name")
        if type(value) is float:
            nested[str(key)] = value
        elif isinstance(value, Mapping):
            if depth >= MAX_DEPTH:
                raise UsageError(f"Metrics may be nested {MAX_DEPTH} deep, and these are deeper.")
            if inner := _metrics(value, convert, complain, f"{name}.", depth + 1):
                nested[str(key)] = inner
        elif value is not None:
            refuse_sharded(value, f"The metric {name!r}")
            try:
                nested[str(key)] = convert(value)
            except (TypeError, ValueError, RuntimeError, OverflowError):
                if complain is None:
                    raise _not_a_number(name, value) from None
                complain(f"The metric {name!r} is not a number.")
    return nested


def nested_metrics(
    metrics: Any,
    complain: Callable[[str], None] | None = None,
    convert: Callable[[Any], Any] = as_number,
) -> dict[str, Any]:
    """The metrics, converted, and without those that are None.

    Args:
        metrics: A mapping, which may hold others.
        complain: Is told of each value that is no number. Without it, that is an error.
        convert: Makes a number of a value.
    """
    if not isinstance(metrics, Mapping):
        raise UsageError(
            f"The metrics to log are {shorten(repr(metrics))}. "
            "Give a dict, such as {'loss': 0.5}."
        )
    nested = _metrics(metrics, convert, complain)
    if len(flatten(nested)) > MAX_METRICS:
        raise UsageError(
            f"There are {len(flatten(nested)):,} metrics, and the limit is {MAX_METRICS:,}. "
            "Log fewer."
        )
    return nested


def flat_metrics(metrics: Any, convert: Callable[[Any], Any] = as_number) -> dict[str, Any]:
    """The metrics as `nested_metrics` gives them, by dotted name."""
    return flatten(nested_metrics(metrics, convert=convert))


def text_bytes(text: Any, what: str) -> bytes:
    """A text as it is stored, with secrets masked."""
    if not isinstance(text, str):
        raise UsageError(f"{what} is a {type(text).__name__}, but must be a str.")
    if len(text) > MAX_TEXT_CHARS:
        raise UsageError(
            f"{what} has {len(text):,} characters, and the limit is {MAX_TEXT_CHARS:,}. "
            "Log a part of it."
        )
    return masked(text).encode(errors="backslashreplace")
