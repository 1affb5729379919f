"""Fingerprinting the data that an attempt uses."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ..experiment.config import Config, to_dictconfig, value_at
from ..snapshot.changes import CurrentInputs
from ..snapshot.data import Data, budget_for_each
from .reads import ReadTracker

MIN_PAUSE_SECONDS = 5
_MAX_PATH_CHARS = 4096


def _possible_paths(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _possible_paths(item)
    elif isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        if "://" not in text and len(text) < _MAX_PATH_CHARS:
            yield text


def paths_in(config: Config, key: str) -> Iterator[str]:
    """The strings under a config key that may be paths."""
    value = value_at(config, key)
    if "${" in str(value):
        from omegaconf import OmegaConf
        from omegaconf.errors import OmegaConfBaseException

        # The user's code meets the same error, if it reads the key.
        with suppress(OmegaConfBaseException):
            value = OmegaConf.select(to_dictconfig(config), key)
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True)
    return _possible_paths(value)


class DataLog:
    """The fingerprints of the data that an attempt has named.

    Files that appear before training begins count as what the attempt has downloaded or prepared.
    """

    def __init__(self, reads: ReadTracker, current: CurrentInputs) -> None:
        self.is_settled = False
        """Training has begun, so a path that has a fingerprint keeps it."""
        self._reads = reads
        self._current = current
        self._fingerprints: dict[str, str] = {}
        self._first_seen: dict[str, Data | None] = {}
        self._started_ns = time.time_ns()
        self._next_rescan = 0.0

    def _scan(self, name: str, known_fingerprint: str) -> None:
        data = self._current.data(str(self._reads.read_at.get(name, name)))
        first_seen = self._first_seen.setdefault(name, data)
        if not data or (first_seen is not None and not first_seen.is_untouched(self._started_ns)):
            return
        if known_fingerprint.startswith(data.stamp()):
            self._fingerprints[name] = known_fingerprint
        else:
            self._fingerprints[name] = data.fingerprint(budget_for_each(len(self._reads.data)))

    def update(
        self, earlier: Mapping[str, str], is_training: bool, is_last: bool
    ) -> dict[str, str]:
        """The fingerprint of each path so far. Those of `earlier` spare reading untouched data."""
        is_due = is_last or is_training or time.monotonic() > self._next_rescan
        rescans = is_due and not self.is_settled
        for name in list(self._reads.data):
            if rescans or name not in self._first_seen:
                with suppress(OSError, ValueError):
                    self._scan(name, self._fingerprints.get(name) or earlier.get(name, ""))
        if rescans:
            self.is_settled = is_training
            elapsed_seconds = (time.time_ns() - self._started_ns) / 1e9
            self._next_rescan = time.monotonic() + max(MIN_PAUSE_SECONDS, elapsed_seconds)
        return dict(self._fingerprints)
