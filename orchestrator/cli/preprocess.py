from typing import Annotated

from typer import Argument, Option

from ..text import printable


def preprocess(
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="[RECIPE|GRID|FILE.yaml] [OVERRIDES]", show_default=False),
    ] = None,
    config: Annotated[
        str | None, Option(metavar="NAME|FILE.yaml", help="A recipe's config, or a file.")
    ] = None,
) -> None:
    """Download models and tokenize data now, so that no GPU waits for it.

    \b
    orch preprocess sft --config my.yaml
    orch preprocess my_grid
    """
    from ..validation import preprocessing

    for line in preprocessing.preprocess(arguments or [], config=config):
        print(printable(line))
