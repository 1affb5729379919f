"""What may be logged: steps, names, numbers and text."""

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


def whole(value: Any, what: str) -> int:
    with suppress(TypeError):
        if 0 <= (number := operator.index(value)) <= MAX_STEP:
            return number
    raise UsageError(
        f"The {what} to log at is {shorten(repr(value))}, but must be a whole number from 0."
    )


def checked_name(name: Any, what: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_CHARS:
        raise UsageError(
            f"{what} is {shorten(repr(name))}, but must be text of 1 to {MAX_NAME_CHARS} characters."
        )
    return name


def refuse_sharded(value: Any, what: str) -> None:
    """Reading a DTensor gives one rank's part, or starts a collective that the other ranks would never join."""
    if hasattr(value, "full_tensor"):
        raise UsageError(
            f"{what} is spread over the ranks. Call .full_tensor() on it, on every rank, and log that."
        )


def as_number(value: Any) -> float:
    if isinstance(value, str | bytes):
        raise TypeError("text is not a number")
    return float(value.item() if hasattr(value, "item") else value)


def numbers(
    metrics: Any, convert: Callable[[Any], Any] = as_number, prefix: str = ""
) -> dict[str, Any]:
    """The metrics without those that are None. Those of a nested mapping get dotted names."""
    if not isinstance(metrics, Mapping):
        raise UsageError(
            f"log_step got {shorten(repr(metrics))} as its metrics. Give a dict, such as {{'loss': 0.5}}."
        )
    flat = {}
    for key, value in metrics.items():
        name = checked_name(f"{prefix}{key}", "A metric's name")
        if type(value) is float:
            flat[name] = value
        elif isinstance(value, Mapping):
            flat |= numbers(value, convert, f"{name}.")
        elif value is not None:
            refuse_sharded(value, f"The step metric {name!r}")
            try:
                flat[name] = convert(value)
            except (TypeError, ValueError, RuntimeError, OverflowError):
                got = (
                    f"has shape {tuple(value.shape)}"
                    if getattr(value, "shape", ())
                    else f"is {shorten(repr(value))}"
                )
                raise UsageError(
                    f"The step metric {name!r} {got}, but must be one real number. "
                    "For anything else there are log_text, log_image and log_audio."
                ) from None
    if len(flat) > MAX_METRICS:
        raise UsageError(
            f"log_step got {len(flat):,} metrics, and the limit is {MAX_METRICS:,}. Log fewer."
        )
    return flat


def text_bytes(text: Any, what: str) -> bytes:
    if not isinstance(text, str):
        raise UsageError(f"{what} is a {type(text).__name__}, but must be a str.")
    if len(text) > MAX_TEXT_CHARS:
        raise UsageError(
            f"{what} has {len(text):,} characters, and the limit is {MAX_TEXT_CHARS:,}. Log a part of it."
        )
    return masked(text).encode(errors="backslashreplace")
