from ..text import say
from . import options as o


def recipes(as_json: o.AsJson = False) -> None:
    """List the recipes, with their configs and whether they run distributed.

    \b
    orch recipes
    """
    from ..project.discovery import find_project
    from ..recipes.catalog import list_recipes
    from ..util.tables import align

    project = find_project()
    found = list_recipes(project)
    if as_json:
        o.print_json([recipe.record() for recipe in found])
    else:
        rows = [("recipe", "distributed", "from", "configs", "")]
        for recipe in found:
            first, *others = [*recipe.configs] or ["-"]
            rows.append(
                (
                    recipe.name,
                    "yes" if recipe.distributed else "no",
                    recipe.source,
                    first,
                    recipe.description,
                )
            )
            rows += [("", "", "", name, "") for name in others]
        print("\n".join(align(rows)))
    if not project.entry.runs_solver:
        say(
            "This project has a `main` of its own, so it runs none of them. They run in a project from `orch init`."
        )
