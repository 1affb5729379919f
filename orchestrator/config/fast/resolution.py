"""Resolving interpolations in plain data, as OmegaConf would. Its errors are `Unsure` here."""

import os
from dataclasses import dataclass
from typing import Any

from omegaconf import Node, OmegaConf
from omegaconf.resolvers import oc

from ...experiment.config import Config
from ...experiment.expansion import Place, is_interpolation
from ..nodes import Constraint, as_called, resolver_named
from ..signature import is_left_for_the_worker, needs_running_hydra
from .interpolations import Unsure, compiled, decoded

MISSING = "???"
ESCAPED_MISSING = "\\???"
"""From OmegaConf 2.4 on, this is the text `???`."""
_ABSENT, _BUSY = object(), object()
_SCALARS = frozenset({type(None), bool, int, float, str})


class Unset(Exception):
    """The value is `???`, or needs a variable that isn't set or a Hydra that isn't running."""


class NeedsHydra(Unset):
    """The value has a `${hydra:...}`."""


@dataclass(slots=True, eq=False)
class Branch:
    """A mapping or list of the config, where OmegaConf gives a node. A resolver's list is none."""

    place: Place
    data: Any


def is_settled(value: Any) -> bool:
    """Whether resolving leaves all of it as it is."""
    if type(value) is dict:
        return all(map(is_settled, value.values()))
    if type(value) is list:
        return all(map(is_settled, value))
    return not is_interpolation(value)


