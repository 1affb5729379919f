"""The commands. Each is a module with one function, which parses, calls and prints.

To add one, write a module with a function under `@command()`, and add the module's name below.
Import the command's work inside the function: `--help` and Tab load all of these modules.
"""

import copy
import functools
from importlib import import_module

from typer import Typer

from ..app import app

MODULES = (
    "init",
    "grid",
    "sweep",
    "status",
    "logs",
    "cancel",
    "info",
    "run",
    "launch",
    "recipes",
    "cp",
    "cat",
    "validate",
    "preprocess",
    "eval",
    "predict",
    "export",
    "ls",
    "diff",
    "plot",
    "ui",
    "tag",
    "note",
    "sync",
    "doctor",
    "gc",
    "share",
    "import_",
    "plan",
    "completion",
)
"""In the order in which `orch --help` lists them."""


@functools.cache
def load_app(only: str | None = None) -> Typer:
    """Return the application with every command added to it.

    Args:
        only: If this is a command's name, the application has just that one, and starts sooner.
    """
    names = {module.rstrip("_"): module for module in MODULES}
    wanted = [only] if only and only in names else list(names)
    for name in wanted:
        import_module(f".{names[name]}", __name__)
    by_name = {command.name: command for command in app.registered_commands}
    loaded = copy.copy(app)
    loaded.registered_commands = [by_name[name] for name in wanted]
    return loaded
