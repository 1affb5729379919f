"""Signing a key whose value changes by itself, as with `${now:...}`: it counts as it is written."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from omegaconf import DictConfig, OmegaConf

from ..experiment.config import ABSENT, Config, Exclusions, to_dictconfig, value_at
from ..experiment.expansion import Place, is_interpolation
from .fast.resolution import Branch, Resolution
from .fast.templates import ConfigTemplate, Variant
from .overrides import key_of
from .resolver_calls import (
    MAY_CHANGE,
    Call,
    at_place,
    calls_in,
    changing_answer,
    interpolations_in,
    with_answers,
)
from .signature import ChangedKey

_STAND_INS = (0, "changing")
"""A key changes if it matters which of these its calls give."""
_CONTAINER, _FAILS = object(), object()
_NAME = re.compile(r"[\w-]+")
_MAX_FAILURES = 4
"""A call may lack an argument in the defaults, and get it from the overrides."""


def _dotted(place: Place) -> str:
    return ".".join(map(str, place))


def _shape(text: str) -> str:
    """The text without its numbers, so that a sweep over those asks a resolver only once."""
    return re.sub(r"\b\d+", "0", text)


def _resolve(config: Config, place: Place) -> Any:
    """The value at a place, or _FAILS. A mapping or list is signed as it is written anyway."""
    with suppress(Exception):
        value = Resolution(config, {}, {}).follow((), 0, tuple(map(str, place)))
        return _CONTAINER if type(value) is Branch else value
    with suppress(Exception):
        value = at_place(to_dictconfig(config), place)
        return _CONTAINER if OmegaConf.is_config(value) else value
    return _FAILS


class _Dependents:
    """The keys of one config that depend on its changing calls."""

    def __init__(self, config: Config, calls: list[Call]) -> None:
        self.config, self.calls = config, calls
        self.is_certain = True
        """False if some call couldn't be asked yet."""
        self.suspects = {call.place for call in calls}
        """The places of the calls, and those whose values name any part of a suspect's key."""
        self._names: set[str] = set()
        texts = dict(interpolations_in(config)) if calls else {}
        while names := {str(key) for place in self.suspects for key in place} - self._names:
            self._names |= names
            self.suspects |= {place for place, text in texts.items() if self._names_suspect(text)}
        self._prefixes = [f"{_dotted(place)}." for place in self.suspects]

    def _names_suspect(self, text: str) -> bool:
        return not self._names.isdisjoint(_NAME.findall(text))

    def is_touched_by(self, override: str) -> bool:
        """Whether an override sets a suspect, or may add one."""
        if not self.calls:
            return "${" in override and bool(MAY_CHANGE.search(override))
        key = f"{key_of(override)}."
        if any(prefix.startswith(key) or key.startswith(prefix) for prefix in self._prefixes):
            return True
        return "${" in override

    def changes(self, place: Place, written: Any, config: Config) -> bool:
        """Whether a key changes, in a config that has the same calls as this one."""
        if not is_interpolation(written):
            return False
        if place not in self.suspects and not self._names_suspect(written):
            return False
        first, second = (
            _resolve(with_answers(config, dict.fromkeys(self.calls, stand_in)), place)
            for stand_in in _STAND_INS
        )
        if first is _FAILS and second is _FAILS:
            return _resolve(config, place) is not _FAILS
        return repr(first) != repr(second) and first != second


class ChangingKeys:
    """Corrects what one composer's XPs have changed, so that their signatures hold still."""

    def __init__(self, excluded: Exclusions) -> None:
        self._excluded = excluded
        self._verdicts: dict[str, bool] = {}
        """Whether each call changes, by its `_shape`."""
        self._failures: Counter[str] = Counter()
        self._steady_values: set[str] = set()
        """The shapes of values that have no changing call, and so need no parsing."""
        self._of_template: dict[ConfigTemplate, _Dependents] = {}

    def _verdict(self, call: Call, cfg: Callable[[], DictConfig]) -> bool | None:
        """Whether a call changes. None if that may be told from another config."""
        shape = _shape(call.text)
        if shape not in self._verdicts:
            try:
                self._verdicts[shape] = call.name == "now" or bool(changing_answer(call, cfg()))
            except Exception:
                self._failures[shape] += 1
                if self._failures[shape] >= _MAX_FAILURES:
                    self._verdicts[shape] = False
        return self._verdicts.get(shape)

    def _dependents(self, config: Config) -> _Dependents:
        texts = dict(interpolations_in(config))
        cfg = functools.cache(lambda: to_dictconfig(config))
        verdicts: dict[Call, bool | None] = {}
        for place, text in texts.items():
            may_change = MAY_CHANGE.search(text) and _shape(text) not in self._steady_values
            if may_change and self._may_be_signed(place, texts):
                found = {call: self._verdict(call, cfg) for call in calls_in(place, text)}
                if all(verdict is False for verdict in found.values()):
                    self._steady_values.add(_shape(text))
                verdicts |= found
        dependents = _Dependents(config, [call for call in verdicts if verdicts[call]])
        dependents.is_certain = None not in verdicts.values()
        return dependents

    def _may_be_signed(self, place: Place, texts: dict[Place, str]) -> bool:
        """False if only the job reads the value. Its resolver may be of no use on this machine."""
        if not self._excluded[_dotted(place)]:
            return True
        others = " ".join(text for other, text in texts.items() if other != place)
        return not set(map(str, place)).isdisjoint(_NAME.findall(others))

    def _template(self, template: ConfigTemplate) -> _Dependents:
        if template not in self._of_template or not self._of_template[template].is_certain:
            self._of_template[template] = self._dependents(template.config)
        return self._of_template[template]

    def corrected(self, changed: list[ChangedKey], variant: Variant, path: str) -> list[ChangedKey]:
        """The changes, with each key that changes by itself as it is written, or not at all."""
        own = None if path == "hydra" else self._template(variant.template)
        if own is None or not own.is_certain or any(map(own.is_touched_by, variant.overrides)):
            own = self._dependents(variant.config())
        base = self._template(variant.base)
        if not (base.calls or own.calls):
            return changed
        config, corrected = variant.config(), []
        for change in changed:
            if not own.changes(change.path, change.written, config):
                corrected.append(change)
            elif not change.implied:
                corrected.append(replace(change, value=change.written))
        if own is not base:
            corrected += self._equal_by_chance(base, own, config, changed)
        return corrected

    def _equal_by_chance(
        self, base: _Dependents, own: _Dependents, config: Config, changed: Sequence[ChangedKey]
    ) -> Iterator[ChangedKey]:
        """The keys that only happen to equal their default, as a date may equal today's."""
        seen = tuple(f"{change.key}." for change in changed)
        for place in sorted(base.suspects | own.suspects, key=_dotted):
            key = _dotted(place)
            was_written, written = value_at(base.config, key), value_at(config, key)
            if written is ABSENT or self._excluded[key] or f"{key}.".startswith(seen):
                continue
            is_same_text = was_written == written
            if own.changes(place, written, config):
                if not is_same_text:
                    yield ChangedKey(key, written, written, path=place)
            elif base.changes(place, was_written, base.config):
                value = _resolve(config, place)
                if value is not _FAILS and value is not _CONTAINER:
                    yield ChangedKey(key, value, written, is_same_text, place)
