"""Writing an XP's result: what its `main` returns, and the metrics of no step or epoch."""

import numbers
from collections.abc import Iterator, Mapping
from contextlib import suppress
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from ..errors import RecordError, UsageError
from ..experiment import files
from ..experiment.attempt import Attempt, has_completed
from ..experiment.history import flatten, is_number, merged
from ..experiment.results import ResultRecord, read_result, to_stored
from ..text import masked
from ..util import records
from . import fence
from .loggable import MAX_DEPTH, MAX_METRICS, MAX_NAME_CHARS

MAX_VALUES = 100_000
MAX_LENGTH = 1000
MAX_TEXT_CHARS = 10_000
MAX_OBJECTIVES = 16
RESULT = "result"


class ResultLog:
    """An XP's result as an attempt adds to it.

    That of an attempt that was cut short is added to. That of one that completed stays only until
    a later attempt logs or returns anything.

    Args:
        attempt: The attempt that holds the claim.
        folder: That of the attempt whose result it is.
    """

    def __init__(self, attempt: Attempt, folder: Path) -> None:
        self._attempt = attempt
        self._folder = folder
        self._is_unwritten = False
        self._own: dict[str, Any] = {}
        self._record = ResultRecord(attempt.number)
        self._has_begun = False

    def _remove(self, *names: str) -> None:
        fence.require_claim(self._attempt)
        for name in names:
            (self._attempt.xp_folder / name).unlink(missing_ok=True)

    def begin(self) -> None:
        """Take over the stored result, or remove it if it is outdated. It is done only once."""
        if self._has_begun:
            return
        self._has_begun = True
        self._record.attempt = int(self._folder.name)
        with suppress(RecordError):
            stored = read_result(self._attempt.xp_folder)
            if stored and has_completed(self._folder.with_name(str(stored.attempt))):
                self._remove(files.XP_RESULT, files.HISTORY_SIDECAR)
            elif stored:
                self._record.metrics = stored.metrics

    def add(self, metrics: dict[str, Any]) -> bool:
        """Add nested metrics. Returns whether that replaces another value of this attempt's."""
        if not metrics:
            return False
        self.begin()
        together = merged(self._record.metrics, metrics)
        if len(flatten(together)) > MAX_METRICS:
            raise UsageError(f"The result can have {MAX_METRICS:,} metrics, and has no room left.")
        self._record.metrics, self._is_unwritten = together, True
        new, own = flatten(metrics), self._own
        self._own = own | new
        return any(repr(own[name]) != repr(new[name]) for name in own.keys() & new.keys())

    def add_returned(self, value: Any) -> None:
        self.begin()
        plain = as_plain(value)
        self._record.returned, self._is_unwritten = to_stored(plain), True
        self._record.metrics = merged(self._record.metrics, as_metrics(plain))

    def write(self) -> None:
        """Store the record if it has changed. Raises `OrchError` if the attempt is superseded."""
        if self._is_unwritten:
            self._remove(files.HISTORY_SIDECAR)  # It has the result too.
            records.write(self._attempt.xp_folder / files.XP_RESULT, self._record)
            self._is_unwritten = False


def as_plain(value: Any) -> Any:
    """Return Python's own numbers, texts and containers. All else, or past a limit, is None."""
    return _plain(value, MAX_DEPTH, iter(range(MAX_VALUES)))


def _plain(value: Any, depth: int, budget: Iterator[int]) -> Any:
    with suppress(Exception):  # It may be any object, and whatever that raises is no failure.
        if isinstance(value, bool):
            return value
        if isinstance(value, numbers.Real):
            is_whole = isinstance(value, numbers.Integral) and abs(int(value)) < 1e308
            return int(value) if is_whole else float(value)  # type: ignore[call-overload]
        if isinstance(value, str | PathLike):
            return masked(str(fspath(value)))[:MAX_TEXT_CHARS]
        if depth:
            return _container(value, depth - 1, budget)
    return None


def _container(value: Any, depth: int, budget: Iterator[int]) -> Any:
    if isinstance(value, Mapping):
        # Not a config, whose interpolations may read secrets.
        if type(value).__module__.startswith("omegaconf"):
            return None
        return {
            _plain(key, 0, budget): _plain(item, depth, budget)
            for (key, item), _ in zip(value.items(), budget, strict=False)
        }
    if isinstance(value, tuple | list) and len(value) <= MAX_LENGTH:
        items = [_plain(item, depth, budget) for item, _ in zip(value, budget, strict=False)]
        return tuple(items) if isinstance(value, tuple) else items
    if not hasattr(value, "tolist") or hasattr(value, "full_tensor"):  # That is one rank's part.
        return None
    if all(size == 1 for size in value.shape):
        return _plain(value.item(), depth, budget)
    is_short_vector = len(value.shape) == 1 and value.shape[0] <= MAX_LENGTH
    return _plain(value.tolist(), depth, budget) if is_short_vector else None


def as_metrics(plain: Any) -> dict[str, Any]:
    """Return the numbers in what `as_plain` gave: a dict's by their keys, and else as `result`."""
    named = plain if isinstance(plain, dict) else {RESULT: plain}
    return _numbers_in(named, iter(range(MAX_METRICS)))


def _numbers_in(named: dict[Any, Any], budget: Iterator[int]) -> dict[str, Any]:
    metrics: dict[str, Any] = {}
    for key, value in named.items():
        if key is None or not 0 < len(str(key)) <= MAX_NAME_CHARS:
            continue
        if isinstance(value, tuple | list) and len(value) <= MAX_OBJECTIVES:
            value = dict(enumerate(value))
        if isinstance(value, dict):
            if inner := _numbers_in(value, budget):
                metrics[str(key)] = inner
        elif is_number(value) and next(budget, None) is not None:
            metrics[str(key)] = value
    return metrics
