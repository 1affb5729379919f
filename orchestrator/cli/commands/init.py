"""`orch init`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument

from ...text import printable, say
from ..app import command


@command()
def init(
    folder: Annotated[Path, Argument(metavar="[DIR]", help="Where. By default, here.")] = Path(),
) -> None:
    """Write a small working project: a config, a grid and a solver to edit.

    \b
    orch init my_project
    """
    from ...project.scaffold import init_project

    for path in init_project(folder):
        print(printable(str(path)))
    change_folder = "" if folder.resolve() == Path.cwd() else f"cd {shlex.quote(str(folder))} && "
    say(f"Next: {change_folder}orch grid my_grid")
