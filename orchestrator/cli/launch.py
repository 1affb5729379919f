import sys
from typing import Annotated

from typer import Context, Exit, Option

from ..experiment.state import State
from ..text import say
from . import options as o
from .arguments import own_options


def launch(
    context: Context,
    arguments: o.RecipeAndOverrides = None,
    config: o.Config = None,
    from_sig: o.FromSig = None,
    backend: o.Backend = None,
    no_tail: Annotated[
        bool, Option("--no-tail", "--no-monitoring", help="Return without following the log.")
    ] = False,
    attach: Annotated[
        bool, Option("--attach", "-a", help="Ctrl-C cancels the job, where it would detach.")
    ] = False,
    retry: o.Retry = False,
    replace: o.Replace = False,
    replace_done: o.ReplaceDone = False,
    cancel: o.Cancel = False,
    clear: o.Clear = False,
    on_drift: o.OnDrift = None,
    on_stale: o.OnStale = None,
    code: o.Code = None,
    dry_run: o.DryRun = False,
    script: o.Script = False,
    yes: o.Yes = False,
    gpus: o.Gpus = None,
    partition: o.Partition = None,
    dev: Annotated[bool, Option("--dev", hidden=True)] = False,
    no_git_save: Annotated[
        bool, Option("--no-git-save", help="Take no snapshot: jobs run the live code.")
    ] = False,
    comment: o.Comment = None,
    constraint: o.Constraint = None,
    as_json: o.AsJson = False,
) -> None:
    """Submit one XP, and follow its log until it ends.

    \b
    orch launch optim.lr=0.01 --gpus 4
    orch launch sft --config my.yaml
    orch launch -f 3eb9 seed=2 --no-tail
    orch launch -- --lr=0.01   # In a Dora project on argparse.
    """
    from ..grid import api
    from ..grid.recipes import without_dashes
    from ..project.discovery import find_project
    from ..reports.info import outcome_text
    from ..states.logs import read_logs
    from ..states.staleness import Today
    from ..states.status import observe_one

    project = find_project()
    outcome = api.launch(
        without_dashes(arguments or [], project, own_options(context)),
        config=config,
        project=project,
        from_sig=from_sig,
        backend=backend,
        slurm=o.slurm_flags(
            gpus=gpus,
            partition="devlab" if dev else partition,
            comment=comment,
            constraint=constraint,
        ),
        retry=retry,
        replace=replace,
        replace_done=replace_done,
        on_drift=on_drift,
        on_stale=on_stale,
        code=code,
        snapshot=not no_git_save,
        cancel=cancel,
        clear=clear,
        yes=yes,
        dry_run=dry_run or script,
    )
    status = outcome[0]
    if outcome.unresolved:
        if as_json:
            o.print_json(status.record())
        raise outcome.unresolved
    waits = (attach or not no_tail) and not (dry_run or script or cancel)
    if waits and (status.live or status.is_waiting):
        say(outcome_text(status))
        try:
            for text in read_logs(
                status, follow=True, refresh=lambda: outcome.tend(list(range(len(outcome))))[0]
            ):
                print(text, end="", flush=True, file=sys.stderr if as_json else sys.stdout)
        except KeyboardInterrupt:
            if attach:
                api.cancel(status.sig)
            say(
                "Cancelled."
                if attach
                else f"Detached; the job goes on. `orch logs -f {status.sig}` follows it again."
            )
            raise Exit(o.INTERRUPTED) from None
        [status] = Today(project).mark([observe_one(project.store, status.xp, status.kind)])
    if dry_run or script:
        o.print_requests(outcome.requests, script)
    if as_json:
        o.print_json(status.record())
    elif not script:
        print(outcome_text(status))
    if waits and status.state != State.COMPLETED:
        raise Exit(1)
