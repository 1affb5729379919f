"""What Hydra composed for one choice of groups, and the XPs that are derived from it."""

import copy
from collections.abc import Collection
from contextlib import suppress
from enum import Enum
from functools import cached_property
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

from ...errors import UsageError
from ...experiment.config import Config, Exclusions, from_dictconfig
from ...experiment.expansion import ExpandedSize, Place
from ..hydra_loader import Composition
from ..hydra_section import CALL
from ..nodes import Constraint, constraints_of
from ..overriding import apply_overrides
from ..resolver_calls import at_place, interpolations_in
from ..signature import share_clock
from . import edits
from .interpolations import Unsure
from .resolution import ESCAPED_MISSING, MISSING, Resolution, is_settled

_EMPTY: Config = {}


def with_enum_names(value: Any) -> Any:
    """The value with each enum replaced by its name. A part without any stays the same object."""
    if type(value) is dict:
        if any(isinstance(key, Enum) for key in value):
            raise Unsure
        named = {key: with_enum_names(item) for key, item in value.items()}
        return value if all(named[key] is item for key, item in value.items()) else named
    if type(value) is list:
        items = [with_enum_names(item) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    return value.name if isinstance(value, Enum) else value


def _named_like(data: Config, model: Config, named: Config) -> Config:
    """`with_enum_names(data)`, sharing parts with `named`, which is `with_enum_names(model)`."""
    config = {}
    for key, value in data.items():
        if key in model and model[key] is value:
            config[key] = named[key]
        elif type(value) is dict and type(model.get(key)) is dict:
            config[key] = _named_like(value, model[key], named[key])
        else:
            config[key] = with_enum_names(value)
    return config


def _in_scope_like(
    config: Config, model: Config, scoped: Config, excluded: Exclusions, prefix: str = ""
) -> Config:
    """`in_scope(config)`, sharing parts with `scoped`, which is `in_scope(model)`."""
    kept = {}
    for key, value in config.items():
        in_model = model.get(key, _EMPTY)
        if in_model is value:
            if key in scoped:
                kept[key] = scoped[key]
        elif type(value) is dict and value:
            in_model = in_model if type(in_model) is dict else _EMPTY
            in_scoped = scoped.get(key, _EMPTY) if in_model else _EMPTY
            if inner := _in_scope_like(value, in_model, in_scoped, excluded, f"{prefix}{key}."):
                kept[key] = inner
        elif not excluded[f"{prefix}{key}"]:
            kept[key] = value
    return kept


def _blank_unresolvable(cfg: DictConfig, config: Config) -> None:
    """Make a missing value of each reference into a group that has no option yet."""
    for place, _ in interpolations_in(config):
        parent = at_place(cfg, place[:-1])
        try:
            parent[place[-1]]
        except OmegaConfBaseException as error:
            if "Interpolation key" in str(error):
                with read_write(parent):
                    parent[place[-1]] = MISSING


class ConfigTemplate:
    """One composition of Hydra's. Nothing in it is ever changed, since the XPs share its parts."""

    def __init__(self, composition: Composition, excluded: Exclusions) -> None:
        self.cfg, self.choices, self.parts = composition.cfg, composition.choices, composition.parts
        self.excluded = excluded
        self.configures_hydra = composition.configures_hydra
        self.config = from_dictconfig(self.cfg, enum_to_str=True)
        self.needs_hydra = composition.has_aliases or ESCAPED_MISSING in str(self.config)
        """Whether it uses what Hydra 1.4 added, so that no XP can be derived from it."""
        self.hydra, self.missing_group = composition.hydra, composition.missing_group
        if self.missing_group:
            _blank_unresolvable(self.cfg, self.config)
        self._size = ExpandedSize(self.config)
        self._rerouted_sizes: dict[tuple[str, ...], ExpandedSize] = {}
        self._last_edit: tuple[list[str], Config, tuple[Place, ...]] | None = None

    @cached_property
    def constraints(self) -> dict[Place, Constraint]:
        return constraints_of(self.cfg)

    @cached_property
    def data(self) -> Config:
        """`config`, but with enums as they are."""
        data = from_dictconfig(self.cfg)
        return self.config if with_enum_names(data) is data and not self.missing_group else data

    @cached_property
    def clock(self) -> dict[Any, str]:
        """What each `${now:...}` gives, for this config and for all that are compared with it."""
        share_clock(self.cfg, OmegaConf.create(), self.config)
        return dict(OmegaConf.get_cache(self.cfg).get("now", {}))

    @cached_property
    def calls_hydra(self) -> bool:
        return CALL in str(self.config)

    @cached_property
    def frozen(self) -> Config:
        return _in_scope_like(self.config, _EMPTY, _EMPTY, self.excluded)

    @cached_property
    def settled(self) -> Config:
        """The top-level entries that hold no interpolation."""
        return {key: value for key, value in self.data.items() if is_settled(value)}

    def edited(self, overrides: list[str]) -> tuple[Config, tuple[Place, ...]]:
        """The data with overrides of values applied, and the places that they touch."""
        if self.needs_hydra:
            raise Unsure
        last = self._last_edit
        if last is None or last[0] is not overrides:
            data, places = edits.apply(self.data, self.constraints, overrides)
            last = self._last_edit = (overrides, data, places)
        return last[1], last[2]

    def check_expansion(self, overrides: list[str]) -> None:
        """Refuse overrides of values that make the interpolations expand past the limits."""
        if self._size.has_room_for(overrides):
            return
        # A grid's XPs mostly share the overrides with interpolations, so those are measured once.
        rerouting = tuple(filter(self._size.is_rerouted_by, overrides))
        with suppress(Unsure, UsageError):  # They may make sense, or fit, only with the others.
            if rerouting not in self._rerouted_sizes:
                data, _ = edits.apply(self.data, self.constraints, list(rerouting))
                self._rerouted_sizes[rerouting] = ExpandedSize(data)
            others = [override for override in overrides if override not in rerouting]
            if self._rerouted_sizes[rerouting].has_room_for(others):
                return
        ExpandedSize(self.edited(overrides)[0])


class Variant:
    """A template with overrides of values. An XP keeps only this, and derives its configs anew."""

    __slots__ = ("base", "overrides", "template")

    def __init__(
        self, template: ConfigTemplate, base: ConfigTemplate, overrides: list[str]
    ) -> None:
        self.template, self.overrides = template, overrides
        self.base = base
        """The defaults that the signature is taken against."""

    def config(self) -> Config:
        template = self.template
        if not self.overrides:
            return template.config
        data, _ = template.edited(self.overrides)
        return _named_like(data, template.data, template.config) if template.constraints else data

    def frozen(self) -> Config:
        template = self.template
        return _in_scope_like(self.config(), template.config, template.frozen, template.excluded)

    def resolution(self) -> Resolution:
        data, _ = self.template.edited(self.overrides)
        return Resolution(data, self.template.constraints, self.base.clock)

    def resolved(self, keys: Collection[str]) -> Config:
        """The plain, resolved values of those of the top-level keys that the config has."""
        resolution, values = self.resolution(), Config()
        for key, written in resolution.data.items():
            if key not in keys:
                continue
            if written == MISSING:
                values[key] = None
            elif self.template.settled.get(key) is written:
                values[key] = written
            else:
                values[key] = resolution.plain((key,), written)
        return values

    def cfg(self) -> DictConfig:
        """A new DictConfig, as Hydra would compose it."""
        cfg = copy.deepcopy(self.template.cfg)
        OmegaConf.clear_cache(cfg)
        apply_overrides(OverridesParser.create().parse_overrides(self.overrides), cfg)
        share_clock(self.base.cfg, cfg, self.base.config)
        return cfg
