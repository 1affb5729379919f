"""`orch eval`."""

from typing import Annotated

from typer import Context, Option

from ...text import printable
from .. import options
from ..app import command
from ..modes import Changes, ModeFlags, ModeParser, Trained, changes_as_overrides, results_only
from ..streams import print_json


@command(ModeParser)
def eval_(
    context: Context,
    sig: Trained,
    overrides: Changes = None,
    *,
    data: Annotated[
        list[str] | None,
        Option(
            metavar="FILE...", help="Files or folders to evaluate on. By default, the XP's own."
        ),
    ] = None,
    name: Annotated[
        str | None, Option(help="What the result is called. By default, after the file.")
    ] = None,
    distributed: options.Distributed = False,
    ranks: Annotated[
        int | None, Option("--nproc-per-node", min=1, help="How many ranks. Implies -d.")
    ] = None,
    flags: ModeFlags,
    as_json: options.AsJson = False,
) -> None:
    """Evaluate a trained XP, and record the result with it.

    \b
    orch eval 3eb9 --data test.jsonl
    orch eval 3eb9 --weights last --gpus 4
    orch ls --sort eval.test.loss
    """
    from ...modes.api import evaluate
    from ...reports.info import metrics_text

    with results_only() as results:
        result = evaluate(
            sig,
            data or (),
            name=name,
            distributed=ranks or distributed,
            overrides=changes_as_overrides(context, overrides),
            **flags.keywords(),
        )
        if as_json:
            print_json(result.record(), results)
        elif done := result.done:
            metrics = metrics_text(done.metrics)
            text = f"XP {result.sig} eval.{done.name}: {metrics}, {done.source_text}"
            print(printable(text), file=results)
