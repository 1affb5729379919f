"""`orch init`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ...text import printable, say
from ..app import command


@command()
def init(
    folder: Annotated[Path, Argument(metavar="[DIR]", help="Where. By default, here.")] = Path(),
    main: Annotated[
        str | None, Option(metavar="SCRIPT", help="The Hydra app to adopt, if there are several.")
    ] = None,
) -> None:
    """Write a small working project to edit, or adopt the Hydra app that is there.

    \b
    orch init my_project
    orch init --main src/train.py
    """
    from ...project.scaffold import init_project

    written = init_project(folder, main)
    for path in written:
        print(printable(str(path)))
    change_folder = "" if folder.resolve() == Path.cwd() else f"cd {shlex.quote(str(folder))} && "
    if any(path.suffix == ".py" for path in written):
        say(f"Next: {change_folder}orch grid my_grid")
    else:
        say(f"The Hydra app is the project's `main`. Next: {change_folder}orch sweep KEY=A,B")
