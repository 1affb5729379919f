"""`orch run`."""

from typing import Annotated

from typer import Argument, Context, Exit, Option

from ...experiment.reasons import Reason
from ...experiment.state import State
from ...text import say
from .. import options
from ..app import command
from ..overrides import OverridesParser, own_options, split_at_dashes
from ..shells import known
from ..streams import INTERRUPTED


@command(OverridesParser)
def run(
    context: Context,
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[RECIPE] [OVERRIDES] [TORCHRUN OPTIONS]",
            help="Such as sft optim.lr=0.01.",
            autocompletion=known.offer(known.recipes),
        ),
    ] = None,
    config: options.Config = None,
    distributed: options.Distributed = False,
    from_sig: options.FromSig = None,
    clear: options.Clear = False,
    on_drift: options.OnDrift = None,
    on_stale: options.OnStale = None,
    code: options.Code = None,
    git_save: Annotated[
        bool, Option("--git-save", help="Run a snapshot of the code, as a submitted job does.")
    ] = False,
    yes: options.Yes = False,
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
    from ...grid import foreground
    from ...grid.recipes import without_dashes
    from ...grid.torchrun_options import NAMES, split_arguments
    from ...project.discovery import find_project
    from ...reports.info import outcome_text

    project = find_project()
    project.expect_training()
    words, project_flags = split_at_dashes(context, arguments, project)
    words, torchrun = split_arguments(words)
    overrides = without_dashes(words, project, [*NAMES, *own_options(context)])
    status = foreground.run(
        overrides + project_flags,
        config=config,
        from_sig=from_sig,
        distributed=distributed,
        torchrun=[name if value is None else f"{name}={value}" for name, value in torchrun.items()],
        clear=clear,
        on_drift=on_drift,
        on_stale=on_stale,
        code=code,
        snapshot=git_save,
        yes=yes,
        project=project,
    )
    if status is None:
        return
    say(outcome_text(status))
    if status.state == State.CANCELLED:
        say("The same command goes on from where it stopped.")
        raise Exit(INTERRUPTED)
    if status.state != State.COMPLETED and status.reason is not Reason.NO_RESULT:
        raise Exit(2 if status.reason is Reason.BAD_CONFIG else 1)
