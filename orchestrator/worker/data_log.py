"""Fingerprinting the data that an attempt uses."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..experiment.config import Config, to_dictconfig, value_at
from ..snapshot.changes import AtHand
from ..snapshot.data import Data, budget_for_each
from .reads import Reads

MIN_PAUSE_SECONDS = 5


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif (
        isinstance(value, str | os.PathLike)
        and "://" not in (text := os.fspath(value))
        and len(text) < 4096
    ):
        yield text


def paths_in(config: Config, key: str) -> Iterator[str]:
    """The texts under this key that may be paths."""
    value = value_at(config, key)
    if "${" in str(value):
        from omegaconf import OmegaConf
        from omegaconf.errors import OmegaConfBaseException

        with suppress(
            OmegaConfBaseException
        ):  # The user's code meets the same error, if it reads the key.
            value = OmegaConf.select(to_dictconfig(config), key)
            value = (
                OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
            )
    return _texts(value)


class DataLog:
    """Until training begins, files that appear are taken for what the attempt has downloaded or prepared."""

    def __init__(self, reads: Reads, at_hand: AtHand) -> None:
        self._reads, self._at_hand = reads, at_hand
        self._fingerprints: dict[str, str] = {}
        self._first_looks: dict[str, Data | None] = {}
        self._started_ns, self._next_look = time.time_ns(), 0.0
        self.is_settled = False
        """Training has begun, so a path that has been looked at is not looked at again."""

    def note_keys(self, config: Config, keys: Sequence[str]) -> None:
        for key in keys:
            for path in paths_in(config, key):
                self._reads.note_data(path)

    def _look_at(self, name: str, known: str) -> None:
        now = self._at_hand.data(name)
        first = self._first_looks.setdefault(name, now)
        budget = budget_for_each(len(self._reads.data))
        if now and (first is None or first.is_untouched(self._started_ns)):
            self._fingerprints[name] = (
                known if known.startswith(now.stamp()) else now.fingerprint(budget)
            )

    def look(self, earlier: Mapping[str, str], is_training: bool, is_last: bool) -> dict[str, str]:
        """The fingerprint of each path so far. Those of `earlier` spare reading what is untouched."""
        looks_again = not self.is_settled and (
            is_last or is_training or time.monotonic() > self._next_look
        )
        for name in list(self._reads.data):
            if looks_again or name not in self._first_looks:
                with suppress(OSError, ValueError):
                    self._look_at(name, self._fingerprints.get(name) or earlier.get(name, ""))
        if looks_again:
            elapsed = (time.time_ns() - self._started_ns) / 1e9
            self.is_settled, self._next_look = (
                is_training,
                time.monotonic() + max(MIN_PAUSE_SECONDS, elapsed),
            )
        return dict(self._fingerprints)
