"""`signature.changes` for plain data, at only the keys that an XP's overrides can have changed."""

from functools import lru_cache
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from ...experiment.expansion import Place, is_interpolation
from ..signature import ChangedKey, has_mapping_at, written_at
from .interpolations import Unsure
from .resolution import Branch, NeedsHydra, Resolution, Unset, equal
from .templates import ConfigTemplate, Variant, with_enum_names

_UNSET, _IN_THE_JOB = object(), object()
_SCALARS = frozenset({str, int, float, bool})
_MAX_ROUTES = 1024

Route = dict[Any, Any]
"""The keys to look at, each with the route below it, or with None for everything below it."""


def _add_to_route(route: Route, place: Place) -> None:
    for key in place[:-1]:
        route = route.setdefault(key, {})
        if route is None:
            return
    route[place[-1]] = None


@lru_cache(maxsize=_MAX_ROUTES, typed=True)
def _prefix(*place: Any) -> str:
    return "".join([f"{key}." for key in place])


def _overlap(first: Place, second: Place) -> bool:
    return first[: len(second)] == second[: len(first)]


class _Pair(NamedTuple):
    """One mapping in the defaults and in the XP: resolved, and as it is written."""

    path: Place
    old: Branch
    new: Branch
    old_written: Any
    new_written: Any


def _value(resolution: Resolution, mapping: Branch, key: Any) -> Any:
    written = mapping.data.get(key, _UNSET)
    if type(written) is dict:
        return Branch((*mapping.place, key), written)
    if type(written) is not str and type(written) is not list:
        return written
    try:
        return resolution.value((*mapping.place, key), written)
    except NeedsHydra:
        return _IN_THE_JOB
    except Unset:
        return _UNSET


def _plain(value: Any) -> Any:
    if type(value) in (dict, list):  # A resolver's own, which OmegaConf hands on as it is.
        return value
    return with_enum_names(value.data if type(value) is Branch else value)


class _Comparison:
    """Follows `signature.changes` step by step, and is unsure where that raises."""

    def __init__(self, base: ConfigTemplate, after: Resolution) -> None:
        cache = OmegaConf.get_cache(base.cfg)
        self.before = Resolution(base.data, base.constraints, base.clock, cache)
        self.after, self._excluded = after, base.excluded
        self.changes: list[ChangedKey] = []

    def compare_mappings(self, pair: _Pair, route: Route | None) -> None:
        """Note the changes at the keys on the route, or at all keys, and the keys that are gone."""
        prefix = _prefix(*pair.path)
        keys = pair.new.data if route is None else filter(route.__contains__, pair.new.data)
        for key in keys:
            self.compare_key(pair, key, f"{prefix}{key}", None if route is None else route[key])
        if not pair.old.data.keys() <= pair.new.data.keys():
            for key in set(pair.old.data.keys()) - set(pair.new.data.keys()):
                if not self._excluded[f"{prefix}{key}"]:
                    self.changes.append(ChangedKey(f"~{prefix}{key}", None, None))

    def compare_key(self, pair: _Pair, key: Any, name: str, route: Route | None) -> None:
        """Note the changes at or below one key of the XP, whose dotted name is `name`."""
        excluded = self._excluded[name]
        if excluded and not has_mapping_at(pair.old_written, key):
            return
        old, new = _value(self.before, pair.old, key), _value(self.after, pair.new, key)
        if type(old) is type(new) and type(old) in _SCALARS and old == new:
            return
        path = (*pair.path, key)
        was_written, written = written_at(pair.old_written, key), written_at(pair.new_written, key)
        if type(old) is type(new) is Branch and type(old.data) is type(new.data) is dict:
            is_in_place = old.place == new.place == path  # A route doesn't follow interpolations.
            inner = _Pair(path, old, new, was_written, written)
            self.compare_mappings(inner, route if is_in_place else None)
            return
        same_text = key in pair.old.data and (
            was_written is written or repr(was_written) == repr(written)
        )
        had_value = old is not _UNSET and old is not _IN_THE_JOB
        if new is _UNSET:
            if not same_text:
                raise Unsure
        elif new is _IN_THE_JOB:
            if not (same_text or excluded):
                self.changes.append(ChangedKey(name, written, written, path=path))
        elif not excluded and not (had_value and equal(self.before, old, self.after, new)):
            self.changes.append(ChangedKey(name, _plain(new), written, same_text, path))


class Differences:
    """Compares the XPs of one template with their defaults, while the environment is unchanged.

    Each key of the template is compared once, noting which places it reads. For an XP, a key is
    compared again only if it differed then, called a user's resolver, or read an overridden place.
    """

    def __init__(self, base: ConfigTemplate, template: ConfigTemplate) -> None:
        self._base, self._template = base, template
        self._always_compared: list[Place] = []
        self._reads: dict[Place, set[Place]] = {}
        self._routes: dict[tuple[Place, ...], Route] = {}
        self._stable_defaults: dict[Place, Any] = {}
        """The resolved defaults that no resolver of the user's has a part in."""
        self._survey(self._roots(template.data, template.config))

    def _roots(self, data: Any, written: Any) -> _Pair:
        return _Pair((), Branch((), self._base.data), Branch((), data), self._base.config, written)

    def _survey(self, pair: _Pair) -> None:
        """Go through the template for the keys that may differ from the defaults."""
        olds, news = pair.old.data, pair.new.data
        self._always_compared += [(*pair.path, key) for key in olds if key not in news]
        for key, new in news.items():
            place, old = (*pair.path, key), olds.get(key, _UNSET)
            if type(new) is dict and type(old) is dict:
                written = pair.old_written[key], pair.new_written[key]
                self._survey(_Pair(place, Branch(place, old), Branch(place, new), *written))
            elif type(new) is list or is_interpolation(new) or is_interpolation(old) or old != new:
                self._survey_key(pair, key)

    def _survey_key(self, pair: _Pair, key: Any) -> None:
        """Compare one key, and note what it reads and whether each XP must compare it again."""
        place = (*pair.path, key)
        after = Resolution(self._template.data, self._template.constraints, self._base.clock)
        after.reads = self._reads[place] = set()
        comparison = _Comparison(self._base, after)
        try:
            comparison.compare_key(pair, key, ".".join(map(str, place)), None)
        except Exception:
            self._always_compared.append(place)
        if not comparison.before.is_volatile:
            self._stable_defaults.update(comparison.before.known)
        if comparison.changes or comparison.before.is_volatile or after.is_volatile:
            self._always_compared.append(place)

    def _route(self, edited: tuple[Place, ...]) -> Route:
        """The keys to compare for an XP whose overrides have edited these places."""
        if edited not in self._routes:
            if len(self._routes) >= _MAX_ROUTES:
                self._routes.clear()
            readers = [
                place
                for place, reads in self._reads.items()
                if any(_overlap(read, edit) for read in reads for edit in edited)
            ]
            route = self._routes[edited] = {}
            for place in (*self._always_compared, *edited, *readers):
                _add_to_route(route, place)
        return self._routes[edited]

    def of(self, variant: Variant) -> list[ChangedKey]:
        """How an XP of this template differs from the defaults."""
        data, edited = self._template.edited(variant.overrides)
        comparison = _Comparison(self._base, variant.resolution())
        comparison.before.known.update(self._stable_defaults)
        comparison.compare_mappings(self._roots(data, variant.config()), self._route(edited))
        return comparison.changes
