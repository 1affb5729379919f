"""The private names of Dora, Hydra and argparse that a worker needs. tests/integration/dora/test_dora_entry.py fails when one moves."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import dora.shep
from dora.hydra import _compare_config
from hydra.core.global_hydra import GlobalHydra

ORIGINAL_FOLDER_VARIABLE = "_DORA_ORIGINAL_DIR"
"""Where `dora.to_absolute_path` starts from in a job with `git_save`, and in the processes that it starts."""


def preemption_callbacks() -> list[Callable[[], None]]:
    return dora.shep._preemption_callbacks


def forget_failed_comparison() -> None:
    """Dora keeps the key that it was at in a default argument, and would put it before every later key."""
    for path in _compare_config.__defaults__ or ():
        path.clear()


def run_hydra_job(config_name: str, task: Callable[..., Any], overrides: list[str]) -> None:
    """What `hydra.main` does after it has parsed the command line, but raising what the task raises."""
    hydra = GlobalHydra.instance().hydra
    assert hydra is not None
    hydra.run(config_name=config_name, task_function=task, overrides=overrides)


def actions_of(parser: argparse.ArgumentParser) -> Iterator[argparse.Action]:
    """Those of its subcommands too."""
    for action in parser._actions:
        yield action
        if isinstance(action, argparse._SubParsersAction):
            for inner in action.choices.values():
                yield from actions_of(inner)
