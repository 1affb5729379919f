"""The commands. Each is a module with one function, which parses, calls and prints.

To add one, write a module with a function under `@command()`, and add the module's name below.
Import the command's work inside the function: `--help` and Tab load all of these modules.
"""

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


def load_app() -> Typer:
    """Return the application with every command added to it."""
    for module in MODULES:
        import_module(f".{module}", __name__)
    return app
