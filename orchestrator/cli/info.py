from typing import Annotated

from typer import Argument, Context, Option

from ..errors import UsageError
from . import options as o
from .arguments import own_options, split_at_dashes


def info(
    context: Context,
    words: Annotated[
        list[str] | None, Argument(metavar="[SIG|JOB_ID] [OVERRIDES]", help="Which XP.")
    ] = None,
    from_sig: o.FromSig = None,
    job_id: Annotated[str | None, Option("--job-id", "-j", help="Find the XP of this job.")] = None,
    log: Annotated[bool, Option("--log", "-l", help="Print its log too.")] = False,
    tail: Annotated[bool, Option("--tail", "-t", help="Follow its log.")] = False,
    cancel: Annotated[bool, Option("--cancel", "-C", help="Cancel its job first.")] = False,
    metrics: Annotated[bool, Option("--metrics", "-m", hidden=True)] = False,
    as_json: o.AsJson = False,
) -> None:
    """Show one XP: its state, metrics, attempts, lineage and cost, why it failed, and how to run it again.

    \b
    orch info 3eb9
    orch info optim.lr=0.01 seed=1
    orch info --job-id 41_3
    """
    from ..project.discovery import find_project
    from ..reports.info import full_record, report
    from ..states import lookup

    project = find_project()
    own, passed = split_at_dashes(context, words) if project.takes_flags else (words or [], [])
    if any(word.startswith("-") for word in own):
        from ..grid.recipes import without_dashes

        own = without_dashes(own, project, own_options(context))
    overrides = [word for word in own if "=" in word or word.startswith("~")]
    sigs = [word for word in own if word not in overrides] + ([from_sig] if from_sig else [])
    if len(sigs) > 1:
        raise UsageError(
            f"`orch info` shows one XP, not {', '.join(sigs)}. `orch status` shows several."
        )
    status = lookup.info(
        sigs[0] if sigs else None, overrides=[*overrides, *passed], job_id=job_id, project=project
    )
    if cancel and status.live:
        from ..grid import api

        api.cancel(status.sig)
        status = lookup.info(status.sig, project=project)
    if as_json:
        return o.print_json(full_record(status, project))
    print(report(status, project))
    if log or tail:
        o.print_log(status, follow=tail)
