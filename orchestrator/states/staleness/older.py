"""The inputs of an XP of format 1, which has no record of them, from what it does have: snapshots, commits, pulses."""

import ast
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...experiment.attempt import TRAIN, Attempt, AttemptSpec
from ...experiment.xp import XP
from ...project.project import Project
from ...snapshot import fingerprints
from ...snapshot.inputs import Inputs, Parent, made_nothing
from ...snapshot.parents import parent_source
from ..lineage import is_named_in, lineage_of
from ..ran_with import Code
from .cache import cached
from .trees import Tree, Unavailable, git_tree, snapshot_tree

_TARGET = re.compile(r"_target_: [\"']?([\w.]+)")


def _imports(name: str, source: bytes) -> Iterator[str]:
    """Dotted names, each of a module or of something in one."""
    package = name.removeprefix("src/").split("/")[:-1]
    with (
        suppress(SyntaxError, ValueError, RecursionError),
        warnings.catch_warnings(action="ignore"),
    ):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                above = package[: len(package) - node.level + 1] if node.level else []
                yield from (
                    ".".join(filter(None, [*above, node.module, alias.name]))
                    for alias in node.names
                )


def _files_of(dotted: str) -> Iterator[str]:
    parts = dotted.split(".")
    for length in range(1, len(parts) + 1):
        path = "/".join(parts[:length])
        yield from (
            f"{top}{path}{exit_record}"
            for top in ("", "src/")
            for exit_record in (".py", "/__init__.py")
        )


def _reachable(tree: Tree, names: list[str]) -> dict[str, str]:
    """The fingerprints of the files that importing these names can lead to."""
    found: dict[str, str] = {}
    while files := {
        file
        for name in names
        for file in _files_of(name)
        if file in tree.files and file not in found
    }:
        sources = tree.read(sorted(files))
        found |= {file: fingerprints.of_code(source) for file, source in sources.items()}
        names = [name for file, source in sources.items() for name in _imports(file, source)]
    return found


def _code(project: Project, attempt: Attempt) -> dict[str, str]:
    spec = attempt.spec
    entries = sorted(
        {(spec.main or "").replace(":", "."), *spec.imports, *_TARGET.findall(spec.config)}
    )

    def find() -> Inputs:
        code = Code.of(attempt)
        with suppress(Unavailable):
            return Inputs(_reachable(snapshot_tree(code), entries))
        with tempfile.TemporaryDirectory() as scratch:
            return Inputs(
                _reachable(git_tree(code, [project.root], Path(scratch, "repository")), entries)
            )

    try:
        return cached((spec.snapshot, spec.provenance, entries), Inputs, find).code
    except Unavailable:
        return {}


def _parent(xp: XP) -> Parent | None:
    for ancestor in lineage_of(xp)[:1]:
        if ancestor.loaded and ancestor.sig:
            folder = xp.folder.with_name(ancestor.sig)
            is_named = any(
                key == ancestor.how and "checkpoints/" in str(value)
                for key, value in xp.identity.delta
            )
            source = folder / "checkpoints" / Path(ancestor.source).name if is_named else folder
            training = (
                "another"
                if ancestor.note
                else (fingerprints.of_checkpoint(folder) or "").partition(" ")[0]
            )
            return Parent(
                source=parent_source(source, xp), checkpoint=f"{training} {ancestor.step}"
            )
    return None


def _has_trained(attempt: Attempt) -> bool:
    heartbeat = attempt.heartbeat()
    return heartbeat is not None and (heartbeat.saved_step or 0) > (heartbeat.first_step or 0)


def likeness(spec: AttemptSpec) -> str:
    """Equal for attempts with the same code and defaults, such as those of one sweep."""
    keys = sorted(override.partition("=")[0] for override in spec.overrides)
    code = (spec.snapshot or spec.token, spec.main, *_TARGET.findall(spec.config))
    return ascii((code, spec.choices, keys, spec.kept))


class Older:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._code: dict[tuple[object, ...], dict[str, str]] = {}

    def inputs(self, xp: XP) -> Inputs | None:
        """By the attempt that began the training, since the rest went on from its work. None if Dora ran it alone."""
        trainings = [
            attempt for attempt in xp.attempts() if attempt.spec.kind == TRAIN and attempt.number
        ]
        attempts = [
            attempt for attempt in trainings if attempt.heartbeat() and not made_nothing(attempt)
        ]
        if not attempts:
            return None
        attempt = next(filter(_has_trained, attempts), attempts[-1])
        spec = attempt.spec
        key = (spec.snapshot, spec.provenance, spec.main, *_TARGET.findall(spec.config))
        if key not in self._code:
            self._code[key] = _code(self._project, attempt)
        parent = _parent(xp) if is_named_in(spec.config) else None
        defaults = fingerprints.digest(likeness(spec) + likeness(attempts[-1].spec))
        return Inputs(
            self._code[key],
            defaults=defaults,
            parent=parent,
            snapshot=spec.snapshot,
            main=spec.main,
        )
