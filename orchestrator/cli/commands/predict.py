"""`orch predict`."""

from typing import Annotated

from typer import Context, Option

from ...errors import UsageError
from ...text import count, say
from ..app import command
from ..modes import (
    Changes,
    Force,
    ModeFlags,
    ModeParser,
    Trained,
    changes_as_overrides,
    results_only,
)


@command(ModeParser)
def predict(
    context: Context,
    sig: Trained,
    overrides: Changes = None,
    *,
    inputs: Annotated[
        list[str],
        Option(
            "--input",
            "-i",
            metavar="TEXT|FILE|FOLDER...",
            help="One or more, or - for the standard input's lines.",
        ),
    ],
    text: Annotated[
        bool, Option("--text", help="Take the inputs as text, even if they look like paths.")
    ] = False,
    batch_size: Annotated[
        int | None, Option(help="Inputs at a time. By default, the config's batch size.")
    ] = None,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="FILE", help="In place of stdout.")
    ] = None,
    force: Force = False,
    flags: ModeFlags,
) -> None:
    """Run a trained XP on new inputs, and print a line of JSON for each.

    \b
    orch predict 3eb9 --input "The first" "The second"
    orch predict 3eb9 --input prompts.jsonl --output answers.jsonl --gpus 1
    """
    from ...modes import api

    is_printed = output in (None, "-")
    if flags.no_wait and is_printed:
        raise UsageError(
            "With --no-tail, nobody is there to print the predictions. Add --output FILE."
        )
    with results_only() as results:
        result = api.predict(
            sig,
            inputs,
            output=results if is_printed else output,
            batch_size=batch_size,
            text=text,
            force=force,
            overrides=changes_as_overrides(context, overrides),
            **flags.keywords(),
        )
    if result.count and not is_printed:
        say(f"Wrote {count(result.count, 'prediction')} to {result.output}.")
