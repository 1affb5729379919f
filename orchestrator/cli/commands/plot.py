"""`orch plot`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ...text import printable, say
from .. import options
from ..app import command
from ..streams import print_json


@command()
def plot(
    targets: options.Targets = None,
    metric: Annotated[
        list[str] | None,
        Option(
            "--metric",
            "-m",
            metavar="NAME",
            help="Such as valid.loss or step.lr. Repeat it for more charts.",
        ),
    ] = None,
    smooth: Annotated[
        float, Option(metavar="WEIGHT", help="Smooth as TensorBoard does: 0 to 0.999.")
    ] = 0.0,
    log: Annotated[bool, Option("--log", help="Use a log scale for the values.")] = False,
    x: Annotated[
        str, Option("--x", metavar="auto|epoch|step|time", help="The horizontal axis.")
    ] = "auto",
    where: options.Where = None,
    sort: Annotated[
        list[str] | None,
        Option(
            "--sort", "-s", metavar="NAME,...", help="Show the first in this order, not the best."
        ),
    ] = None,
    limit: Annotated[
        int | None, Option("--limit", "-n", help="How many XPs, up to 30. By default 8.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Write a .png or .svg file.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Draw XPs' curves, with their last and best values.

    \b
    orch plot my_grid
    orch plot 3eb9 --metric step.loss --smooth 0.9 --log
    orch plot my_grid --where 'optim.lr<1e-3' -o losses.png
    """
    from ...reports import plots

    result = plots.plot(
        *(targets or ()),
        metric=metric or (),
        smooth=smooth,
        log=log,
        x=x,
        where=where,
        sort=sort,
        limit=limit,
        output=output,
    )
    if as_json:
        print_json(result.record())
    elif output is None:
        result.print()
    for note in result.notes:
        say(printable(note))
    if output is not None:
        say(printable(f"Wrote {output}"))
