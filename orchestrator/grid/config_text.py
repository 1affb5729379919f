"""`orch cat`: a composed config, as a file that `--config` takes."""

import os
from collections.abc import Sequence
from typing import Any

from ..config.overrides import chooses_option, key_of
from ..errors import UsageError
from ..experiment.config import to_yaml
from ..experiment.store import SIGNATURE_DIGITS
from ..project.discovery import find_project
from ..project.shared import overrides_of
from ..scheduling.expand import with_whole_signature
from ..states.lookup import ProjectLike
from .recipes import ConfigName, resolve_arguments, with_bare_config


def _marked(value: Any, default: Any) -> Any:
    """With `+` before the keys that the defaults lack, and `~` before those that only they have."""
    if not (isinstance(value, dict) and isinstance(default, dict) and default):
        return value
    marked = {
        key if key in default or not str(key)[:1].isidentifier() else f"+{key}": _marked(
            item, default.get(key)
        )
        for key, item in value.items()
    }
    return marked | {f"~{key}": None for key in default if key not in value}


def config_text(
    overrides: Sequence[str] = (),
    *,
    recipe: str | os.PathLike[str] | None = None,
    config: ConfigName = None,
    from_sig: str | None = None,
    project: ProjectLike = None,
) -> str:
    """The whole config of an XP, as YAML. Interpolations stay as they are written, so it holds no secret."""
    project = find_project(project)
    if project.takes_flags:
        raise UsageError(
            "This project's XPs are given as argparse's flags, so it has no config to compose."
        )
    inherited = overrides_of(project, from_sig) if from_sig is not None else []
    overrides, config = with_bare_config(overrides, config, project)
    overrides = resolve_arguments(overrides, config, project, recipe=recipe, inherited=inherited)
    composer = project.composer()
    composed = composer.compose([with_whole_signature(project, one) for one in overrides])
    choices = [one for one in composed.overrides if chooses_option(one, composer.groups)]
    named = (
        {"solver": composed.choices["solver"]}
        if isinstance(composed.choices.get("solver"), str)
        else {}
    )
    for one in choices:
        group, _, option = one.partition("=")
        named |= {key_of(one): None} if one.startswith("~") else {group: option.strip("\"'")}
    defaults = [{group: option} for group, option in named.items()]
    values = _marked(composed.config, composer.compose(choices).config)
    return f"# Signature: {composed.digest[:SIGNATURE_DIGITS]}\n{to_yaml({'defaults': defaults, **values})}"
