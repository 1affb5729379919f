"""`orch sweep`."""

import re
from functools import partial
from typing import Annotated, Any

from typer import Argument, Context, Option
from typer.core import TyperCommand

from ...errors import UsageError
from ...text import shorten
from .. import options
from ..app import command
from ..grids import GridFlags, run_and_show
from ..overrides import as_overrides
from ..shells import known

_PLACEHOLDER = re.compile(r"(?<!\$)\{[\w.]+\}")
_QUOTED_VALUE = re.compile(r"""[^-=][^=]*=.*["']""")
_CONFIG_FOLDER_FLAGS = ("-cp", "--config-path", "-cd", "--config-dir")


class SweepParser(TyperCommand):
    """Sets aside the words after `--`, so that none of them is taken for a flag of orch."""

    ignore_unknown_options = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            split = args.index("--")
            args, ctx.meta["command"] = args[:split], args[split + 1 :]
        else:
            _refuse_placeholders(args)
        for flag in (word.partition("=")[0] for word in args):
            if flag in _CONFIG_FOLDER_FLAGS:  # `-cp` would pass for `--comment p`.
                from ...grid.sweep_api import other_config_folder

                raise other_config_folder(flag)
        return super().parse_args(ctx, args)


def _refuse_placeholders(words: list[str]) -> None:
    """Notice a command without its `--`, before its flags are read as orch's."""
    for word in words:
        if _PLACEHOLDER.search(word) and not _QUOTED_VALUE.match(word):
            raise UsageError(
                f"{shorten(word)} looks like a part of a command, but there is no `--`. Put that "
                "before the command: orch sweep lr=1,2 -- python run.py --lr {lr}"
            )


@command(SweepParser)
def sweep(
    context: Context,
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[FILE.py|RECIPE] KEY=VALUES... [-- COMMAND]",
            help="Such as lr=0.01,0.1 or 'seed=range(3)', in Hydra's syntax.",
            show_default=False,
            autocompletion=known.offer_sweep_targets,
        ),
    ] = None,
    *,
    name: Annotated[
        str | None,
        Option(
            "--name",
            help="The grid's name. By default it is derived from the sweep.",
            autocompletion=known.offer(known.sweeps),
        ),
    ] = None,
    save: Annotated[
        bool, Option("--save", help="Write the sweep as a grid file, even in a dry run.")
    ] = False,
    trials: Annotated[
        int | None, Option("--trials", help="Search: draw so many XPs, in place of running all.")
    ] = None,
    metric: Annotated[
        str | None, Option("--metric", help="What a search goes by. By default, valid.loss.")
    ] = None,
    mode: Annotated[
        str | None, Option("--mode", metavar="min|max", help="Which value of the metric is best.")
    ] = None,
    parallel: Annotated[
        int | None, Option("--parallel", help="How many trials run at once. By default, 4.")
    ] = None,
    prune: Annotated[
        str | None, Option("--prune", metavar="asha|median", help="Stop poor trials early.")
    ] = None,
    grace: Annotated[
        int | None, Option("--grace", help="The epochs or steps before a trial can be pruned.")
    ] = None,
    config: options.Config = None,
    config_name: Annotated[
        str | None,
        Option("--config-name", "-cn", metavar="NAME", help="A Hydra app's primary config."),
    ] = None,
    multirun: Annotated[bool, Option("--multirun", "-m", hidden=True)] = False,  # Hydra's habit.
    flags: GridFlags,
) -> None:
    """Run all the combinations of some values as a grid, or search among them.

    It sweeps this project, a @hydra.main script, or any command, whose {key}s it fills.
    Safe to run again. Ctrl-C detaches, and the jobs go on.

    \b
    orch sweep optim.lr=0.01,0.1 'seed=range(3)'
    orch sweep train.py lr=0.01,0.1 --name lr --save
    orch sweep 'optim.lr=tag(log,interval(1e-5,0.1))' --trials 30 --prune asha
    orch sweep lr=0.01,0.1 -- python run.py --lr {lr} --out {folder}
    """
    from ...grid import sweep_api
    from ...project.discovery import find_project

    project = find_project()
    words = as_overrides(context, arguments, project)
    template = context.meta.get("command")
    run = partial(
        sweep_api.sweep,
        words,
        command=template,
        config=config,
        config_name=config_name,
        name=name,
        trials=trials,
        metric=metric,
        mode=mode,
        parallel=parallel,
        prune=prune,
        grace=grace,
        project=project,
    )
    run_and_show(run, flags, save=save)
