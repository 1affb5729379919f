"""The private names of Dora, Hydra and argparse that a worker needs. A test fails if one moves."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import dora.shep
from dora.hydra import _compare_config
from hydra.core.global_hydra import GlobalHydra

ORIGINAL_FOLDER_VARIABLE = "_DORA_ORIGINAL_DIR"
"""Where `dora.to_absolute_path` starts from in a job with `git_save`, and in its children."""


def preemption_callbacks() -> list[Callable[[], None]]:
    """Dora's own list of the callbacks that the project has registered."""
    return dora.shep._preemption_callbacks


def forget_failed_comparison() -> None:
    """Clear the key at which Dora failed to compare configs: it would prefix every later key."""
    for path in _compare_config.__defaults__ or ():
        path.clear()


def run_hydra_job(config_name: str, task: Callable[..., Any], overrides: list[str]) -> None:
    """Do what `hydra.main` does after parsing the command line, but raise what the task raises."""
    hydra = GlobalHydra.instance().hydra
    assert hydra is not None
    hydra.run(config_name=config_name, task_function=task, overrides=overrides)


def actions_of(parser: argparse.ArgumentParser) -> Iterator[argparse.Action]:
    """The actions of a parser and of its subcommands."""
    for action in parser._actions:
        yield action
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                yield from actions_of(subparser)
