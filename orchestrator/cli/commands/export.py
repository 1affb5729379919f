"""`orch export`."""

import re
from typing import Annotated

from typer import Argument, Context, Option

from ...errors import UsageError
from ...text import printable
from .. import options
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
from ..streams import print_json

_SIGNATURE = re.compile(r"[0-9a-f]{8,40}|(?=.*[0-9])[0-9a-f]{4,7}")
_OPTION_OR_OVERRIDE = re.compile(r"--|[+~]*[A-Za-z_][\w.]*=[^/]*$")


@command(ModeParser)
def export(
    context: Context,
    sig: Trained,
    output: Annotated[
        str | None, Argument(metavar="OUT", help="A new folder, or a file that ends in .pt2.")
    ] = None,
    overrides: Changes = None,
    *,
    format: Annotated[
        str | None, Option(metavar="safetensors|pt2", help="pt2 is a torch.export program.")
    ] = None,
    adapter: Annotated[
        bool, Option("--adapter", help="Only LoRA's adapter, in place of the merged model.")
    ] = False,
    force: Force = False,
    flags: ModeFlags,
    as_json: options.AsJson = False,
) -> None:
    """Write a trained XP's model, for use without orch.

    \b
    orch export 3eb9 my_model
    orch export 3eb9 my_program --format pt2 --weights ema
    """
    from ...modes import api

    if output is None or _SIGNATURE.fullmatch(output):
        sigs = " ".join(filter(None, [sig, output, *(overrides or [])]))
        raise UsageError(
            f"What `dora export` does is called `share` here: orch share {sigs}\n"
            f"To export the model, give a path for it: orch export {sig} ./{output or 'my_model'}"
        )
    if _OPTION_OR_OVERRIDE.match(output):
        raise UsageError(
            f"{output} stands where the output's path belongs. "
            "Write orch export SIG OUT [OVERRIDES]."
        )
    with results_only() as results:
        result = api.export(
            sig,
            output,
            format=format,
            adapter=adapter,
            force=force,
            overrides=changes_as_overrides(context, overrides),
            **flags.keywords(),
        )
        if as_json:
            print_json(result.record(), results)
        elif result.done:
            text = f"Exported the {result.done.weights_text} to {result.output}"
            print(printable(text), file=results)
