from typing import Annotated

from typer import Argument, Context, Option

from ..text import count
from . import options as o
from .arguments import own_options


def validate(
    context: Context,
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[RECIPE|GRID|FILE.yaml] [OVERRIDES]",
            help="By default, the project's defaults.",
        ),
    ] = None,
    config: o.Config = None,
    gpus: o.Gpus = None,
    no_imports: Annotated[
        bool, Option("--no-imports", help="Import no classes, which saves loading torch.")
    ] = False,
) -> None:
    """Report all that is wrong with a config or a grid, without training.

    It checks keys, types, batch sizes, data files, and the classes that the config names.

    \b
    orch validate my.yaml
    orch validate sft --config smollm2_lora datasource.train=chats.jsonl --gpus 4
    orch validate my_grid
    """
    from ..grid.recipes import without_dashes
    from ..project.discovery import find_project
    from ..validation import api

    project = find_project()
    result = api.validate(
        without_dashes(arguments or [], project, own_options(context)),
        config=config,
        slurm=o.slurm_flags(gpus=gpus),
        imports=not no_imports,
        project=project,
    )
    result.check()
    print(
        f"No problems in {f'XP {result.sigs[0]}' if len(result.sigs) == 1 else count(len(result.sigs), 'XP')}."
    )
