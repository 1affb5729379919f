"""An XP's result: what its `main` returned, and the metrics that belong to no step or epoch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import files

FINAL = "final"
"""The stage under which a result goes whose own name is taken."""
_TUPLE, _DICT = "tuple", "dict"


@dataclass
class ResultRecord:
    """The result, as rank 0 of a training attempt writes it."""

    attempt: int
    metrics: dict[str, Any] = field(default_factory=dict)
    """Numbers by name, which may be nested."""
    returned: Any = None
    """What `main` returned, as `to_stored` gives it."""


def read_result(xp_folder: Path) -> ResultRecord | None:
    """Return an XP's result, if it has one."""
    return files.read(xp_folder, files.XP_RESULT, ResultRecord)


def result_metrics(xp_folder: Path, history: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the metrics of an XP's result, under names that hide none of the history's."""
    record = read_result(xp_folder)
    if record is None:
        return {}
    taken = {"epoch", "step"}.union(*history)
    taken |= {name.partition(".")[0] for name in taken}
    clashing = [name for name in record.metrics if name.partition(".")[0] in taken]
    metrics = {name: value for name, value in record.metrics.items() if name not in clashing}
    if clashing:
        stage = FINAL
        while stage in taken or stage in metrics:
            stage += "_"
        metrics[stage] = {name: record.metrics[name] for name in clashing}
    return metrics


def to_stored(value: Any) -> Any:
    """Return plain data as JSON that keeps tuples, and keys that aren't text."""
    if isinstance(value, dict):
        return {_DICT: [[key, to_stored(item)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {_TUPLE: list(map(to_stored, value))}
    return list(map(to_stored, value)) if isinstance(value, list) else value


def _from_stored(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_from_stored, value))
    if not isinstance(value, dict):
        return value
    if _TUPLE in value:
        return tuple(map(_from_stored, value[_TUPLE]))
    return {key: _from_stored(item) for key, item in value[_DICT]}


def returned_value(xp_folder: Path) -> Any:
    """Return what an XP's `main` returned, or None if it has returned nothing.

    Numbers, text, lists, tuples and dicts are as they were. Tensors and arrays are Python's numbers
    or lists, and any other object is None.

    Args:
        xp_folder: The XP's folder, such as `status.folder`.

    Raises:
        RecordError: If the record is damaged.
    """
    record = read_result(xp_folder)
    return _from_stored(record.returned) if record else None
