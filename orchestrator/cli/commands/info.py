"""`orch info`."""

from typing import Annotated

from typer import Argument, Context, Option

from ...errors import UsageError
from .. import options
from ..app import command
from ..overrides import OverridesParser, as_overrides, split_at_dashes
from ..streams import print_json, print_log


@command(OverridesParser)
def info(
    context: Context,
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[SIG|JOB_ID] [OVERRIDES]", help="Which XP.", autocompletion=options.SIGNATURES
        ),
    ] = None,
    from_sig: options.FromSig = None,
    job_id: Annotated[str | None, Option("--job-id", "-j", help="Find the XP of this job.")] = None,
    log: Annotated[bool, Option("--log", "-l", help="Print its log too.")] = False,
    tail: Annotated[bool, Option("--tail", "-t", help="Follow its log.")] = False,
    cancel: Annotated[bool, Option("--cancel", "-C", help="Cancel its job first.")] = False,
    metrics: Annotated[bool, Option("--metrics", "-m", hidden=True)] = False,  # Dora has it.
    as_json: options.AsJson = False,
) -> None:
    """Show one XP: its state, metrics, attempts, lineage, cost and failure, and how to rerun it.

    \b
    orch info 3eb9
    orch info optim.lr=0.01 seed=1
    orch info --job-id 41_3
    """
    from ...project.discovery import find_project
    from ...reports.info import full_record, report
    from ...states import lookup

    project = find_project()
    words, project_flags = split_at_dashes(context, arguments, project)
    if any(word.startswith("-") for word in words):  # Only this needs the slow-loading composer.
        words = as_overrides(context, words, project)
    overrides = [word for word in words if "=" in word or word.startswith("~")]
    sigs = [word for word in words if word not in overrides]
    if from_sig:
        sigs.append(from_sig)
    if len(sigs) > 1:
        raise UsageError(
            f"`orch info` shows one XP, not {', '.join(sigs)}. `orch status` shows several."
        )
    sig = sigs[0] if sigs else None
    status = lookup.info(sig, overrides=overrides + project_flags, job_id=job_id, project=project)
    if cancel and status.live:
        from ...grid import cancelling

        cancelling.cancel(status.sig)
        status = lookup.info(status.sig, project=project)
    if as_json:
        print_json(full_record(status, project))
        return
    print(report(status, project))
    if log or tail:
        print_log(status, follow=tail)
