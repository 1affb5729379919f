"""What may stand at the cursor, found by walking typer's description of the commands.

typer's own completion isn't used: its scripts let the shell evaluate or split the candidates.
"""

import inspect
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from . import known

Words = dict[str, str]
"""Each word's description, which may be empty."""
Source = Callable[[str], Words]

_SOURCES: dict[str, Sequence[Source]] = {
    **dict.fromkeys(("sig", "sigs", "from_sig", "a", "b", "info words"), (known.signatures,)),
    **dict.fromkeys(("target", "targets"), (known.grids, known.signatures)),
    "grid": (known.grids,),
    **dict.fromkeys(("grid name", "plan results"), (known.grid_files,)),
    "forget": (known.recorded_grids,),
    **dict.fromkeys(("run arguments", "launch arguments", "cat arguments"), (known.recipes,)),
    **dict.fromkeys(
        ("validate arguments", "preprocess arguments"), (known.grid_files, known.recipes)
    ),
    "cp name": (known.recipes, known.configs),
    "plan model": (known.models,),
    "plan gpu": (known.gpus,),
    "plan interconnect": (known.interconnects,),
    "backend": (known.backends,),
    "package": (known.packages,),
}
"""By a parameter's name, or by its command's name and its own."""
_VARIABLES = {"package": "DORA_PACKAGE", "main_module": "DORA_MAIN_MODULE"}


@dataclass
class Suggestions:
    words: Words = field(default_factory=dict)
    paths: Literal["files", "folders", ""] = ""
    """What the shell should offer if there are no words."""
    lead: str = ""
    """The `--flag=` that comes before each of them."""

    @property
    def kind(self) -> str:
        return "words" if self.words else self.paths


def _starting(typed: str, words: Words) -> Words:
    return {word: text for word, text in words.items() if word.startswith(typed)}


def _parts(hint: Any) -> Iterator[Any]:
    yield hint
    for part in get_args(hint):
        yield from _parts(part)


def _values(command: Any, parameter: Any, typed: str, given: Sequence[str]) -> Suggestions:
    """`given` are the command's arguments so far."""
    words: Words = {}
    metavar = parameter.metavar or ""
    hints = list(_parts(get_type_hints(inspect.unwrap(command.callback)).get(parameter.name)))
    for hint in hints:
        if get_origin(hint) is Literal:
            words |= dict.fromkeys(map(str, get_args(hint)), "")
        elif isinstance(hint, type) and issubclass(hint, Enum):
            words |= {str(member.value): "" for member in hint}
    if re.fullmatch(r"[a-z\d-]+(\|[a-z\d-]+)+", choices := metavar.strip("[].")):
        words |= dict.fromkeys(choices.split("|"), "")
    if metavar.startswith("[RECIPE") and "OVERRIDES" in metavar and (given or "=" in typed):
        return Suggestions()
    sources = _SOURCES.get(f"{command.name} {parameter.name}") or _SOURCES.get(parameter.name, ())
    for source in [partial(known.configs, given=given)] if parameter.name == "config" else sources:
        words |= known.safely(source, typed)
    is_path = Path in hints or "FILE" in metavar or metavar.startswith("[RECIPE")
    return Suggestions(
        _starting(typed, words), "folders" if "DIR" in metavar else "files" if is_path else ""
    )


def _options(command: Any) -> dict[str, Any]:
    options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
    return {
        flag.replace("_", "-"): option
        for option in options
        for flag in (*option.opts, *option.secondary_opts)
    }


def _takes_value(option: Any) -> bool:
    return option is not None and not option.is_flag and not option.count


def _option_in(word: str, command: Any) -> tuple[Any, str | None]:
    """The option that a word names, and the value if the word holds that too, as in `--gpus=1` and `-yg1`."""
    options = _options(command)
    if word.startswith("--"):
        flag, equals, value = word.partition("=")
        return options.get(flag.replace("_", "-")), value if equals else None
    for place, letter in enumerate(word[1:], 2):
        if _takes_value(option := options.get(f"-{letter}")):
            return option, word[place:] or None
    return None, None


def _flags(command: Any, typed: str) -> Words:
    """Short flags are left out until one is typed: they would double the list."""
    flags = {
        flag: option.help or "" for flag, option in _options(command).items() if not option.hidden
    }
    flags["--help"] = "Show the help."
    return {
        flag: text
        for flag, text in _starting(typed, flags).items()
        if flag[1] == "-" or flag == typed
    }


def suggest(before: Sequence[str], typed: str) -> Suggestions:
    """`before` has the whole words after `orch`. As when the command runs, -P goes into the environment."""
    from typer.main import get_command

    from ..app import app

    group: Any = get_command(app)
    command, waiting, given, has_dashes = group, None, list[str](), False
    for word in before:
        value: str | None = None
        if waiting:
            value = word
        elif word == "--" and not has_dashes:
            has_dashes = True
        elif word.startswith("-") and word != "-" and not has_dashes:
            option, value = _option_in(word, command)
            waiting = option if _takes_value(option) else None
        elif command is not group:
            given.append(word)
        elif (command := group.commands.get(word.replace("_", "-"))) is None:
            return Suggestions()
        if waiting and value is not None:
            if command is group and waiting.name in _VARIABLES:
                os.environ[_VARIABLES[waiting.name]] = value
            waiting = None
    if waiting:
        return _values(command, waiting, typed, given)
    if typed.startswith("-") and not has_dashes:
        option, value = _option_in(typed, command) if typed.startswith("--") else (None, None)
        if value is None or not _takes_value(option):
            return Suggestions(_flags(command, typed))
        found = _values(command, option, value, given)
        return Suggestions(found.words, found.paths, typed[: len(typed) - len(value)])
    if command is group:
        shown = {
            name: one.get_short_help_str(100)
            for name, one in group.commands.items()
            if not one.hidden
        }
        return Suggestions(_starting(typed, shown))
    arguments = [
        parameter for parameter in command.params if parameter.param_type_name == "argument"
    ]
    at_cursor = (
        one
        for at, one in enumerate(arguments)
        if at == len(given) or (at < len(given) and one.nargs == -1)
    )
    return next((_values(command, argument, typed, given) for argument in at_cursor), Suggestions())
