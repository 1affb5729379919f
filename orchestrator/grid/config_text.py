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
from ..text import printable
from .recipes import ConfigName, as_words, resolve_arguments, with_bare_config


def _marked(value: Any, default: Any) -> Any:
    """Put `+` before the keys that the defaults lack, and add `~KEY` for those only they have."""
    if not (isinstance(value, dict) and isinstance(default, dict) and default):
        return value
    marked = {}
    for key, item in value.items():
        is_new = key not in default and str(key)[:1].isidentifier()
        marked[f"+{key}" if is_new else key] = _marked(item, default.get(key))
    return marked | {f"~{key}": None for key in default if key not in value}


def _defaults_list(solver: object, choices: Sequence[str]) -> list[dict[str, str | None]]:
    """Return the `defaults` entries for the solver and for the overrides that choose options."""
    options: dict[str, str | None] = {"solver": solver} if isinstance(solver, str) else {}
    for choice in choices:
        group, _, option = choice.partition("=")
        if choice.startswith("~"):
            options[key_of(choice)] = None
        else:
            options[group] = option.strip("\"'")
    return [{group: option} for group, option in options.items()]


def config_text(
    overrides: Sequence[str] = (),
    *,
    recipe: str | os.PathLike[str] | None = None,
    config: ConfigName = None,
    from_sig: str | None = None,
    project: ProjectLike = None,
) -> str:
    """Return the whole config of an XP as YAML.

    Interpolations stay as they are written, so the text holds no secret.

    Args:
        overrides: The XP's overrides, as in `["optim.lr=0.01"]`.
        recipe: A recipe's name, its Python file or its module.
        config: A config's name, or a YAML file.
        from_sig: An XP whose overrides come before these.
        project: The project, or a folder in it. By default, that of the current folder.

    Raises:
        UsageError: If the config can't be composed.
    """
    project = find_project(project)
    inherited = overrides_of(project, from_sig) if from_sig is not None else []
    project = project.for_xp([*inherited, *as_words(overrides)])
    if project.takes_flags:
        raise UsageError(
            "This project's XPs are given as argparse's flags, so it has no config to compose."
        )
    overrides, config = with_bare_config(overrides, config, project)
    overrides = resolve_arguments(overrides, config, project, recipe=recipe, inherited=inherited)
    composer = project.composer()
    composed = composer.compose([with_whole_signature(project, text) for text in overrides])
    composed.require_complete()
    choices = [text for text in composed.overrides if chooses_option(text, composer.groups)]
    defaults = _defaults_list(composed.choices.get("solver"), choices)
    header = f"# Signature: {composed.digest[:SIGNATURE_DIGITS]}\n"
    if project.program:
        header += f"# Runs: {printable(project.program.text)}\n"
    if not project.has_config_files:
        return header + to_yaml(composed.config)
    values = _marked(composed.config, composer.compose(choices).config)
    for key, value in composed.delta:
        if key.startswith("hydra."):
            values[f"+{key}"] = value
    return header + to_yaml({"defaults": defaults, **values})
