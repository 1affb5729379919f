"""The private names of Dora and argparse that a worker needs. A test fails if one moves."""

import argparse
from collections.abc import Callable, Iterator

import dora.shep
from dora.hydra import _compare_config

ORIGINAL_FOLDER_VARIABLE = "_DORA_ORIGINAL_DIR"
"""Where `dora.to_absolute_path` starts from in a job with `git_save`, and in its children."""


def preemption_callbacks() -> list[Callable[[], None]]:
    """Dora's own list of the callbacks that the project has registered."""
    return dora.shep._preemption_callbacks


def forget_failed_comparison() -> None:
    """Clear the key at which Dora failed to compare configs: it would prefix every later key."""
    for path in _compare_config.__defaults__ or ():
        path.clear()


def actions_of(parser: argparse.ArgumentParser) -> Iterator[argparse.Action]:
    """The actions of a parser and of its subcommands."""
    for action in parser._actions:
        yield action
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                yield from actions_of(subparser)
