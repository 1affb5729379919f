"""`orch launch`."""

import sys
from typing import TYPE_CHECKING, Annotated, TextIO

from typer import Context, Exit, Option

from ...experiment.state import State
from ...text import say
from .. import options
from ..app import command
from ..launching import LaunchFlags, print_requests
from ..overrides import OverridesParser, as_overrides
from ..streams import INTERRUPTED, print_json

if TYPE_CHECKING:
    from ...grid.api import Outcome


@command(OverridesParser)
def launch(
    context: Context,
    arguments: options.RecipeAndOverrides = None,
    *,
    config: options.Config = None,
    from_sig: options.FromSig = None,
    no_tail: Annotated[
        bool, Option("--no-tail", "--no-monitoring", help="Return without following the log.")
    ] = False,
    attach: Annotated[
        bool, Option("--attach", "-a", help="Ctrl-C cancels the job, where it would detach.")
    ] = False,
    flags: LaunchFlags,
    as_json: options.AsJson = False,
) -> None:
    """Submit one XP, and follow its log until it ends.

    \b
    orch launch optim.lr=0.01 --gpus 4
    orch launch sft --config my.yaml
    orch launch -f 3eb9 seed=2 --no-tail
    orch launch -- --lr=0.01   # In a Dora project on argparse.
    """
    from ...grid import api
    from ...project.discovery import find_project
    from ...reports.info import outcome_text
    from ...states.staleness.checker import StalenessChecker
    from ...states.status import observe_one

    project = find_project()
    overrides = as_overrides(context, arguments, project)
    outcome = api.launch(
        overrides, config=config, from_sig=from_sig, project=project, **flags.keywords()
    )
    status = outcome[0]
    if outcome.unresolved:
        if as_json:
            print_json(status.record())
        raise outcome.unresolved
    waits = flags.submits and (attach or not no_tail)
    if waits and (status.live or status.is_waiting):
        say(outcome_text(status))
        _follow(outcome, attach, sys.stderr if as_json else sys.stdout)
        [status] = StalenessChecker(project).mark(
            [observe_one(project.store, status.xp, status.kind)]
        )
    print_requests(outcome.requests, flags)
    if as_json:
        print_json(status.record())
    elif not flags.script:
        print(outcome_text(status))
    if waits and status.state != State.COMPLETED:
        raise Exit(1)


def _follow(outcome: "Outcome", attach: bool, stream: TextIO) -> None:
    """Print the XP's log until its job ends. Ctrl-C ends the command, and with `attach` the job."""
    from ...grid.cancelling import cancel
    from ...states.logs import read_logs

    status, rows = outcome[0], list(range(len(outcome)))
    try:
        for text in read_logs(status, follow=True, refresh=lambda: outcome.tend(rows)[0]):
            print(text, end="", flush=True, file=stream)
    except KeyboardInterrupt:
        if attach:
            cancel(status.sig)
            say("Cancelled.")
        else:
            say(f"Detached; the job goes on. `orch logs -f {status.sig}` follows it again.")
        raise Exit(INTERRUPTED) from None
