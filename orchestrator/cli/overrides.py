"""Overrides on a command line, where they stand among the command's own options."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from typer import Context
from typer.core import TyperCommand

from ..errors import UsageError

if TYPE_CHECKING:
    from ..project.project import Project


class OverridesParser(TyperCommand):
    """Parses a command whose unknown options are overrides, or flags of the project's argparse."""

    ignore_unknown_options = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["after_dashes"] = len(args) - args.index("--") - 1 if "--" in args else 0
        configs = sum(word.partition("=")[0] == "--config" for word in args)
        if configs:
            from ..project.discovery import find_project

            # The project's own parser may have a flag of that name.
            if find_project().takes_flags:
                ctx.meta["passes_config_on"] = True
                if any(parameter.name == "config" for parameter in self.params):
                    ctx.params["config"] = None
            elif configs > 1:
                raise UsageError(
                    "--config is given twice, and files aren't merged. Keep one, and add overrides."
                )
        return super().parse_args(ctx, args)

    def get_params(self, ctx: Any) -> list[Any]:
        parameters = super().get_params(ctx)
        if ctx.meta.get("passes_config_on"):
            return [parameter for parameter in parameters if parameter.name != "config"]
        return parameters


def own_options(context: Context) -> list[str]:
    """Return the command's long options, to suggest for a mistyped one."""
    parameters = context.command.get_params(context)
    return [flag for parameter in parameters for flag in parameter.opts if flag.startswith("--")]


def as_overrides(context: Context, words: Sequence[str] | None, project: "Project") -> list[str]:
    """Return the words with KEY=VALUE in place of `--KEY VALUE`, and refuse a mistyped option."""
    from ..grid.recipes import without_dashes

    return without_dashes(words or [], project, own_options(context))


def split_at_dashes(
    context: Context, words: list[str] | None, project: "Project"
) -> tuple[list[str], list[str]]:
    """Return the words for orch, and those after `--`, which are for a project's argparse."""
    words = words or []
    if not project.takes_flags:
        return words, []
    split = max(0, len(words) - context.meta["after_dashes"])
    return words[:split], words[split:]