class Resolution:
    """The values of one config at one moment. It remembers them, so it must not be kept."""

    __slots__ = ("cache", "clock", "constraints", "data", "is_volatile", "known", "reads")

    def __init__(
        self,
        data: Config,
        constraints: dict[Place, Constraint],
        clock: dict[Any, str],
        cache: Any = None,
    ) -> None:
        self.data, self.constraints, self.clock = data, constraints, clock
        self.cache: dict[str, Any] = {} if cache is None else cache
        """The answers of the resolvers that were registered with `use_cache`."""
        self.reads: set[Place] | None = None
        """If set, it collects every place that is looked at, whether or not a value is there."""
        self.is_volatile = False
        """Whether a resolver ran that may answer otherwise the next time."""
        self.known: dict[Place, Any] = {}
        """The interpolations that have been resolved."""

    def value(self, place: Place, written: Any) -> Any:
        """What is written at a place, resolved. A mapping or a list becomes a `Branch`."""
        kind = type(written)
        if kind is not str:
            return Branch(place, written) if kind is dict or kind is list else written
        if "${" not in written:
            if written == MISSING:
                raise Unset
            return written
        value = self.known.get(place, _ABSENT)
        if value is _BUSY:
            raise Unsure
        if value is _ABSENT:
            self.known[place] = _BUSY
            try:
                value = compiled(written)(self, place[:-1])
            finally:
                del self.known[place]
            constraint = self.constraints.get(place)
            if constraint and constraint.convert:
                value = constraint.convert(self.argument(value))
            if isinstance(value, str) and value.endswith(MISSING):
                raise Unsure
            self.known[place] = value
        return value

    def _find(self, parent: Place, dots: int, keys: tuple[str, ...]) -> tuple[Place, Any]:
        """The place that a reference leads to, and what is written there."""
        if dots > len(parent) + 1:
            raise Unsure
        place = parent[: len(parent) + 1 - dots] if dots else ()
        data: Any = self.data
        for key in place:
            data = data[key]
        for key in keys:
            if type(data) is str:
                if self.reads is not None:
                    self.reads.add(place)
                branch = self.value(place, data)
                if type(branch) is not Branch:
                    raise Unsure
                place, data = branch.place, branch.data
            if type(data) is dict:
                constraint = self.constraints.get(place)
                if key not in data and constraint and not constraint.takes_keys:
                    raise Unsure
                place, data = (*place, key), data.get(key, _ABSENT)
                if data is _ABSENT:
                    break
            elif type(data) is list and key.isdecimal() and int(key) < len(data):
                place, data = (*place, int(key)), data[int(key)]
            else:
                raise Unsure
        if self.reads is not None:
            self.reads.add(place)
        return place, data

    def follow(self, parent: Place, dots: int, keys: tuple[str, ...]) -> Any:
        """The value of a reference. `dots` is the number of dots that make it relative."""
        place, written = self._find(parent, dots, keys)
        if written is _ABSENT:
            raise Unsure
        value = self.value(place, written)
        if type(value) is Branch and parent[: len(value.place)] == value.place:
            raise Unsure
        return value

    def _select(self, parent: Place, key: Any, default: Any = None) -> Any:
        """What `oc.select` gives."""
        keys = tuple(key.lstrip(".").split("."))
        if "" in keys or "[" in key:
            raise Unsure
        dots = len(key) - len(key.lstrip("."))
        try:
            _, written = self._find(parent, dots, keys)
        except Unset:
            raise Unsure from None
        if written is _ABSENT or written == MISSING:
            return default
        return self.follow(parent, dots, keys)

    def _detached(self, branch: Branch) -> Any:
        """The branch's data, if that means the same outside the config."""
        is_typed = any(place[: len(branch.place)] == branch.place for place in self.constraints)
        if is_typed or not is_settled(branch.data):
            raise Unsure
        return branch.data

    def text(self, value: Any) -> str:
        """A resolved value as part of a longer text."""
        return str(self._detached(value) if type(value) is Branch else value)

    def argument(self, value: Any) -> Any:
        """A resolved value as a resolver gets it."""
        if type(value) is not Branch:
            return value
        return OmegaConf.create(self._detached(value), flags={"struct": True})

    def call(
        self, parent: Place, name: str, args: list[Any], constant: tuple[str, ...] | None
    ) -> Any:
        """What a resolver gives. `constant` is the text of its arguments, if that is fixed."""
        resolver = resolver_named(name)
        if resolver is None:
            raise Unsure
        function, is_cached, needs_omegaconf = resolver
        if function is oc.select:
            return self._select(parent, *args)
        if function is oc.decode:
            [text] = args
            return None if text is None else decoded(text)(self, parent)
        # OmegaConf caches by the text of the arguments.
        if needs_omegaconf or (is_cached and constant is None):
            raise Unsure
        if name == "now" and constant in self.clock:
            return self.clock[constant]
        if function is not oc.env:
            self.is_volatile = True
        elif len(args) == 1 and args[0] not in os.environ:
            raise Unset
        if is_cached and constant in self.cache.setdefault(name, {}):
            return self.cache[name][constant]
        given = [self.argument(arg) for arg in args]
        try:
            value = as_called(name, function)(*given)
        except Exception as error:
            if needs_running_hydra(error):
                raise NeedsHydra from None
            raise (Unset if is_left_for_the_worker(error) else Unsure) from None
        if type(value) not in _SCALARS and isinstance(value, Node):
            raise Unsure
        if is_cached:
            self.cache[name][constant] = value
        return value

    def plain(self, place: Place, written: Any) -> Any:
        """What is written at a place, as `OmegaConf.to_container(resolve=True)` gives it."""
        kind = type(written)
        if kind is dict:
            return {key: self.plain((*place, key), item) for key, item in written.items()}
        if kind is list:
            return [self.plain((*place, index), item) for index, item in enumerate(written)]
        if kind is not str or "${" not in written:
            return written
        value = self.value(place, written)
        return self.plain(value.place, value.data) if type(value) is Branch else value


def equal(before: Resolution, old: Any, after: Resolution, new: Any) -> bool:
    """OmegaConf's `==` for resolved values: 1 equals 1.0 and True, and NaN equals nothing."""
    if type(old) in _SCALARS or type(new) in _SCALARS:
        return bool(old == new)
    if type(old) is not Branch or type(new) is not Branch:
        if Branch in (type(old), type(new)) or bool(old == new) == bool(old != new):
            raise Unsure
        return bool(old == new)
    if type(old.data) is not type(new.data) or len(old.data) != len(new.data):
        return False
    if type(old.data) is list:
        return all(_equal_at(index, before, old, after, new) for index in range(len(old.data)))
    return all(key in new.data and _equal_at(key, before, old, after, new) for key in old.data)


def _equal_at(key: Any, before: Resolution, old: Branch, after: Resolution, new: Branch) -> bool:
    """Whether two branches are equal at a key. What has no value is compared as it is written."""
    written = old.data[key], new.data[key]
    if MISSING in written and not any(map(is_interpolation, written)):
        return written[0] == written[1]
    try:
        old_value = before.value((*old.place, key), written[0])
        new_value = after.value((*new.place, key), written[1])
    except Unset:
        if not all(map(is_interpolation, written)) or before.constraints or after.constraints:
            raise Unsure from None
        return written[0] == written[1]
    return equal(before, old_value, after, new_value)
