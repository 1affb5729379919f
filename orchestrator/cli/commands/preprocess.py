"""`orch preprocess`."""

from ...text import printable
from .. import options
from ..app import command
from ..overrides import OverridesParser


@command(OverridesParser)
def preprocess(
    arguments: options.SubjectAndOverrides = None, config: options.Config = None
) -> None:
    """Download models and tokenize data now, so that no GPU waits for it.

    \b
    orch preprocess sft --config my.yaml
    orch preprocess my_grid
    """
    from ...validation import preprocessing

    for line in preprocessing.preprocess(arguments or [], config=config):
        print(printable(line))
