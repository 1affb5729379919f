"""The classes and functions that a config names, tried by importing them in one other process."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..config.composed import Composed
from ..config.plugin_names import entries_of
from ..errors import UsageError
from ..experiment.config import Config
from ..experiment.entries import ProgramEntry
from ..project.project import Project
from ..text import shorten, without_colours

IMPORT_SECONDS = 300


class ImportTarget(NamedTuple):
    """Something to import, and the setting that names it."""

    kind: str
    """solver, optimizer, plugin, main or object."""
    key: str
    value: str
    """As JSON."""


def _target(kind: str, key: str, value: Any) -> ImportTarget:
    return ImportTarget(kind, key, json.dumps(value, default=str))


def _hydra_targets(node: Any, key: str) -> Iterator[ImportTarget]:
    """Each `_target_` in a part of a config."""
    for name, value in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(value, dict | list):
            yield from _hydra_targets(value, f"{key}.{name}")
        elif name == "_target_" and isinstance(value, str) and value != "???" and "${" not in value:
            yield _target("object", f"{key}._target_".lstrip("."), value)


def _take_solver_targets(values: Config) -> Iterator[ImportTarget]:
    """The solver, its optimizer and its plugins, which are taken out of `values`."""
    sections = {key: value for key, value in values.items() if isinstance(value, dict)}
    values["solver"] = dict(sections.get("solver", {}))
    solver = values["solver"].pop("_target_", None)
    optimizer = sections.get("optim", {}).get("optimizer")
    if isinstance(solver, str):
        yield _target("solver", "solver._target_", solver)
    if isinstance(optimizer, str):
        yield _target("optimizer", "optim.optimizer", [optimizer, solver])
    for plugin in entries_of(values.pop("plugins", None)):
        yield _target("plugin", "plugins", plugin)


def targets_of(project: Project, composed: Composed) -> list[ImportTarget]:
    """All that an XP's job would import because its config or its project says so."""
    values = dict(composed.config)
    for key, value in values.items():
        if "${" in str(value):
            with suppress(UsageError):
                values[key] = composed.resolved([key]).get(key, value)
    targets: list[ImportTarget] = []
    if project.entry.runs_solver:
        targets += _take_solver_targets(values)
    elif project.entry.is_configurable and not isinstance(project.entry, ProgramEntry):
        targets.append(_target("main", "[tool.orch] main", project.entry.main))
    targets += _hydra_targets(values, "")
    return list(dict.fromkeys(targets))


def _run_importer(
    project: Project, targets: Sequence[ImportTarget], folders: Sequence[Path], answers: IO[bytes]
) -> str:
    """Run the importer, and return how it ended, in words."""
    request = {"root": str(project.root), "imports": project.imports, "targets": targets}
    request["folders"] = list(map(str, folders))
    with tempfile.TemporaryFile() as log:
        try:
            importer = subprocess.run(
                [sys.executable, "-B", "-P", "-m", "orchestrator.validation.importer"],
                input=json.dumps(request).encode(),
                stdout=answers,
                stderr=log,
                cwd=project.root,
                timeout=IMPORT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return f"took more than {IMPORT_SECONDS} seconds"
        log.seek(max(0, log.seek(0, 2) - 2000))
        tail = without_colours(log.read().decode(errors="replace"))
    last_line = tail.strip().rpartition("\n")[2]
    ending = f"ended Python with status {importer.returncode}"
    return f"{ending} ({shorten(last_line, 200)})" if last_line else ending


def import_problems(
    project: Project, targets: Sequence[ImportTarget], folders: Sequence[Path] = ()
) -> dict[ImportTarget, str]:
    """Why targets can't be imported. Neither torch nor the user's code belongs in the launcher."""
    if not targets:
        return {}
    # Files and not pipes, which a process that the import leaves behind would hold open.
    with tempfile.TemporaryFile() as answers:
        ending = _run_importer(project, targets, folders, answers)
        answers.seek(0)
        lines = [line for line in answers if line.startswith(b'{"problem"')]
    problems = [json.loads(line)["problem"] for line in lines]
    if len(problems) < len(targets):
        fatal = targets[len(problems)]
        problems.append(
            f"{fatal.key} is {shorten(fatal.value)}, and importing it {ending}. Later targets were "
            'not tried. Put what its module runs under `if __name__ == "__main__":`.'
        )
    return {target: problem for target, problem in zip(targets, problems, strict=False) if problem}
