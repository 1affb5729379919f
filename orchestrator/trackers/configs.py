"""An XP's config as a tracker gets it: unresolved, and without credentials that were typed in.

A tracker's server has readers of its own, who can't read the XP's folder.
"""

from contextlib import suppress
from typing import Any

import yaml

from ..errors import RecordError
from ..experiment.config import Config, from_yaml, to_yaml
from ..secrets import without_typed_credentials
from ..states.status import Status
from ..text import masked


def encodable(text: str) -> str:
    """Spell out the surrogates that stand for undecodable bytes, which no tracker takes."""
    return text.encode(errors="backslashreplace").decode()


def without_credentials(value: Any, key: str = "") -> Any:
    """Return the value of a key with every credential in it hidden."""
    if isinstance(value, dict):
        return {name: without_credentials(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_credentials(item, key) for item in value]
    return without_typed_credentials(key, masked(value)) if isinstance(value, str) else value


def as_json(value: Any) -> Any:
    """Return the value with only the types of JSON, though with NaN and the infinities."""
    if isinstance(value, dict):
        return {encodable(str(key)): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return value if value is None or isinstance(value, int | float) else encodable(str(value))


def parse(text: str, sig: str) -> Config:
    with suppress(yaml.YAMLError, ValueError):
        config = from_yaml(text)
        if isinstance(config, dict):
            return config
    raise RecordError(f"The stored config of XP {sig} can't be read: it is not a mapping in YAML")


def stored_text(status: Status) -> str:
    """Return the newest attempt's config, or of an XP that only Dora has run, what Dora kept."""
    if status.attempt and status.attempt.number:
        return status.attempt.spec.config
    return to_yaml(status.xp.frozen_config() or dict(map(tuple, status.delta)))


def shareable_text(status: Status) -> str:
    """Return the stored config without credentials, and as it is if it has none."""
    text = stored_text(status)
    # Most configs needn't be parsed. Without quotes, though, a password looks like any word.
    if without_credentials(text) != text or "passw" in text.lower():
        config = parse(text, status.sig)
        shareable = without_credentials(config)
        if repr(shareable) != repr(config):
            text = to_yaml(shareable)
    return encodable(text)
