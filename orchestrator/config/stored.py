"""The config that a trained XP is opened with: its own, whatever the defaults are today."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from ..errors import UsageError, did_you_mean
from ..experiment.config import Config, from_dictconfig, from_yaml, leaves, overlay, to_dictconfig
from ..experiment.xp import XP
from ..text import say, shorten, some
from .answers import with_stored_answers
from .compose import Composed, Composer
from .explanations import nested_key
from .location import ConfigLocation
from .overrides import key_of, with_stand_ins
from .overriding import apply_overrides
from .programs import program_in
from .simplification import simplify

FOR_READING = {
    "device": "auto",
    "efficient_attention_backend": "auto",
    "compile": False,
    "show": False,
    "execute_only": None,
    "execute_inplace": False,
}
"""Neutral values of the keys that belonged to the machine that trained, or to one attempt."""


class _Project(ConfigLocation, Protocol):
    def composer(self) -> Composer:
        """The one composer that all of the project's XPs share."""


def stored_config(xp: XP, project: _Project, code: str = "today") -> Config:
    """The config that the XP trained with, and the defaults of keys that were added since.

    For the XP's `own` code, only those added keys count that the signature leaves out.
    """
    return with_stored_answers(_as_written(xp, project, code), xp)


def _as_written(xp: XP, project: _Project, code: str) -> Config:
    attempt = xp.latest()
    stored = overlay(from_yaml(attempt.spec.config) if attempt else {}, xp.frozen_config() or {})
    trained_in = Path(attempt.spec.project) if attempt else project.root
    if trained_in != project.root and trained_in.is_dir():
        return stored
    if program_in(xp.overrides()):  # The project's defaults are not its program's.
        return stored
    try:
        composed = project.composer().compose(xp.overrides())
    except UsageError:
        return stored  # Its overrides don't fit today's files, and it needs none of them.
    if not composed.digest.startswith(xp.sig):
        _warn_of_variables(xp, stored, composed)
    defaults = _outside(composed.config, composed.frozen) if code == "own" else composed.config
    return overlay(defaults, stored)


def _warn_of_variables(xp: XP, stored: Config, composed: Composed) -> None:
    """Name the overridden keys that read a variable, which may be why the signature differs."""
    changed = tuple(f"{key}." for key, _ in (*composed.delta, *xp.identity.delta))
    referring = [
        f"{key}={value}"
        for key, value in leaves(stored)
        if "${oc.env:" in str(value) and f"{key}.".startswith(changed)
    ]
    if referring:
        say(
            f"warning: XP {xp.sig} has {some(referring)}, and its overrides now give another "
            "signature, so a variable may have changed since it trained. If that matters, set the "
            "variable back or override the key."
        )


def _outside(config: Config, frozen: Config) -> Config:
    """The part of the config that the signature leaves out."""
    outside = {}
    for key, value in config.items():
        if key not in frozen:
            outside[key] = value
        elif isinstance(frozen[key], dict) and (inner := _outside(value, frozen[key])):
            outside[key] = inner
    return outside


def for_reading(config: Config) -> Config:
    """The config with those keys of `FOR_READING` reset that it has."""
    return overlay(config, {key: value for key, value in FOR_READING.items() if key in config})


def with_overrides(config: Config, overrides: Sequence[str]) -> Config:
    """A stored config with overrides of its values. It has no groups to choose from any more."""
    if not overrides:
        return config
    cfg, parser = to_dictconfig(config), OverridesParser.create()
    for override in simplify(overrides):
        key = key_of(override)
        try:
            [parsed] = parser.parse_overrides([with_stand_ins(override, ())])
            if parsed.is_sweep_override():
                raise UsageError(
                    f"{shorten(override)!r} gives several values. "
                    "Write a list as [a,b], or quote it."
                )
            keeps_shape = parsed.is_delete() or isinstance(parsed.value(), dict)
            if isinstance(config.get(key), dict) and not keeps_shape:
                raise UsageError(
                    f"{shorten(override)} chooses an option of a group, but the XP's own is fixed "
                    f"by its weights. Change single keys, as in {key}.KEY=VALUE."
                )
            apply_overrides([parsed], cfg)
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            raise UsageError(_explain(error, override, config)) from None
    return from_dictconfig(cfg)


def _explain(error: Exception, override: str, config: Config) -> str:
    if "To append to your config" not in str(error):
        cause = shorten(str(error).splitlines()[0], 200)
        return f"The override {shorten(override)!r} can't be applied: {cause}"
    key, keys = key_of(override), [name for name, _ in leaves(config)]
    nested = nested_key(key, keys)
    hint = f" Did you mean {nested!r}?" if nested else did_you_mean(key, keys)
    return (
        f"The stored config has no key {shorten(key)!r}.{hint} "
        f"To add a new key, write +{shorten(key)}=..."
    )
