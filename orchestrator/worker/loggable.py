"""Checking what is logged: steps, names, numbers and text. `what` names the value in an error."""

import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ..errors import UsageError
from ..experiment.steps import MAX_STEP
from ..text import masked, shorten

MAX_METRICS = 1000
MAX_NAME_CHARS = 200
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
        f"The step metric {name!r} {problem}, but must be one real number. "
        "For anything else there are log_text, log_image and log_audio."
    )


def flat_metrics(
    metrics: Any, convert: Callable[[Any], Any] = as_number, prefix: str = ""
) -> dict[str, Any]:
    """The metrics, converted, with dotted names for nested ones and without those that are None."""
    if not isinstance(metrics, Mapping):
        raise UsageError(
            f"log_step got {shorten(repr(metrics))} as its metrics. "
            "Give a dict, such as {'loss': 0.5}."
        )
    flat = {}
    for key, value in metrics.items():
        name = checked_name(f"{prefix}{key}", "A metric's name")
        if type(value) is float:
            flat[name] = value
        elif isinstance(value, Mapping):
            flat |= flat_metrics(value, convert, f"{name}.")
        elif value is not None:
            refuse_sharded(value, f"The step metric {name!r}")
            try:
                flat[name] = convert(value)
            except (TypeError, ValueError, RuntimeError, OverflowError):
                raise _not_a_number(name, value) from None
    if len(flat) > MAX_METRICS:
        raise UsageError(
            f"log_step got {len(flat):,} metrics, and the limit is {MAX_METRICS:,}. Log fewer."
        )
    return flat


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
