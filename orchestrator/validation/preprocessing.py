"""`orch preprocess`: the work that a recipe can do before its job, here and now."""

from collections.abc import Sequence
from contextlib import chdir

from ..errors import UsageError
from ..project.discovery import find_project
from ..states.lookup import ProjectLike
from ..text import say, some
from ..worker.context import Run
from .api import wanted_by


def preprocess(
    arguments: Sequence[str] = (), *, config: str | None = None, project: ProjectLike = None
) -> list[str]:
    """Download the models and tokenize the data of `[RECIPE|GRID|FILE.yaml] [OVERRIDES]`. Returns what was done."""
    project = find_project(project)
    wanted = wanted_by([arguments] if isinstance(arguments, str) else arguments, config, project)
    if not all(one.settings for one in wanted):
        raise UsageError(
            "This project has a `main` of its own, so orch knows of nothing to preprocess."
        )
    from ..worker.loading import load_object, runtime_config

    lines: dict[str, None] = {}
    seen, idle = set(), set()
    for one in wanted:
        values = one.composed.resolved(("solver", "model", "datasource"))
        if repr(values) in seen:
            continue
        seen.add(repr(values))
        run = Run(one.xp, project.root, project.profile.paths)
        with chdir(project.root):
            solver = load_object(values["solver"]["_target_"], "solver._target_")
            if hasattr(solver, "preprocess_data"):
                solver.preprocess_data(
                    runtime_config(one.composed.config, run), run, lines.setdefault
                )
            else:
                idle.add(solver.__name__)
    if idle:
        say(
            f"Nothing to preprocess for {some(sorted(idle))}: a solver would do that in preprocess_data()."
        )
    return list(lines)
