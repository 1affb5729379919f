"""An XP's history: the metrics of each epoch, and a summary of them for tables of many XPs."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import RecordError
from ..util import records
from . import files, sidecars
from .results import result_metrics

Epoch = dict[str, Any]
"""A mapping from stage to metrics."""


class HistorySummary(NamedTuple):
    """How many epochs a history has, and each stage's newest metrics by dotted name."""

    epochs: int
    metrics: dict[str, Any]
    result: Mapping[str, Any] = {}
    """The metrics of the XP's result, by dotted name."""


def _summarize(xp_folder: Path, history: list[Epoch]) -> HistorySummary:
    result = flatten(result_metrics(xp_folder, history))
    return HistorySummary(len(history), newest(history), result)


def _is_history(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(epoch, dict) for epoch in value)


def read_history(xp_folder: Path) -> list[Epoch]:
    """Return an XP's finished epochs, oldest first."""
    history = files.read_json(xp_folder, files.HISTORY) or []
    if not _is_history(history):
        raise RecordError(f"{xp_folder / files.HISTORY} can't be read: it is not a list of epochs")
    return history


def write_summary(xp_folder: Path) -> None:
    """Store the summary of an XP's history, if it has a readable one."""
    with suppress(OSError, ValueError, RecursionError, RecordError):
        source = records.read_bytes(xp_folder / files.HISTORY)
        history = json.loads(source)
        if _is_history(history):
            summary = _summarize(xp_folder, history)._asdict()
            if not summary["result"]:
                del summary["result"]
            line = json.dumps(summary)
            sidecars.write(f"{xp_folder}/{files.HISTORY_SIDECAR}", source, [line])


def read_summary(xp_folder: Path) -> HistorySummary:
    """Return the summary of an XP's history as it is now. Without a sidecar, all is parsed."""
    lines = sidecars.read(f"{xp_folder}/{files.HISTORY_SIDECAR}", f"{xp_folder}/{files.HISTORY}")
    if lines:
        return HistorySummary(**json.loads(lines[0]))
    return _summarize(xp_folder, read_history(xp_folder))


def flatten(metrics: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested metrics by dotted name."""
    flat = {}
    for key, value in metrics.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Return nested metrics together. Of two values for a name, the new one stays."""
    both = old | new
    for key in old.keys() & new.keys():
        if isinstance(old[key], dict) and isinstance(new[key], dict):
            both[key] = merged(old[key], new[key])
    return both


def newest(history: Iterable[Epoch]) -> dict[str, Any]:
    """Return each stage's newest metrics, by dotted name."""
    return flatten({stage: metrics for epoch in history for stage, metrics in epoch.items()})


def is_number(value: Any) -> bool:
    """Whether a value is an int or a float. A bool is neither."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def as_float(number: float) -> float:
    """Return a number as a float. JSON has whole numbers so large that they become infinite."""
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def is_finite(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return is_number(value) and math.isfinite(as_float(value))


def best_place(values: Sequence[Any], mode: str | None) -> int | None:
    """Return the index of the first highest finite value for the mode "max", else the lowest."""
    finite = (index for index, value in enumerate(values) if is_finite(value))
    best = max if mode == "max" else min
    return best(finite, key=values.__getitem__, default=None)
