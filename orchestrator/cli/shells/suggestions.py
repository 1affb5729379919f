"""What may stand at the cursor: commands, flags, or the values of an option or an argument.

typer's parser reads the line, and each parameter's `autocompletion` gives its values. typer's own
scripts aren't used, since they let the shell evaluate or split the candidates.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import typer.main
from typer import Context, Typer

from .known import Words

_CURSOR = "\0"
"""Ends the word at the cursor, to show where the parser puts it. No real argument can hold it."""
_CHOICES = re.compile(r"[a-z\d-]+(\|[a-z\d-]+)+")
"""A metavar such as `keep|accept`."""


@dataclass
class Suggestions:
    words: Words = field(default_factory=dict)
    paths: Literal["files", "folders", ""] = ""
    """What the shell should offer if there are no words."""
    prefix: str = ""
    """The `--flag=` that comes before each word."""

    @property
    def kind(self) -> str:
        return "words" if self.words else self.paths


def suggest(app: Typer, before: Sequence[str], typed: str) -> Suggestions:
    """Return what may complete `typed`, given the whole words between `orch` and it."""
    group: Any = typer.main.get_command(app)
    context, rest = _parse(group, [*before, typed + _CURSOR])
    if len(rest) > 1:
        # -P chooses the project, as when the command runs.
        group.callback(**{option.name: context.params.get(option.name) for option in group.params})
        command = group.get_command(context, rest[0].replace("_", "-"))
        if command is None:
            return Suggestions()
        context, _ = _parse(command, rest[1:], context)

    parameter, value = _at_cursor(context)
    is_option = parameter is not None and parameter.param_type_name == "option"
    if is_option and (value == typed or typed.startswith("--")):
        suggestions = _values(context, parameter, value)
        suggestions.prefix = typed.removesuffix(value)
        return suggestions
    if typed.startswith("-") and "--" not in before:
        return Suggestions(_flags(context.command, typed))
    if context.parent is None:
        commands = group.commands.items()
        return Suggestions(
            {name: cmd.get_short_help_str(100) for name, cmd in commands if name.startswith(typed)}
        )
    return _values(context, parameter, typed) if parameter else Suggestions()


def _parse(
    command: Any, words: list[str], parent: Context | None = None
) -> tuple[Context, list[str]]:
    """Return a context whose `params` are the words as they were typed, and the words left over."""
    context = Context(
        command,
        parent,
        resilient_parsing=True,
        ignore_unknown_options=True,
        **command.context_settings,
    )
    context.params, rest, _ = command.make_parser(context).parse_args(words)
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            context.args += [word for word in _words(context, parameter) if _CURSOR not in word]
    return context, rest


def _words(context: Context, parameter: Any) -> list[str]:
    """Return the words that the line gives to a parameter."""
    value = context.params.get(parameter.name)
    if isinstance(value, str):
        return [value]
    return list(value) if isinstance(value, list | tuple) else []


def _at_cursor(context: Context) -> tuple[Any, str]:
    """Return the parameter that takes the word at the cursor, if any, and its value so far."""
    for parameter in context.command.params:
        for word in _words(context, parameter):
            if word.endswith(_CURSOR):
                return parameter, word.removesuffix(_CURSOR)
    return None, ""


def _values(context: Context, parameter: Any, typed: str) -> Suggestions:
    """Return a parameter's own suggestions, and the choices or paths that its metavar shows."""
    metavar = parameter.metavar or ""
    takes_recipe = metavar.startswith("[RECIPE")
    if takes_recipe and (context.args or "=" in typed):  # The rest are overrides.
        return Suggestions()
    words = {item.value: item.help or "" for item in parameter.shell_complete(context, typed)}
    if _CHOICES.fullmatch(metavar):
        words |= {choice: "" for choice in metavar.split("|") if choice.startswith(typed)}
    if "DIR" in metavar:
        return Suggestions(words, "folders")
    return Suggestions(words, "files" if takes_recipe or "FILE" in metavar else "")


def _flags(command: Any, typed: str) -> Words:
    """Return the long flags that start so. A short one is left out until it is typed."""
    flags = {
        flag: option.help or ""
        for option in command.params
        if option.param_type_name == "option" and not option.hidden
        for flag in (*option.opts, *option.secondary_opts)
    }
    flags["--help"] = "Show the help."
    return {
        flag: text
        for flag, text in flags.items()
        if flag == typed or (flag.startswith("--") and flag.startswith(typed))
    }
