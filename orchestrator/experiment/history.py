"""The metrics in `history.json`, by dotted name."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..errors import RecordError
from ..util import records

Entry = dict[str, Any]
"""One epoch: a mapping from stage to metrics."""


def read_history(path: str) -> list[Entry]:
    history = records.read_json(path) or []
    if not isinstance(history, list) or not all(isinstance(entry, dict) for entry in history):
        raise RecordError(f"{path} can't be read: it is not a list of epochs")
    return history


def last_epoch(path: str) -> tuple[int, Entry]:
    """How many epochs there are, and the last one. Parsing numbers takes most of the time, so the rest is skipped."""
    with suppress(OSError, ValueError, RecursionError):
        data, opening = records.read_bytes(path), b""
        if data.startswith(b"[\n  {"):  # As Dora indents it. No text holds a line break.
            opening = b"\n  {"
        elif (
            data.startswith(b"[{") and data.find(b"[", 1) < 0 and b'": "' not in data
        ):  # No list or text can mimic it.
            opening = b"}, {"
        if opening and (start := data.rfind(opening)) > 1:
            [entry] = json.loads("[" + data[start + len(opening) - 1 :].decode())
            return data.count(opening) + (opening == b"}, {"), entry
    history = read_history(path)
    return len(history), history[-1] if history else {}


def flatten(metrics: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in metrics.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def newest(history: Iterable[Entry]) -> dict[str, Any]:
    """Each stage's newest metrics, by dotted name."""
    return flatten({stage: metrics for entry in history for stage, metrics in entry.items()})


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def as_float(number: float) -> float:
    """JSON has whole numbers that are too large for a float."""
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def is_finite(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return is_number(value) and math.isfinite(as_float(value))


def best_place(values: Sequence[Any], mode: str | None) -> int | None:
    """Where the first of the highest finite values is if the mode is "max", and otherwise of the lowest."""
    finite = (place for place, value in enumerate(values) if is_finite(value))
    return (max if mode == "max" else min)(finite, key=values.__getitem__, default=None)
