"""Telling a command's own arguments from those after `--`, which are for the project's argparse parser."""

from typing import Any

from typer import Context
from typer.core import TyperCommand

from ..errors import UsageError


class NotesDashes(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["after_dashes"] = len(args) - args.index("--") - 1 if "--" in args else 0
        if configs := sum(word.partition("=")[0] == "--config" for word in args):
            from ..project.discovery import find_project

            if find_project().takes_flags:  # The project's own parser may have a flag of that name.
                self.params = [parameter for parameter in self.params if parameter.name != "config"]
            elif configs > 1:  # The parser would keep the last without a word.
                raise UsageError(
                    "--config is given twice, and files aren't merged. Keep one, and add overrides."
                )
        return super().parse_args(ctx, args)


def own_options(context: Context) -> list[str]:
    """The command's long options, to suggest for a mistyped one."""
    return [
        name
        for parameter in context.command.params
        for name in parameter.opts
        if name.startswith("--")
    ]


def split_at_dashes(context: Context, words: list[str] | None) -> tuple[list[str], list[str]]:
    words = words or []
    own = max(0, len(words) - context.meta["after_dashes"])
    return words[:own], words[own:]
