"""The inputs of an XP of version 0.1, which has no record of them.

They are inferred from what it does have: its snapshot or commit, and its heartbeats.
"""

import ast
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...experiment.attempt import Attempt, AttemptSpec
from ...experiment.files import CHECKPOINTS
from ...experiment.inputs import Inputs, Parent, made_nothing
from ...experiment.xp import XP
from ...project.project import Project
from ...snapshot import fingerprints
from ...snapshot.parents import parent_source
from ...snapshot.provenance import RecordedCode
from ...snapshot.trees import Tree, Unavailable, git_tree, snapshot_tree
from ..lineage import is_named_in, lineage_of
from .cache import cached

_TARGET = re.compile(r"_target_: [\"']?([\w.]+)")


def _imports(file: str, source: bytes) -> Iterator[str]:
    """Yield the dotted names that a module imports, each of a module or of something in one."""
    package = file.removeprefix("src/").split("/")[:-1]
    with suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(fingerprints.parse_quietly(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                above = package[: len(package) - node.level + 1] if node.level else []
                for alias in node.names:
                    yield ".".join(filter(None, [*above, node.module, alias.name]))


def _candidate_files(dotted_name: str) -> Iterator[str]:
    """Yield the files that importing a name may run."""
    parts = dotted_name.split(".")
    for length in range(1, len(parts) + 1):
        path = "/".join(parts[:length])
        for top in ("", "src/"):
            yield from (f"{top}{path}.py", f"{top}{path}/__init__.py")


def _reachable(tree: Tree, names: list[str]) -> dict[str, str]:
    """Return the fingerprints of the files that importing these names can lead to."""
    code: dict[str, str] = {}
    while names:
        candidates = {file for name in names for file in _candidate_files(name)}
        sources = tree.read(sorted((candidates & tree.files.keys()) - code.keys()))
        code |= {file: fingerprints.of_code(source) for file, source in sources.items()}
        names = [name for file, source in sources.items() for name in _imports(file, source)]
    return code


def _code_of(project: Project, attempt: Attempt) -> dict[str, str]:
    """Return the fingerprints of an attempt's code. Empty if that can't be had."""
    spec = attempt.spec
    main = (spec.main or "").replace(":", ".")
    names = sorted({main, *spec.imports, *_TARGET.findall(spec.config)})

    def follow_imports() -> Inputs:
        code = RecordedCode.of(attempt)
        with suppress(Unavailable):
            return Inputs(_reachable(snapshot_tree(code), names))
        with tempfile.TemporaryDirectory() as scratch:
            tree = git_tree(code, [project.root], Path(scratch, "repository"))
            return Inputs(_reachable(tree, names))

    try:
        return cached((spec.snapshot, spec.provenance, names), Inputs, follow_imports).code
    except Unavailable:
        return {}


def _parent_of(xp: XP) -> Parent | None:
    ancestor = next(iter(lineage_of(xp)), None)
    if ancestor is None or not ancestor.loaded or not ancestor.sig:
        return None
    folder = source = xp.folder.with_name(ancestor.sig)
    if f"{CHECKPOINTS}/" in str(dict(map(tuple, xp.identity.delta)).get(ancestor.how)):
        source = folder / CHECKPOINTS / Path(ancestor.source).name
    lineage = "another" if ancestor.note else fingerprints.training_of(folder)
    return Parent(source=parent_source(source, xp), checkpoint=f"{lineage} {ancestor.step}")


def _has_trained(attempt: Attempt) -> bool:
    heartbeat = attempt.heartbeat()
    return heartbeat is not None and (heartbeat.saved_step or 0) > (heartbeat.first_step or 0)


def _likeness(spec: AttemptSpec) -> str:
    """Return what is equal for attempts with the same code and defaults, as in one sweep."""
    keys = sorted(override.partition("=")[0] for override in spec.overrides)
    code = (spec.snapshot or spec.token, spec.main, *_TARGET.findall(spec.config))
    return ascii((code, spec.choices, keys, spec.kept))


class LegacyInputs:
    """Infers the inputs of XPs, following the imports of each distinct code once."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._code: dict[tuple[object, ...], dict[str, str]] = {}

    def likeness(self, xp: XP) -> str:
        """Return what is equal for XPs with equal inputs: those of a sweep that each ran once."""
        latest = xp.latest()
        if latest and latest.number == 1 and not is_named_in(latest.spec.config):
            return _likeness(latest.spec)
        return str(xp.folder)

    def inputs(self, xp: XP) -> Inputs | None:
        """Return the inputs of the attempt that began the training. None if only Dora ran it.

        The later attempts went on from that one's work.
        """
        attempts = [
            attempt
            for attempt in reversed([*xp.list_attempts().newest_first()])
            if attempt.number and attempt.heartbeat() and not made_nothing(attempt)
        ]
        if not attempts:
            return None
        attempt = next(filter(_has_trained, attempts), attempts[-1])
        spec = attempt.spec
        key = (spec.snapshot, spec.provenance, spec.main, *_TARGET.findall(spec.config))
        if key not in self._code:
            self._code[key] = _code_of(self._project, attempt)
        return Inputs(
            code=self._code[key],
            defaults=fingerprints.digest(_likeness(spec) + _likeness(attempts[-1].spec)),
            parent=_parent_of(xp) if is_named_in(spec.config) else None,
            snapshot=spec.snapshot,
            main=spec.main,
        )
