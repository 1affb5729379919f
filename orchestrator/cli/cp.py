import shlex
from typing import Annotated

from typer import Argument, Option

from ..text import printable, say


def cp(
    name: Annotated[str, Argument(metavar="RECIPE[/CONFIG]", help="As `orch recipes` lists it.")],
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
    from ..recipes.copies import copy_recipe
    from ..recipes.recipe import BUILT_IN

    path = copy_recipe(name, to, force=force)
    print(printable(str(path)))
    recipe = (
        [name.partition("/")[0]] if "/" in name and name.partition("/")[0] not in BUILT_IN else []
    )
    words = [str(path)] if path.suffix == ".py" else [*recipe, "--config", str(path)]
    say(f"Edit it, then: orch run {shlex.join(words)}")
