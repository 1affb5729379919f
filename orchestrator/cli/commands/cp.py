"""`orch cp`."""

import shlex
from typing import Annotated

from typer import Argument, Option

from ...text import printable, say
from ..app import command
from ..shells import known


@command()
def cp(
    name: Annotated[
        str,
        Argument(
            metavar="RECIPE[/CONFIG]",
            help="As `orch recipes` lists it.",
            autocompletion=known.offer(known.recipes, known.configs),
        ),
    ],
    to: Annotated[
        str | None, Argument(metavar="[FILE]", help="A file or a folder. By default, here.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Copy a named config or a recipe's source, to edit.

    \b
    orch cp sft/smollm2_lora my.yaml
    orch cp sft my_sft.py
    """
    from ...recipes.copies import copy_recipe
    from ...recipes.recipe import BUILT_IN

    path = copy_recipe(name, to, force=force)
    print(printable(str(path)))
    recipe, slash, _ = name.partition("/")
    if path.suffix == ".py":
        words = [str(path)]
    elif slash and recipe not in BUILT_IN:
        words = [recipe, "--config", str(path)]
    else:
        words = ["--config", str(path)]
    say(f"Edit it, then: orch run {shlex.join(words)}")
