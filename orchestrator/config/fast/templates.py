"""What Hydra composed for one choice of groups, from which the XPs with that choice are derived."""

from contextlib import suppress
from enum import Enum
from functools import cached_property
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from ...errors import UsageError
from ...experiment.config import Config, Exclusions
from ...experiment.expansion import Expansion
from ..hydra_files import Rule, copy_of, rules_of
from ..overriding import apply_carefully
from ..signature import share_clock
from . import edits
from .interpolations import Place, Unsure
from .resolution import Resolution, is_settled

_NOTHING: Config = {}


def with_names(value: Any) -> Any:
    """With each enum replaced by its name. A part that holds none is the same object as before."""
    if type(value) is dict:
        if any(isinstance(key, Enum) for key in value):
            raise Unsure
        named = {key: with_names(item) for key, item in value.items()}
        return value if all(named[key] is item for key, item in value.items()) else named
    if type(value) is list:
        items = [with_names(item) for item in value]
        return (
            value if all(one is other for one, other in zip(items, value, strict=True)) else items
        )
    return value.name if isinstance(value, Enum) else value


def _named_like(data: Config, model: Config, named: Config) -> Config:
    """`with_names(data)`, given that `named` is `with_names(model)`."""
    config = {}
    for key, value in data.items():
        if key in model and model[key] is value:
            config[key] = named[key]
        elif type(value) is dict and type(model.get(key)) is dict:
            config[key] = _named_like(value, model[key], named[key])
        else:
            config[key] = with_names(value)
    return config


def _in_scope_like(
    config: Config, model: Config, scoped: Config, excluded: Exclusions, prefix: str
) -> Config:
    """`in_scope(config)`, given that `scoped` is `in_scope(model)`."""
    kept = {}
    for key, value in config.items():
        had = model.get(key, _NOTHING)
        if had is value:
            if key in scoped:
                kept[key] = scoped[key]
        elif type(value) is dict and value:
            had, known = (
                (had, scoped.get(key, _NOTHING)) if type(had) is dict else (_NOTHING, _NOTHING)
            )
            if inner := _in_scope_like(value, had, known, excluded, f"{prefix}{key}."):
                kept[key] = inner
        elif not excluded[f"{prefix}{key}"]:
            kept[key] = value
    return kept


class Template:
    """Nothing in it is ever changed: the XPs share its parts."""

    def __init__(
        self, cfg: DictConfig, config: Config, excluded: Exclusions, choices: dict[str, Any]
    ) -> None:
        self.cfg, self.config, self.excluded, self.choices = cfg, config, excluded, choices
        self._expansion = Expansion(config)
        self._rerouted: dict[tuple[str, ...], Expansion] = {}
        self._last: tuple[list[str], Config, tuple[Place, ...]] | None = None

    @cached_property
    def rules(self) -> dict[Place, Rule]:
        return rules_of(self.cfg)

    @cached_property
    def data(self) -> Config:
        """`config`, but with enums as they are."""
        data: Any = OmegaConf.to_container(self.cfg)
        return self.config if with_names(data) is data else data

    @cached_property
    def clock(self) -> dict[Any, str]:
        """What each `${now:...}` gives, for this config and for all that are compared with it."""
        share_clock(self.cfg, OmegaConf.create(), self.config)
        return dict(OmegaConf.get_cache(self.cfg).get("now", {}))

    @cached_property
    def frozen(self) -> Config:
        return _in_scope_like(self.config, _NOTHING, _NOTHING, self.excluded, "")

    @cached_property
    def settled(self) -> Config:
        """The top-level entries that hold no interpolation."""
        return {key: value for key, value in self.data.items() if is_settled(value)}

    def forget_answers(self) -> None:
        """Those that OmegaConf has cached for resolvers, which may have read the environment. The clock stays."""
        cache = OmegaConf.get_cache(self.cfg)
        for name in set(cache) - {"now"}:
            del cache[name]

    def edited(self, overrides: list[str]) -> tuple[Config, tuple[Place, ...]]:
        """The data with value overrides applied, and the places that they touch."""
        last = self._last
        if last is None or last[0] is not overrides:
            last = self._last = (overrides, *edits.apply(self.data, self.rules, overrides))
        return last[1], last[2]

    def check_expansion(self, overrides: list[str]) -> None:
        """Refuse value overrides that make the interpolations expand past the limits.

        A grid's XPs mostly share the overrides that hold an interpolation, so those are measured once.
        """
        if self._expansion.has_room_for(overrides):
            return
        rerouting = tuple(filter(self._expansion.is_rerouted_by, overrides))
        with suppress(
            Unsure, UsageError
        ):  # They may make sense, or fit, only together with the others.
            if rerouting not in self._rerouted:
                self._rerouted[rerouting] = Expansion(
                    edits.apply(self.data, self.rules, list(rerouting))[0]
                )
            if self._rerouted[rerouting].has_room_for(
                [plain for plain in overrides if plain not in rerouting]
            ):
                return
        Expansion(self.edited(overrides)[0])


class Variant:
    """A template and value overrides. It is all that an XP keeps: its configs are derived again when asked for."""

    __slots__ = ("base", "overrides", "template")

    def __init__(self, template: Template, base: Template, overrides: list[str]) -> None:
        self.template, self.base, self.overrides = template, base, overrides

    def config(self) -> Config:
        template = self.template
        if not self.overrides:
            return template.config
        data, _ = template.edited(self.overrides)
        return _named_like(data, template.data, template.config) if template.rules else data

    def frozen(self) -> Config:
        template = self.template
        return _in_scope_like(
            self.config(), template.config, template.frozen, template.excluded, ""
        )

    def resolution(self) -> Resolution:
        return Resolution(
            self.template.edited(self.overrides)[0], self.template.rules, self.base.clock
        )

    def cfg(self) -> DictConfig:
        cfg = copy_of(self.template.cfg, None)
        OmegaConf.clear_cache(cfg)
        apply_carefully(OverridesParser.create().parse_overrides(self.overrides), cfg)
        share_clock(self.base.cfg, cfg, self.base.config)
        return cfg
