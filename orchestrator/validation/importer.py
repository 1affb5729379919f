"""The process in which `orch validate` imports what a config names. It answers with a line of JSON for each."""

import json
import os
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..project.project import import_modules
from ..text import shorten
from ..training.optimizers import optimizer_class
from ..training.plugins import load_plugin_class
from ..training.solver import Solver
from ..worker.loading import load_object


def _load_nested(path: str, key: str) -> Any:
    """Hydra's targets may name an attribute of a class, as in package.Model.from_pretrained."""
    owner, _, name = path.rpartition(".")
    try:
        return load_object(path, key)
    except UsageError:
        with suppress(UsageError):
            if "." in owner and hasattr(found := _load_nested(owner, key), name):
                return getattr(found, name)
        raise


def _try(kind: str, key: str, value: Any) -> None:
    if kind == "plugin":
        load_plugin_class(value)
    elif kind == "optimizer":
        name, target = value
        with suppress(Exception, SystemExit):  # The solver's own line reports it.
            if load_object(target, key).build_optimizer is not Solver.build_optimizer:
                return
        optimizer_class(name)
    elif not callable(found := (_load_nested if kind == "object" else load_object)(value, key)):
        raise UsageError(
            f"{key} is {value!r}, a {type(found).__name__}, which can't be called. Name a class."
        )
    elif kind == "solver" and isinstance(found, type) and not hasattr(found, "run"):
        raise UsageError(
            f"{key} is {value!r}, which is no solver. Make it a subclass of orchestrator.Solver."
        )


def _problem(kind: str, key: str, value: Any, root: str) -> str | None:
    try:
        _try(kind, key, value)
    except UsageError as error:
        return str(error)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)[2:]
        own = [
            one
            for one in frames
            if one.filename.startswith(root) and "site-packages" not in one.filename
        ]
        where = (
            f"{own[-1].filename}, line {own[-1].lineno}: "
            if own and not isinstance(error, SyntaxError)
            else ""
        )
        cause = f"{where}{type(error).__name__}: {shorten(str(error), 400)}"
        return f"{key} is {shorten(repr(value))}, which can't be imported: {cause}"
    return None


def main() -> None:
    request = json.load(sys.stdin)
    with open(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # What a module prints is no answer.
        import_modules(Path(request["root"]), request["imports"])
        for kind, key, value in request["targets"]:
            problem = _problem(kind, key, json.loads(value), request["root"])
            print("\n" + json.dumps({"problem": problem}), file=answers, flush=True)
    os._exit(0)  # An import may have left a thread running.


if __name__ == "__main__":
    main()
