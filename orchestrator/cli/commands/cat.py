"""`orch cat`."""

import sys

from typer import Context

from ...text import printable
from .. import options
from ..app import command
from ..overrides import OverridesParser, as_overrides


@command(OverridesParser)
def cat(
    context: Context,
    arguments: options.RecipeAndOverrides = None,
    config: options.Config = None,
    from_sig: options.FromSig = None,
) -> None:
    """Print a composed config, which --config takes back.

    \b
    orch cat sft --config smollm2_lora
    orch cat my.yaml --optim.lr 1e-3
    orch cat -f 3eb9 > my.yaml
    """
    from ...grid.config_text import config_text
    from ...project.discovery import find_project

    project = find_project()
    overrides = as_overrides(context, arguments, project)
    text = config_text(overrides, config=config, from_sig=from_sig, project=project)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8")  # As --config reads it, whatever the locale.
    print(printable(text, keep="\n"), end="")
