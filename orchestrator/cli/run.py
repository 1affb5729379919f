from typing import Annotated

from typer import Argument, Context, Exit, Option

from ..experiment.reasons import Reason
from ..experiment.state import State
from ..text import say
from . import options as o
from .arguments import own_options, split_at_dashes


def run(
    context: Context,
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[RECIPE] [OVERRIDES] [TORCHRUN OPTIONS]", help="Such as sft optim.lr=0.01."
        ),
    ] = None,
    config: o.Config = None,
    distributed: Annotated[
        bool, Option("--ddp", "-d", help="A rank per GPU, or 2 CPU ranks without one.")
    ] = False,
    from_sig: o.FromSig = None,
    clear: o.Clear = False,
    on_drift: o.OnDrift = None,
    on_stale: o.OnStale = None,
    code: o.Code = None,
    git_save: Annotated[
        bool, Option("--git-save", help="Run a snapshot of the code, as a submitted job does.")
    ] = False,
    yes: o.Yes = False,
) -> None:
    """Run one XP in the foreground, where a debugger works.

    RECIPE is a name from `orch recipes`, a Python file or a module.
    Any option of torchrun, such as --nproc-per-node, --nnodes or --rdzv-endpoint, implies -d.

    \b
    orch run optim.lr=0.01
    orch run sft --config my.yaml --optim.lr 1e-4
    orch run -d --nproc-per-node 4
    orch run -f 3eb9 seed=2
    """
    from ..grid import foreground
    from ..grid.recipes import without_dashes
    from ..grid.torchrun_options import NAMES, split_arguments
    from ..project.discovery import find_project
    from ..reports.info import outcome_text

    project = find_project()
    own, passed = (
        split_at_dashes(context, arguments) if project.takes_flags else (arguments or [], [])
    )
    overrides, options = split_arguments(own)
    overrides = without_dashes(overrides, project, [*NAMES, *own_options(context)])
    torchrun = [name if value is None else f"{name}={value}" for name, value in options.items()]
    status = foreground.run(
        [*overrides, *passed],
        config=config,
        snapshot=git_save,
        yes=yes,
        project=project,
        from_sig=from_sig,
        distributed=distributed,
        torchrun=torchrun,
        clear=clear,
        on_drift=on_drift,
        on_stale=on_stale,
        code=code,
    )
    if status is None:
        return
    say(outcome_text(status))
    if status.state == State.CANCELLED:
        say("The same command goes on from where it stopped.")
        raise Exit(o.INTERRUPTED)
    if status.state != State.COMPLETED:
        raise Exit(2 if status.reason is Reason.BAD_CONFIG else 1)
