"""The process in which `orch validate` imports targets. It answers with a line of JSON for each."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import UsageError, last_line_in
from ..project.project import import_modules
from ..text import shorten
from ..training.optimizers import optimizer_class
from ..training.plugins import load_plugin_class
from ..training.solver import Solver
from ..worker.loading import load_object


def _load_hydra_target(path: str, key: str) -> Any:
    """Load an object, or an attribute of one, as in package.Model.from_pretrained."""
    owner, _, name = path.rpartition(".")
    try:
        return load_object(path, key)
    except UsageError:
        if "." in owner:
            with suppress(UsageError, AttributeError):
                return getattr(_load_hydra_target(owner, key), name)
        raise


def _check_optimizer(name: str, solver: str) -> None:
    with suppress(Exception, SystemExit):  # The solver's own line reports it.
        if load_object(solver, "solver._target_").build_optimizer is not Solver.build_optimizer:
            return  # The solver gives the name a meaning of its own.
    optimizer_class(name)


def _check_callable(kind: str, key: str, path: str) -> None:
    target = _load_hydra_target(path, key) if kind == "object" else load_object(path, key)
    if not callable(target):
        raise UsageError(
            f"{key} is {path!r}, a {type(target).__name__}, which can't be called. Name a class."
        )
    if kind == "solver" and isinstance(target, type) and not hasattr(target, "run"):
        raise UsageError(
            f"{key} is {path!r}, which is no solver. Make it a subclass of orchestrator.Solver."
        )


def _describe(error: BaseException, root: str) -> str:
    """An error of the project's code, with the last of its lines in the traceback."""

    def is_projects(file: str) -> bool:
        return file.startswith(root) and "site-packages" not in file and file != __file__

    line = None if isinstance(error, SyntaxError) else last_line_in(error, is_projects)
    cause = f"{type(error).__name__}: {shorten(str(error), 400)}"
    return f"{line}: {cause}" if line else cause


def _problem(kind: str, key: str, value: Any, root: str) -> str | None:
    try:
        if kind == "plugin":
            load_plugin_class(value)
        elif kind == "optimizer":
            _check_optimizer(*value)
        else:
            _check_callable(kind, key, value)
    except UsageError as error:
        return str(error)
    except (Exception, SystemExit) as error:
        cause = _describe(error, root)
        return f"{key} is {shorten(repr(value))}, which can't be imported: {cause}"
    return None


def main() -> None:
    request = json.load(sys.stdin)
    with open(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # What a module prints is no answer.
        sys.path += request["folders"]
        import_modules(Path(request["root"]), request["imports"])
        for kind, key, value in request["targets"]:
            problem = _problem(kind, key, json.loads(value), request["root"])
            print("\n" + json.dumps({"problem": problem}), file=answers, flush=True)
    os._exit(0)  # An import may have left a thread running.


if __name__ == "__main__":
    main()
