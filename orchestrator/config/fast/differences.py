"""`signature.changes` for plain data, looking only at the keys that an XP's overrides can have changed."""

from typing import Any

from omegaconf import OmegaConf

from ...experiment.config import Config
from ..signature import Change, holds_the_time
from .interpolations import Place, Unsure
from .resolution import Branch, Resolution, Unset, equal, is_interpolation
from .templates import Template, Variant, with_names

_UNSET = object()
_MAX_ROUTES = 1024

Route = dict[Any, Any]
"""The keys to look at, each with the route below it, or with None for everything below it."""


def _add(route: Route, place: Place) -> None:
    for key in place[:-1]:
        route = route.setdefault(key, {})
        if route is None:
            return
    route[place[-1]] = None


def _overlap(one: Place, other: Place) -> bool:
    return one[: len(other)] == other[: len(one)]


class _Walk:
    """One comparison. It follows `signature.changes` step by step, and is unsure where that raises."""

    def __init__(self, base: Template, after: Resolution) -> None:
        self.before = Resolution(base.data, base.rules, base.clock, OmegaConf.get_cache(base.cfg))
        self.after, self.excluded = after, base.excluded
        self.found: list[Change] = []

    def mapping(
        self, old: Branch, new: Branch, old_text: Any, text: Any, path: Place, route: Route | None
    ) -> None:
        prefix = "".join([f"{key}." for key in path])
        if route is None:
            for key in new.data:
                self.entry(old, new, old_text, text, (*path, key), f"{prefix}{key}", None)
        else:
            for key in filter(route.__contains__, new.data):
                self.entry(old, new, old_text, text, (*path, key), f"{prefix}{key}", route[key])
        if not old.data.keys() <= new.data.keys():
            gone = (f"{prefix}{key}" for key in set(old.data.keys()) - set(new.data.keys()))
            self.found += [
                Change(f"~{name}", None, None) for name in gone if not self.excluded[name]
            ]

    def entry(
        self,
        olds: Branch,
        news: Branch,
        old_text: Any,
        text: Any,
        path: Place,
        name: str,
        route: Route | None,
    ) -> None:
        key, excluded = path[-1], self.excluded[name]
        was = old_text.get(key, old_text) if type(old_text) is dict else old_text
        existed = key in olds.data
        if excluded and not (existed and type(old_text) is dict and type(was) is dict):
            return
        try:
            old = self.before.value((*olds.place, key), olds.data[key]) if existed else _UNSET
        except Unset:
            old = _UNSET
        try:
            new = self.after.value((*news.place, key), news.data[key])
        except Unset:
            new = _UNSET
        written = text[key] if type(text) is dict else text
        if (
            type(old) is Branch
            and type(new) is Branch
            and type(old.data) is dict
            and type(new.data) is dict
        ):
            self.mapping(
                old, new, was, written, path, route if old.place == new.place == path else None
            )
        elif new is _UNSET:
            if not (existed and repr(was) == repr(written)):
                raise Unsure
        elif not excluded and (old is _UNSET or not equal(self.before, old, self.after, new)):
            if isinstance(new, str) and holds_the_time(written):
                raise Unsure
            same_text = existed and (was is written or repr(was) == repr(written))
            value = (
                with_names(new.data)
                if type(new) is Branch
                else new
                if type(new) in (dict, list)
                else with_names(new)
            )
            self.found.append(Change(name, value, written, same_text, path))


class Differences:
    """Compares the XPs of one template with their defaults. It holds for as long as the environment is unchanged.

    Each key of the template is compared once, noting which places it reads. For an XP, a key is compared again only if
    it differed then, called a resolver of the user's, or read a place that the XP overrides.
    """

    def __init__(self, base: Template, template: Template) -> None:
        self.base, self.template = base, template
        self._always: list[Place] = []
        self._readers: dict[Place, set[Place]] = {}
        self._routes: dict[tuple[Place, ...], Route] = {}
        self._steady: dict[Place, Any] = {}
        """The values of the defaults that no resolver of the user's has a part in."""
        self._survey(Branch((), base.data), Branch((), template.data), base.config, template.config)

    def _survey(self, old: Branch, new: Branch, old_text: Config, text: Config) -> None:
        self._always += [(*old.place, key) for key in old.data if key not in new.data]
        for key, value in new.data.items():
            place, had = (*new.place, key), old.data.get(key, _UNSET)
            if type(value) is dict and type(had) is dict:
                self._survey(Branch(place, had), Branch(place, value), old_text[key], text[key])
            elif (
                type(value) is list
                or is_interpolation(value)
                or is_interpolation(had)
                or not had == value
            ):  # noqa: SIM201
                walk = _Walk(
                    self.base, Resolution(self.template.data, self.template.rules, self.base.clock)
                )
                walk.after.reads = self._readers[place] = set()
                try:
                    walk.entry(old, new, old_text, text, place, ".".join(map(str, place)), None)
                except Exception:
                    self._always.append(place)
                if not walk.before.volatile:
                    self._steady.update(walk.before.known)
                if walk.found or walk.before.volatile or walk.after.volatile:
                    self._always.append(place)

    def _route(self, edited: tuple[Place, ...]) -> Route:
        if edited not in self._routes:
            if len(self._routes) >= _MAX_ROUTES:
                self._routes.clear()
            route = self._routes[edited] = {}
            readers = [
                place
                for place, reads in self._readers.items()
                if any(_overlap(read, one) for read in reads for one in edited)
            ]
            for place in (*self._always, *edited, *readers):
                _add(route, place)
        return self._routes[edited]

    def of(self, variant: Variant) -> list[Change]:
        data, edited = self.template.edited(variant.overrides)
        walk = _Walk(self.base, variant.resolution())
        walk.before.known.update(self._steady)
        old, new = Branch((), self.base.data), Branch((), data)
        walk.mapping(old, new, self.base.config, variant.config(), (), self._route(edited))
        return walk.found
