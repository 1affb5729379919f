"""Hydra's errors, reworded to say what to do next."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf.errors import GrammarParseError

from ..errors import did_you_mean, nearest
from ..experiment.config import Config, leaves
from ..text import shorten, some
from .overrides import key_of, with_stand_ins, without_stand_ins
from .resources import Resources


def is_slurm_setting(key: str) -> bool:
    """Whether orch knows this key of the `slurm` section, even if the config doesn't list it."""
    return key.startswith("slurm.") and key.removeprefix("slurm.") in Resources.__annotations__


def nested_key(key: str, keys: Sequence[str]) -> str | None:
    """The first key that ends in `key`. `lr` for `optim.lr` is as common a slip as a typo."""
    return next((other for other in keys if other.endswith(f".{key}")), None)


def _no_such_key(key: str, defaults: Config, groups: Collection[str]) -> str:
    keys = [name for name, _ in leaves(defaults)]
    near = nested_key(key, keys) or nearest(key, [*keys, *defaults, *groups])
    hint = f" Did you mean {near!r}?" if near else ""
    return f"The config has no key {shorten(key)!r}.{hint}"


def unparsable(override: str, message: str) -> str:
    """The message for an override that Hydra's parser has refused with `message`."""
    lines = without_stand_ins(message).splitlines()
    # The first line only repeats the override if one of its functions, such as `range`, failed.
    cause = lines[1] if lines[0].startswith("Error parsing override") and lines[1:] else lines[0]
    return (
        f"The override {shorten(override)!r} can't be parsed: {shorten(cause, 120)}. "
        "Text with special characters needs quotes that reach orch: "
        f"""'{key_of(override)}="..."'."""
    )


def explain_missing_group(error: Exception) -> str | None:
    """What to give, if Hydra's error is that a mandatory group has no option."""
    match = re.match(r"(?s)You must specify '(.+?)'.*?Available options:(.*)", str(error))
    if match is None:
        return None
    group, options = match[1], match[2].split()
    listed = f"Its options: {some(options, 20)}." if options else "It has no options yet."
    return f"The config group {group!r} has no default, so give {group}=OPTION. {listed}"


def explain(
    error: Exception,
    config: Path,
    overrides: Sequence[str],
    defaults: Config,
    groups: Collection[str],
) -> str:
    """The message for an error that Hydra raised while it composed `config` with `overrides`."""
    message = without_stand_ins(str(error)).split("Config search path")[0].strip()
    if isinstance(error, OverrideParseException):
        typed = {with_stand_ins(override, groups): override for override in overrides}
        return unparsable(typed.get(error.override, error.override), message)
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and error.options:
        group, _, option = error.missing_cfg_file.rpartition("/")
        return (
            f"The config group {group!r} has no option {option!r}."
            f"{did_you_mean(option, error.options)} Its options: {some(error.options, 20)}."
        )
    if match := re.match(r"Could not override '(.+?)'\.\s+To append to your config", message):
        # In `optim={lrr: 1}`, only the cause knows which key is missing.
        inner = str(getattr(error.__cause__, "full_key", ""))
        key = inner if inner.startswith(f"{match[1]}.") else match[1]
        if is_slurm_setting(key):
            return f"The config doesn't list {key}, so give it by itself: {key}=..."
        return f"{_no_such_key(key, defaults, groups)} To add a new key, write +{key}=..."
    if match := re.match(r"Could not delete from config\. '(.+?)' does not exist", message):
        return _no_such_key(match[1], defaults, groups)
    if "--multirun" in message and (match := re.search("'(.+)'", message)):
        return (
            f"The override {shorten(match[1])!r} gives several values. Write a list as [a,b] and "
            "text in quotes that reach orch. To run an XP for each value, use `orch sweep`."
        )
    if error.__cause__ is not None:
        message += ": " + str(error.__cause__).strip().partition("\n")[0]
    is_override = message.startswith("Error merging override")
    if is_override and isinstance(error.__cause__, GrammarParseError):
        return (
            f"{shorten(message, 600)}. `${{` starts an interpolation. "
            "If it is meant as plain text, write `\\${`, or bind launcher.literal(text)."
        )
    given = f" with {shorten(' '.join(overrides), 200)}" if overrides else ""
    return f"{config} can't be composed{given}: {shorten(message, 600)}"
