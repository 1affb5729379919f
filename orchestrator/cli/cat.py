import sys

from typer import Context

from ..text import printable
from . import options as o
from .arguments import own_options


def cat(
    context: Context,
    arguments: o.RecipeAndOverrides = None,
    config: o.Config = None,
    from_sig: o.FromSig = None,
) -> None:
    """Print a composed config, which --config takes back.

    \b
    orch cat sft --config smollm2_lora
    orch cat my.yaml --optim.lr 1e-3
    orch cat -f 3eb9 > my.yaml
    """
    from ..grid.config_text import config_text
    from ..grid.recipes import without_dashes
    from ..project.discovery import find_project

    project = find_project()
    overrides = without_dashes(arguments or [], project, own_options(context))
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8")  # As --config reads it, whatever the locale.
    print(
        printable(
            config_text(overrides, config=config, from_sig=from_sig, project=project), keep="\n"
        ),
        end="",
    )
