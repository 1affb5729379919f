"""`orch preprocess`: the work that a recipe can do before its job, done on this machine."""

from collections.abc import Sequence
from contextlib import ExitStack, chdir

from ..errors import UsageError
from ..grid.recipe_checks import RecipeChecks
from ..project.discovery import find_project
from ..states.lookup import ProjectLike
from ..text import say, some
from ..worker.loading import load_object, run_without_attempt, typed_config
from .declarations import wanted_by


def preprocess(
    arguments: Sequence[str] = (), *, config: str | None = None, project: ProjectLike = None
) -> list[str]:
    """Download the models and tokenize the data that some XPs will need.

    Args:
        arguments: The command line `[RECIPE|GRID|FILE.yaml] [OVERRIDES]`.
        config: A recipe's config, by its name or its file.
        project: The project or its folder. By default, that of the current folder.

    Returns:
        A line for each thing that was done.
    """
    project = find_project(project)
    xps = wanted_by([arguments] if isinstance(arguments, str) else arguments, config, project)
    if not all(wanted.settings for wanted in xps):
        raise UsageError(
            "This project has a `main` of its own, so orch knows of nothing to preprocess."
        )
    lines: list[str] = []
    seen, idle_solvers, checks = set(), set(), RecipeChecks(project)
    for wanted in xps:
        values = wanted.composed.resolved(("solver", "model", "datasource"))
        if checks.awaits_files(values):
            lines.append("Left out what needs the files of a parent that has yet to complete.")
            continue
        if repr(values) in seen:
            continue
        seen.add(repr(values))
        run = run_without_attempt(project, wanted.xp, wanted.composed)
        with chdir(project.root), ExitStack() as stack:
            solver_class = load_object(values["solver"]["_target_"], "solver._target_")
            if hasattr(solver_class, "preprocess_data"):
                cfg = typed_config(stack, wanted.composed.config, run)
                solver_class.preprocess_data(cfg, run, lines.append)
            else:
                idle_solvers.add(solver_class.__name__)
    if idle_solvers:
        say(
            f"Nothing to preprocess for {some(sorted(idle_solvers))}: "
            "a solver would do that in preprocess_data()."
        )
    return list(dict.fromkeys(lines))
