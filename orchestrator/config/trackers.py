"""Which other trackers an XP is to be sent to. Nothing here imports their libraries."""

import os
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from ..errors import UsageError, did_you_mean, nearest
from ..experiment.config import Config, resolved, to_dictconfig
from ..text import shorten

TRACKERS = ("tensorboard", "wandb", "mlflow")
"""Each is also the name of its library and of the extra that installs it."""
VARIABLE, KEY = "ORCH_TRACKERS", "logging.trackers"


def split_names(texts: Iterable[str]) -> list[str]:
    """Each name once, from texts that may hold several with commas between."""
    return list(dict.fromkeys(name for text in texts for name in text.replace(",", " ").split()))


def _configured(config: Config) -> Any:
    section = config.get("logging")
    names = section.get("trackers") if isinstance(section, dict) else None
    return resolved(to_dictconfig(config).logging, "trackers") if "${" in str(names) else names


def wanted_trackers(config: Config) -> tuple[list[str], str]:
    """The names, unchecked, and where they were given. The variable wins, even when it is empty.

    A project with a `main` may use the key for its own ends, so what resembles no tracker is
    left out.
    """
    if VARIABLE in os.environ:
        return split_names([os.environ[VARIABLE]]), VARIABLE
    value = _configured(config)
    items = value if isinstance(value, list | tuple) else [value]
    names = split_names(item for item in items if isinstance(item, str))
    return [name for name in names if nearest(name.lower(), TRACKERS, 0.7)], KEY


def require_trackers(names: Iterable[str], given_by: str) -> None:
    """Raise UsageError unless each name is a tracker whose library is installed."""
    for name in names:
        if name not in TRACKERS:
            listing = f" The trackers are: {', '.join(TRACKERS)}."
            advice = did_you_mean(name.lower(), TRACKERS) or listing
            raise UsageError(f"{given_by} has {shorten(name)!r}, which is not a tracker.{advice}")
        spec = find_spec(name)
        if not spec or not spec.origin:  # A folder of W&B's runs passes for a namespace package.
            raise UsageError(
                f"{given_by} has {name}, which is not installed. "
                f'In a clone of orch, run: pip install ".[{name}]"'
            )


def check_trackers(config: Config) -> None:
    """Check the trackers of a `main` before a launch. A job only warns of one that it can't use."""
    names, given_by = list[str](), KEY
    with suppress(Exception):  # The key may need a resolver that only the project's code registers.
        names, given_by = wanted_trackers(config)
    require_trackers(names, given_by)


def check_solver_trackers(names: list[str]) -> None:
    """Check the trackers of a solver before a launch. There the key is orch's alone."""
    if VARIABLE in os.environ:
        require_trackers(split_names([os.environ[VARIABLE]]), VARIABLE)
    else:
        require_trackers(split_names(names), KEY)
