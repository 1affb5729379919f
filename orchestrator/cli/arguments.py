"""Telling a command's own arguments from those after `--`, which are for the project's argparse parser."""

from typing import Any

from typer import Context
from typer.core import TyperCommand


class NotesDashes(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["after_dashes"] = len(args) - args.index("--") - 1 if "--" in args else 0
        return super().parse_args(ctx, args)


def split_at_dashes(context: Context, words: list[str] | None) -> tuple[list[str], list[str]]:
    words = words or []
    own = max(0, len(words) - context.meta["after_dashes"])
    return words[:own], words[own:]
