"""Giving an `@argparse_main` function the values of its stored config, though it parses the command line itself."""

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
from . import internals as dora_internals
from .composer import stored_form

logger = logging.getLogger(__name__)

Changes = dict[str, tuple[Any, Any]]
"""For each argument, what the parser gives now and what takes its place."""


def _same(one: Any, other: Any) -> bool:
    one, other = stored_form(one), stored_form(other)
    return one == other or repr(one) == repr(other)  # NaN differs from itself.


def _readings(text: str, like: Any, action: argparse.Action | None) -> Iterator[Any]:
    """The objects that the text may stand for, the likeliest first."""
    convert = action.type if action else None
    for kind in (type(like), convert):
        if isinstance(kind, type) and issubclass(kind, Enum):
            yield from kind
    if isinstance(like, PurePath):
        yield type(like)(text)
    yield from (action and action.choices) or ()
    if callable(convert) and not isinstance(
        convert, argparse.FileType
    ):  # That one would create the file.
        with suppress(Exception):
            yield convert(text)
    if like is None or isinstance(like, str | int | float):
        yield text


def _typed(stored: Any, like: Any, action: argparse.Action | None) -> Any:
    """A stored value as the parser would give it. `like` is what it gives now. Raises LookupError if nothing fits."""
    if isinstance(stored, list):
        kind = type(like) if type(like) in (tuple, set, frozenset) else list
        first = next(iter(like), None) if isinstance(like, list | tuple | set | frozenset) else None
        return kind(_typed(item, first, action) for item in stored)
    if not isinstance(stored, str):
        return stored
    for value in _readings(stored, like, action):
        if stored_form(value) == stored:
            return value
    raise LookupError(stored)


def find_changes(
    parsed: argparse.Namespace, stored: Config, drifted: Collection[str], parser: Any
) -> Changes:
    """A default that differs without having drifted depends on the machine, as in `"cuda" if ... else "cpu"`.

    The job's own is the right one then, unless it is a path into the code snapshot, which has no data.
    """
    actions = (
        {action.dest: action for action in dora_internals.actions_of(parser)} if parser else {}
    )
    snapshot, changes, stored = active(), {}, revealed(stored)
    for key, now in vars(parsed).items():
        if key not in stored or _same(now, stored[key]):
            continue
        has_drifted = any(name == key or name.startswith(f"{key}.") for name in drifted)
        if has_drifted or (snapshot and snapshot.orch_snapshot in str(now)):
            with suppress(LookupError):
                changes[key] = now, _typed(stored[key], now, actions.get(key))
                continue
        why = (
            "which orch can't turn back into an object" if has_drifted else "where it was submitted"
        )
        logger.warning(
            "The default of %s is %s here, not %s, %s.", key, *map(_shown, (now, stored[key])), why
        )
    return changes


def _shown(value: Any) -> str:
    return shorten(repr(stored_form(value)))


def apply(parsed: argparse.Namespace, changes: Changes) -> None:
    for key, (now, stored) in changes.items():
        if hasattr(parsed, key) and _same(getattr(parsed, key), now):
            setattr(parsed, key, stored)


def use_stored_values(stack: ExitStack, changes: Changes) -> None:
    """In every parser that reads the job's command line, since a `main` may build its own anew."""
    parse, command_line = argparse.ArgumentParser.parse_known_args, sys.argv[1:]

    def parse_known_args(
        self: argparse.ArgumentParser, args: Any = None, namespace: Any = None
    ) -> Any:
        is_own = args is None or (isinstance(args, list | tuple) and list(args) == command_line)
        parsed, rest = parse(self, args, namespace)
        if is_own:
            apply(parsed, changes)
        return parsed, rest

    if changes:
        patches.replace(stack, argparse.ArgumentParser, "parse_known_args", parse_known_args)
