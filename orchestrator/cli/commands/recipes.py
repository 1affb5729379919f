"""`orch recipes`."""

from ...text import say
from .. import options
from ..app import command
from ..streams import print_json


@command()
def recipes(as_json: options.AsJson = False) -> None:
    """List the recipes, with their configs and whether they run distributed.

    \b
    orch recipes
    """
    from ...project.discovery import find_project
    from ...recipes.catalog import list_recipes
    from ...util.tables import align

    project = find_project()
    if as_json:
        print_json([recipe.record() for recipe in list_recipes(project)])
    else:
        rows = [["recipe", "distributed", "from", "configs", ""]]
        for recipe in list_recipes(project):
            first, *others = list(recipe.configs) or ["-"]
            distributed = "yes" if recipe.distributed else "no"
            rows.append([recipe.name, distributed, recipe.source, first, recipe.description])
            rows += [["", "", "", name, ""] for name in others]
        print("\n".join(align(rows)))
    if not project.entry.runs_solver:
        say(
            "This project has a `main` of its own, so it runs none of them. "
            "They run in a project from `orch init`."
        )
