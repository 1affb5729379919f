"""Resolving interpolations over plain data, as OmegaConf would. Where it would report an error, this is `Unsure`."""

import os
from dataclasses import dataclass
from typing import Any

from omegaconf import Node, OmegaConf
from omegaconf.resolvers import oc

from ...experiment.config import Config
from ..hydra_files import Rule, resolver_named
from ..signature import is_left_for_the_worker
from .interpolations import Place, Unsure, compiled, decoded

MISSING = "???"
_ABSENT, _BUSY = object(), object()
_NUMBERS = (int, float)
_SCALARS = frozenset({type(None), bool, int, float, str})


class Unset(Exception):
    """The value is `???`, or needs a variable that isn't set or a Hydra that isn't running."""


@dataclass(slots=True, eq=False)
class Branch:
    """A mapping or list of the config, where OmegaConf would give a node. A resolver's own list is just a value."""

    place: Place
    data: Any


def is_interpolation(value: Any) -> bool:
    return type(value) is str and "${" in value


def is_settled(value: Any) -> bool:
    """Whether resolving leaves all of it as it is."""
    if type(value) is dict:
        return all(map(is_settled, value.values()))
    if type(value) is list:
        return all(map(is_settled, value))
    return type(value) is not str or "${" not in value


class Resolution:
    """The values of one config at one moment. It remembers what it has resolved, so it must not be kept."""

    __slots__ = ("cache", "clock", "data", "known", "reads", "rules", "volatile")

    def __init__(
        self, data: Config, rules: dict[Place, Rule], clock: dict[Any, str], cache: Any = None
    ) -> None:
        self.data, self.rules, self.clock = data, rules, clock
        self.cache: dict[str, Any] = {} if cache is None else cache
        """Of the resolvers that were registered with `use_cache`."""
        self.reads: set[Place] | None = None
        """If set, it collects every place that is looked at, whether or not a value is there."""
        self.volatile = False
        """A resolver ran that may answer otherwise the next time."""
        self.known: dict[Place, Any] = {}

    def value(self, place: Place, written: Any) -> Any:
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
            if (rule := self.rules.get(place)) and rule.convert:
                value = rule.convert(self.argument(value))
            if type(value) is str and value == MISSING:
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
                if key not in data and place in self.rules and not self.rules[place].takes_keys:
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
        place, written = self._find(parent, dots, keys)
        if written is _ABSENT:
            raise Unsure
        if type(written) in _NUMBERS:
            return written
        value = self.value(place, written)
        if type(value) is Branch and parent[: len(value.place)] == value.place:
            raise Unsure
        return value

    def _select(self, parent: Place, key: Any, default: Any = None) -> Any:
        keys = tuple(key.lstrip(".").split("."))
        if "" in keys or "[" in key:
            raise Unsure
        dots = len(key) - len(key.lstrip("."))
        try:
            _, written = self._find(parent, dots, keys)
        except Unset:
            raise Unsure from None
        return (
            default if written is _ABSENT or written == MISSING else self.follow(parent, dots, keys)
        )

    def _detached(self, branch: Branch) -> Any:
        if not is_settled(branch.data) or any(
            place[: len(branch.place)] == branch.place for place in self.rules
        ):
            raise Unsure
        return branch.data

    def text(self, value: Any) -> str:
        return str(self._detached(value) if type(value) is Branch else value)

    def argument(self, value: Any) -> Any:
        if type(value) is not Branch:
            return value
        return OmegaConf.create(self._detached(value), flags={"struct": True})

    def call(
        self, parent: Place, name: str, args: list[Any], constant: tuple[str, ...] | None
    ) -> Any:
        function, cached, reads_config = resolver_named(name)
        if function is oc.select:
            return self._select(parent, *args)
        if function is oc.decode:
            [text] = args
            return None if text is None else decoded(text)(self, parent)
        if reads_config or (
            cached and constant is None
        ):  # OmegaConf caches by the text of the arguments.
            raise Unsure
        if name == "now" and constant in self.clock:
            return self.clock[constant]
        if function is not oc.env:
            self.volatile = True
        elif len(args) == 1 and args[0] not in os.environ:
            raise Unset
        if cached and constant in self.cache.setdefault(name, {}):
            return self.cache[name][constant]
        given = [self.argument(arg) if type(arg) is Branch else arg for arg in args]
        try:
            value = function(*given)
        except Exception as error:
            raise (Unset if is_left_for_the_worker(error) else Unsure) from None
        if type(value) not in _SCALARS and isinstance(value, Node):
            raise Unsure
        if cached:
            self.cache[name][constant] = value
        return value

    def plain(self, place: Place, written: Any) -> Any:
        """As `OmegaConf.to_container(resolve=True)` gives it."""
        kind = type(written)
        if kind is dict:
            return {
                key: self.plain((*place, key), item) if type(item) in (str, dict, list) else item
                for key, item in written.items()
            }
        if kind is list:
            return [self.plain((*place, index), item) for index, item in enumerate(written)]
        if kind is not str or "${" not in written:
            return written
        value = self.value(place, written)
        return self.plain(value.place, value.data) if type(value) is Branch else value


def equal(before: Resolution, old: Any, after: Resolution, new: Any) -> bool:
    """OmegaConf's `==` for two resolved values: 1 equals 1.0 and True, and NaN equals nothing, in a list too."""
    if type(old) is not Branch and type(new) is not Branch:
        if type(old) in _SCALARS or type(new) in _SCALARS or bool(old == new) != bool(old != new):
            return bool(old == new)
        raise Unsure
    if type(old) is not type(new):
        if type(old) in _SCALARS or type(new) in _SCALARS:
            return False
        raise Unsure
    if type(old.data) is not type(new.data) or len(old.data) != len(new.data):
        return False
    for key in old.data if type(old.data) is dict else range(len(old.data)):
        if type(old.data) is dict and key not in new.data:
            return False
        first, second = old.data[key], new.data[key]
        if MISSING in (first, second) and not (is_interpolation(first) or is_interpolation(second)):
            same = first == second
        else:
            try:
                one, other = (
                    before.value((*old.place, key), first),
                    after.value((*new.place, key), second),
                )
            except Unset:
                if (
                    not (is_interpolation(first) and is_interpolation(second))
                    or before.rules
                    or after.rules
                ):
                    raise Unsure from None
                same = first == second
            else:
                same = equal(before, one, after, other)
        if not same:
            return False
    return True
