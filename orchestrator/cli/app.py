"""The commands and their shared options, for typer."""

import os
from typing import Annotated

import typer

from . import (
    cancel,
    cat,
    completion,
    cp,
    diff,
    doctor,
    eval,
    export,
    gc,
    grid,
    info,
    init,
    launch,
    logs,
    ls,
    plan,
    plot,
    predict,
    preprocess,
    recipes,
    run,
    share,
    status,
    sync,
    tag,
    ui,
    validate,
)
from .arguments import NotesDashes

_DASHED_OVERRIDES = {"ignore_unknown_options": True}

app = typer.Typer(
    help="Run Hydra experiments on Slurm, on Ray or on this machine, and keep track of them.",
    epilog="Start with: orch init my_project && cd my_project && orch grid my_grid",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    # Dora's flags are written with underscores.
    context_settings={
        "token_normalize_func": lambda word: word.replace("_", "-"),
        "help_option_names": ["-h", "--help"],
    },
)
for command in (init.init, grid.grid, status.status, logs.logs, cancel.cancel):
    app.command()(command)
for passing in (info.info, run.run, launch.launch):
    app.command(cls=NotesDashes, context_settings=_DASHED_OVERRIDES)(passing)
for helper in (recipes.recipes, cp.cp):
    app.command()(helper)
for composing in (
    cat.cat,
    validate.validate,
    preprocess.preprocess,
    eval.eval_,
    predict.predict,
    export.export,
):
    app.command(
        composing.__name__.rstrip("_"), cls=NotesDashes, context_settings=_DASHED_OVERRIDES
    )(composing)
for tool in (
    ls.ls,
    diff.diff,
    plot.plot,
    ui.ui,
    tag.tag,
    tag.note,
    sync.sync,
    doctor.doctor,
    gc.gc,
    share.share,
):
    app.command()(tool)
app.command()(plan.plan)
app.command("import")(share.import_)
app.command()(completion.completion)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"orch {version('orch')}")
        raise typer.Exit


@app.callback()
def choose_project(
    package: Annotated[
        str | None,
        typer.Option("--package", "-P", help="Use the project of this package. Also DORA_PACKAGE."),
    ] = None,
    main_module: Annotated[
        str | None,
        typer.Option(
            help="The module of a Dora package that has `main`, if not train. Also DORA_MAIN_MODULE."
        ),
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", hidden=True)] = False,
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    if package:
        os.environ["DORA_PACKAGE"] = package
    if main_module:
        os.environ["DORA_MAIN_MODULE"] = main_module
