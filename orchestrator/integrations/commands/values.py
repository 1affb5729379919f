"""A command's values: the text that an override gives, as a word and as a value of the config.

Hydra's grammar would turn `1e-3` into 0.001, and refuse a space. So here a value is just its text.
Only `${oc.env:NAME}` is resolved, since that is how a secret is stored.
"""

import re
from collections.abc import Iterable
from typing import Any

from ...config.overrides import as_text, key_of, literal
from ...config.programs import without_program
from ...errors import UsageError
from ...experiment.config import resolved, to_dictconfig

_INTERPOLATION = re.compile(r"(\\*)\$\{(oc\.env: ?[\w.-]+ ?(?:,[\w ./:@+-]*)?\})?")
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,30})")
_FLOAT = re.compile(r"-?((0|[1-9][0-9]{0,30})(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")
_CONSTANTS = {"true": True, "false": False, "null": None}


def is_setting(key: str) -> bool:
    """Whether a key is for orch, and so outside the signature, and not for the command."""
    return key.partition(".")[0] == "slurm" or key == "logging.trackers"


def texts_in(overrides: Iterable[str]) -> dict[str, str]:
    """The last text that the overrides give each key of the command's."""
    texts: dict[str, str] = {}
    for override in without_program(overrides):
        key = key_of(override)
        if override.startswith("~"):
            texts.pop(key, None)
        elif not is_setting(key):
            texts[key] = as_text(override.partition("=")[2])
    return texts


def _escaped(text: str) -> str:
    """The text as OmegaConf must have it. What `Launcher.literal` has escaped is left alone."""

    def escape(match: re.Match[str]) -> str:
        backslashes, reads_variable = match.groups()
        return match[0] if reads_variable or len(backslashes) % 2 else literal(match[0])

    return _INTERPOLATION.sub(escape, text)


def word_of(key: str, text: str) -> str:
    """The word that the command gets for a key."""
    if "???" in text and text == literal("???"):
        return "???"
    if "${" not in text:
        return text
    try:
        return str(resolved(to_dictconfig({"value": _escaped(text)}), "value"))
    except UsageError as error:
        cause = str(error).removeprefix("value ")
        raise UsageError(f"{key} {cause}. Set the variable.") from None


def words_in(overrides: Iterable[str]) -> dict[str, str]:
    """The word for each key that the overrides give."""
    return {key: word_of(key, text) for key, text in texts_in(overrides).items()}


def config_value(text: str) -> Any:
    """What the XP's config holds for a text, so that `orch ls` can compare and sort numbers."""
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    return _CONSTANTS.get(text.lower(), _escaped(text))
