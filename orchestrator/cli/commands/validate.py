"""`orch validate`."""

from typing import Annotated

from typer import Context, Option

from ...text import count
from .. import options
from ..app import command
from ..overrides import OverridesParser, as_overrides


@command(OverridesParser)
def validate(
    context: Context,
    arguments: options.SubjectAndOverrides = None,
    config: options.Config = None,
    gpus: options.Gpus = None,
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
    from ...project.discovery import find_project
    from ...validation import api

    project = find_project()
    result = api.validate(
        as_overrides(context, arguments, project),
        config=config,
        slurm=options.JobFlags(gpus=gpus).slurm(),
        imports=not no_imports,
        project=project,
    )
    result.check()
    checked = f"XP {result.sigs[0]}" if len(result.sigs) == 1 else count(len(result.sigs), "XP")
    print(f"No problems in {checked}.")
