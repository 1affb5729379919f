"""Giving an `@argparse_main` function its stored values, though it parses the command line."""

import argparse
import logging
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from enum import Enum
from pathlib import PurePath
from typing import Any

from ..experiment.config import Config
from ..secrets import revealed
from ..text import shorten
from ..worker import patches
from ..worker.redirect import active
from . import internals
from .composer import stored_form

logger = logging.getLogger(__name__)

Replacements = dict[str, tuple[Any, Any]]
"""For each argument, what the parser gives and what takes its place."""


def _is_same(first: Any, second: Any) -> bool:
    first, second = stored_form(first), stored_form(second)
    return first == second or repr(first) == repr(second)  # NaN differs from itself.


def _candidates(text: str, parsed: Any, action: argparse.Action | None) -> Iterator[Any]:
    """The objects that a stored text may stand for, the likeliest first."""
    convert = action.type if action else None
    for kind in (type(parsed), convert):
        if isinstance(kind, type) and issubclass(kind, Enum):
            yield from kind
    if isinstance(parsed, PurePath):
        yield type(parsed)(text)
    if action and action.choices:
        yield from action.choices
    if callable(convert) and not isinstance(convert, argparse.FileType):  # That creates the file.
        with suppress(Exception):
            yield convert(text)
    if parsed is None or isinstance(parsed, str | int | float):
        yield text


def _typed(stored: Any, parsed: Any, action: argparse.Action | None) -> Any:
    """A stored value as the parser would give it, by the example of `parsed`.

    Raises:
        LookupError: If no object fits.
    """
    if isinstance(stored, list):
        is_collection = isinstance(parsed, list | tuple | set | frozenset)
        example = next(iter(parsed), None) if is_collection else None
        kind = type(parsed) if type(parsed) in (tuple, set, frozenset) else list
        return kind(_typed(item, example, action) for item in stored)
    if not isinstance(stored, str):
        return stored
    for value in _candidates(stored, parsed, action):
        if stored_form(value) == stored:
            return value
    raise LookupError(stored)


def _find_replacements(
    namespace: argparse.Namespace, config: Config, drifted: Collection[str], parser: Any
) -> Replacements:
    """The stored values that must replace parsed ones.

    A default that differs without having drifted depends on the machine, as a device may. The job's
    own is the right one then, unless it is a path into the job's copy of the project.
    """
    actions = {action.dest: action for action in internals.actions_of(parser)} if parser else {}
    redirect = active()
    copies = (redirect.orch_snapshot, redirect.workspace) if redirect else ()
    stored = revealed(config)
    replacements = {}
    for key, parsed in vars(namespace).items():
        if key not in stored or _is_same(parsed, stored[key]):
            continue
        has_drifted = any(name == key or name.startswith(f"{key}.") for name in drifted)
        if has_drifted or any(copy and copy in str(parsed) for copy in copies):
            with suppress(LookupError):
                replacements[key] = parsed, _typed(stored[key], parsed, actions.get(key))
                continue
        here, there = (shorten(repr(stored_form(value))) for value in (parsed, stored[key]))
        why = "where it was submitted"
        if has_drifted:
            why = "which orch can't turn back into an object"
        logger.warning("The default of %s is %s here, not %s, %s.", key, here, there, why)
    return replacements


def _replace_values(namespace: argparse.Namespace, replacements: Replacements) -> None:
    for key, (parsed, stored) in replacements.items():
        if hasattr(namespace, key) and _is_same(getattr(namespace, key), parsed):
            setattr(namespace, key, stored)


def use_stored_values(
    stack: ExitStack,
    namespace: argparse.Namespace,
    config: Config,
    drifted: Collection[str],
    parser: argparse.ArgumentParser | None,
) -> None:
    """Put stored values in the namespace, and in any other parse of the job's command line.

    A `main` may build a parser of its own anew.
    """
    replacements = _find_replacements(namespace, config, drifted, parser)
    if not replacements:
        return
    _replace_values(namespace, replacements)
    original, command_line = argparse.ArgumentParser.parse_known_args, sys.argv[1:]

    def parse_known_args(
        self: argparse.ArgumentParser, args: Any = None, namespace: Any = None
    ) -> Any:
        parsed, rest = original(self, args, namespace)
        if args is None or (isinstance(args, list | tuple) and list(args) == command_line):
            _replace_values(parsed, replacements)
        return parsed, rest

    patches.replace(stack, argparse.ArgumentParser, "parse_known_args", parse_known_args)
