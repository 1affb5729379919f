"""The typer application, its global options, and the decorator that adds a command to it."""

import inspect
import os
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from typing import Annotated, Any

from typer import Exit, Option, Typer
from typer.core import TyperCommand

from .shells import known

CommandFunction = Callable[..., None]

app = Typer(
    help="Run Hydra experiments on Slurm, on Ray or on this machine, and keep track of them.",
    epilog="Start with: orch init my_project && cd my_project && orch grid my_grid",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={
        "token_normalize_func": lambda word: word.replace("_", "-"),  # Dora's flags have `_`.
        "help_option_names": ["-h", "--help"],
    },
)


def command(
    parser: type[TyperCommand] = TyperCommand,
) -> Callable[[CommandFunction], CommandFunction]:
    """Make a function the command of its name, without a trailing `_`. Its docstring is the help.

    The function's parameters are typer's arguments and options. One whose type is a dataclass
    stands for all the options that are its fields, so that commands can share a group of them.

    Args:
        parser: `OverridesParser`, for a command that takes `--KEY VALUE` as an override.
    """

    def register(function: CommandFunction) -> CommandFunction:
        app.command(function.__name__.rstrip("_"), cls=parser)(_with_groups_spread(function))
        return function

    return register


def _with_groups_spread(function: CommandFunction) -> CommandFunction:
    """Return a function that takes the fields of each dataclass in place of that dataclass."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(function).parameters.items():
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += inspect.signature(parameter.annotation).parameters.values()
        else:
            parameters.append(parameter)

    @wraps(function)
    def spread(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        function(**values)

    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    spread.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return spread


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"orch {version('orch')}")
        raise Exit


@app.callback()
def _choose_project(
    package: Annotated[
        str | None,
        Option(
            "--package",
            "-P",
            help="Use the project of this package. Also DORA_PACKAGE.",
            autocompletion=known.offer(known.packages),
        ),
    ] = None,
    main_module: Annotated[
        str | None,
        Option(
            help="The module of a Dora package that has `main`, if not train. "
            "Also DORA_MAIN_MODULE."
        ),
    ] = None,
    verbose: Annotated[bool, Option("--verbose", "-v", hidden=True)] = False,  # Dora has it.
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    if package:
        os.environ["DORA_PACKAGE"] = package
    if main_module:
        os.environ["DORA_MAIN_MODULE"] = main_module
