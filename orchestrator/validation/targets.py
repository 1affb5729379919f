"""The classes and functions that a config names, tried by importing them in one other process."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..config.composed import Composed
from ..config.plugin_names import entries_of
from ..errors import UsageError
from ..project.project import Project
from ..text import shorten, without_colours

IMPORT_SECONDS = 300


class Target(NamedTuple):
    kind: str
    """solver, optimizer, plugin, main or object."""
    key: str
    value: str
    """As JSON."""


def _nested(value: Any, key: str) -> Iterator[Target]:
    for name, item in (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    ):
        if name == "_target_" and isinstance(item, str) and item != "???":
            yield Target("object", f"{key}._target_".lstrip("."), json.dumps(item))
        elif isinstance(item, dict | list):
            yield from _nested(item, f"{key}.{name}")


def targets_of(project: Project, composed: Composed) -> list[Target]:
    values = dict(composed.config)
    for key, value in values.items():
        if "${" in str(value):
            with suppress(UsageError):
                values[key] = composed.resolved([key]).get(key, value)
    own = (
        [Target("main", "[tool.orch] main", json.dumps(project.main))]
        if project.main and project.entry.is_configurable
        else []
    )
    if project.entry.runs_solver:
        sections = {key: value for key, value in values.items() if isinstance(value, dict)}
        solver, optim = sections.get("solver", {}), sections.get("optim", {})
        values["solver"] = {key: value for key, value in solver.items() if key != "_target_"}
        if isinstance(target := solver.get("_target_"), str):
            own.append(Target("solver", "solver._target_", json.dumps(target)))
        if isinstance(name := optim.get("optimizer"), str):
            own.append(
                Target("optimizer", "optim.optimizer", json.dumps([name, target], default=str))
            )
        plugins = entries_of(values.pop("plugins", None))
        own += [Target("plugin", "plugins", json.dumps(entry, default=str)) for entry in plugins]
    return list(
        dict.fromkeys([*own, *(one for one in _nested(values, "") if "${" not in one.value)])
    )


def import_problems(project: Project, targets: Sequence[Target]) -> dict[Target, str]:
    """Importing brings in torch and runs the user's code, and neither belongs in the launcher."""
    if not targets:
        return {}
    request = {"root": str(project.root), "imports": project.imports, "targets": targets}
    command = [sys.executable, "-B", "-P", "-m", "orchestrator.validation.importer"]
    # Files and not pipes, which a process that the import leaves behind would hold open.
    with tempfile.TemporaryFile() as answers, tempfile.TemporaryFile() as log:
        try:
            given = json.dumps(request).encode()
            done = subprocess.run(
                command,
                input=given,
                stdout=answers,
                stderr=log,
                cwd=project.root,
                timeout=IMPORT_SECONDS,
            )
            log.seek(max(0, log.seek(0, 2) - 2000))
            last = without_colours(log.read().decode(errors="replace")).strip().rpartition("\n")[2]
            cause = f"ended Python with status {done.returncode}{f' ({shorten(last, 200)})' * bool(last)}"
        except subprocess.TimeoutExpired:
            cause = f"took more than {IMPORT_SECONDS} seconds"
        answers.seek(0)
        found = [json.loads(line)["problem"] for line in answers if line.startswith(b'{"problem"')]
    if len(found) < len(targets):
        last_tried = targets[len(found)]
        found.append(
            f"{last_tried.key} is {shorten(last_tried.value)}, and importing it {cause}. "
            'Later targets were not tried. Put what its module runs under `if __name__ == "__main__":`.'
        )
    return {target: problem for target, problem in zip(targets, found, strict=False) if problem}
