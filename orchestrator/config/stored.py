"""The config that a trained XP is opened with: the one that it trained with, whatever the defaults are now."""

from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from ..errors import UsageError, did_you_mean
from ..experiment.config import Config, from_dictconfig, from_yaml, leaves, overlay, to_dictconfig
from ..experiment.xp import XP
from ..text import say, shorten, some
from .compose import Composer
from .location import ConfigLocation
from .overrides import key_of, with_stand_ins
from .overriding import apply_overrides
from .simplification import simplify

# These belonged to the machine that trained, or to what that attempt was asked to do.
FOR_READING = {
    "device": "auto",
    "efficient_attention_backend": "auto",
    "compile": False,
    "show": False,
    "execute_only": None,
    "execute_inplace": False,
}


def stored_config(xp: XP, project: ConfigLocation, code: str = "today") -> Config:
    """The config that the XP trained with. For today's code, a key added to the defaults since takes its default."""
    attempt = xp.latest()
    stored = overlay(from_yaml(attempt.spec.config) if attempt else {}, xp.frozen_config() or {})
    if (
        attempt
        and Path(attempt.spec.project) != project.root
        and Path(attempt.spec.project).is_dir()
    ):
        return stored
    try:
        composed = Composer(project).compose(xp.overrides())
    except UsageError:
        return stored  # Its overrides no longer fit the project's files, and it needs none of them.
    changed = {key for key, _ in composed.delta} | {key for key, _ in xp.identity.delta}
    referring = [
        f"{key}={value}"
        for key, value in leaves(stored)
        if "${oc.env:" in str(value) and any(f"{key}.".startswith(f"{other}.") for other in changed)
    ]
    if referring and not composed.digest.startswith(xp.sig):
        say(
            f"warning: XP {xp.sig} has {some(referring)}, and its overrides now give another signature, so a variable "
            "may have changed since it trained. If that matters, set the variable back or override the key."
        )
    if code == "own":
        return overlay(_outside(composed.config, composed.frozen), stored)
    return overlay(composed.config, stored)


def _outside(config: Config, frozen: Config) -> Config:
    """The keys that the signature leaves out."""
    nested = {
        key: _outside(config[key], part)
        for key, part in frozen.items()
        if isinstance(part, dict) and part
    }
    return {
        key: nested.get(key, value)
        for key, value in config.items()
        if key not in frozen or nested.get(key)
    }


def for_reading(config: Config) -> Config:
    return overlay(config, {key: value for key, value in FOR_READING.items() if key in config})


def _explain(error: Exception, override: str, config: Config) -> str:
    key, keys = key_of(override), [key for key, _ in leaves(config)]
    if "To append to your config" not in str(error):
        return f"The override {shorten(override)!r} can't be applied: {shorten(str(error).splitlines()[0], 200)}"
    moved = next((other for other in keys if other.endswith(f".{key}")), None)
    hint = f" Did you mean {moved!r}?" if moved else did_you_mean(key, keys)
    return f"The stored config has no key {shorten(key)!r}.{hint} To add a new key, write +{shorten(key)}=..."


def with_overrides(config: Config, overrides: Sequence[str]) -> Config:
    """A stored config has no groups any more, so overrides can only change its values."""
    if not overrides:
        return config
    cfg, parser = to_dictconfig(config), OverridesParser.create()
    for override in simplify(overrides):
        try:
            parsed = parser.parse_overrides([with_stand_ins(override, ())])[0]
            key = key_of(override)
            if parsed.is_sweep_override():
                raise UsageError(
                    f"{shorten(override)!r} gives several values. Write a list as [a,b], or quote it."
                )
            if isinstance(config.get(key), dict) and not (
                parsed.is_delete() or isinstance(parsed.value(), dict)
            ):
                raise UsageError(
                    f"{shorten(override)} chooses an option of a group, but the XP's own is fixed by its weights. "
                    f"Change single keys, as in {key}.KEY=VALUE."
                )
            apply_overrides([parsed], cfg)
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            raise UsageError(_explain(error, override, config)) from None
    return from_dictconfig(cfg)
