"""How the code that two XPs ran differs, as far as their records can show."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...backends.registry import capabilities_of
from ...experiment.attempt import Attempt
from ...snapshot.code.ignores import is_secret
from ...states.ran_with import Code, changes_of_code, telling_attempt
from ...states.staleness.trees import SUBMODULE, Tree, Unavailable, git_tree, snapshot_tree
from ...states.status import Status
from ...text import some
from .patches import FileChange, make_patch


@dataclass
class CodeDifference:
    a: dict[str, Any]
    b: dict[str, Any]
    same: bool | None = None
    """None if the records can't tell."""
    source: str | None = None
    """What was compared: snapshots or git."""
    files: list[FileChange] = field(default_factory=list)
    patch: str | None = None
    is_cut: bool = False
    notes: list[str] = field(default_factory=list)


@dataclass
class _Side:
    sig: str
    attempt: Attempt | None
    code: Code
    obstacles: list[str] = field(default_factory=list)

    def record(self) -> dict[str, Any]:
        code = self.code
        paths = {
            "snapshot": code.snapshot and str(code.snapshot),
            "diff": code.diff and str(code.diff),
        }
        number = self.attempt.number if self.attempt else None
        return {
            "attempt": number,
            "commit": code.commit,
            "branch": code.branch,
            "dirty": code.dirty,
            **paths,
        }


def _both(sides: list[_Side], build: Callable[[_Side, str], Tree]) -> list[Tree] | None:
    trees = []
    for side, name in zip(sides, "ab", strict=True):
        try:
            trees.append(build(side, name))
        except Unavailable as obstacle:
            side.obstacles.append(str(obstacle))
    return trees if len(trees) == 2 else None


def _doubts(side: _Side, tree: Tree | None, source: str) -> list[str]:
    """What this side may have run that the comparison doesn't cover."""
    if source == "snapshots":
        return (
            [f"{side.sig} imported {some(tree.live)} from outside its snapshot."]
            if tree and tree.live
            else []
        )
    doubts = []
    if side.code.omitted:
        doubts.append(
            f"The changes that {side.sig} had in {some(side.code.omitted)} were not recorded."
        )
    if tree and any(entry.mode == SUBMODULE for entry in tree.files.values()) and side.code.dirty:
        doubts.append(
            f"Any uncommitted changes that {side.sig} had inside submodules were not recorded."
        )
    if side.attempt and capabilities_of(side.attempt.spec).is_queued and not side.code.snapshot:
        doubts.append(
            f"{side.sig} had no snapshot, so its job ran the project as it was when the job started. "
            "Only the code at its submission is recorded."
        )
    return doubts


def _fill(
    found: CodeDifference, sides: list[_Side], trees: list[Tree], source: str, full: bool
) -> None:
    a, b = trees
    unrecorded = (
        {name for side in sides for name in side.code.omitted} if source == "git" else set()
    )
    names = sorted({name for name, _ in a.files.items() ^ b.files.items()} - unrecorded)
    secrets = [name for name in names if is_secret(name)]
    found.files, found.patch, found.is_cut = make_patch(
        a, b, [name for name in names if not is_secret(name)], full
    )
    found.files += [
        FileChange(name, "changed", why_not_shown="it may hold secrets") for name in secrets
    ]
    doubts = [
        doubt
        for side, tree in zip(sides, trees, strict=True)
        for doubt in _doubts(side, tree, source)
    ]
    found.source, found.same = source, False if names else None if doubts else True
    found.notes += doubts
    if a.partial or b.partial:
        found.notes.append("The built-in project's snapshots hold only Python files.")


def _without_files(found: CodeDifference, sides: list[_Side]) -> None:
    """The records may still show that nothing differs."""
    a, b = (side.code for side in sides)
    if a.snapshot and a.snapshot == b.snapshot:
        found.source, found.same, found.patch = "snapshots", True, ""
    elif not (a.gap or b.gap or a.differs_from(b)):
        doubts = [doubt for side in sides for doubt in _doubts(side, None, "git")]
        found.source, found.same, found.patch = "git", None if doubts else True, ""
        found.notes += doubts
    else:
        found.same = False if a.snapshot and b.snapshot else None
        for side in sides:
            if side.attempt is None or side.attempt.number == 0:
                found.notes.append(
                    f"orch has not run {side.sig}, so nothing is recorded of its code."
                )
            elif side.obstacles:
                found.notes.append(f"Of {side.sig}: {', and '.join(side.obstacles)}.")


def compare_code(a: Status, b: Status, root: Path, full: bool) -> CodeDifference:
    """A snapshot and a commit leave out different files, so one is never compared with the other."""
    sides = [_Side(one.sig, attempt := telling_attempt(one), Code.of(attempt)) for one in (a, b)]
    found = CodeDifference(sides[0].record(), sides[1].record())
    roots = [
        root,
        *(
            Path(side.attempt.spec.project)
            for side in sides
            if side.attempt and side.attempt.number
        ),
    ]
    if trees := _both(sides, lambda side, _: snapshot_tree(side.code)):
        _fill(found, sides, trees, "snapshots", full)
    else:
        with tempfile.TemporaryDirectory(prefix="orch-diff-") as scratch:
            if trees := _both(
                sides, lambda side, name: git_tree(side.code, roots, Path(scratch, name))
            ):
                _fill(found, sides, trees, "git", full)
            else:
                _without_files(found, sides)
    snapshots = {side.code.snapshot for side in sides}
    if found.source == "git" and found.same and None not in snapshots and len(snapshots) == 2:
        found.same = False
        found.notes.append(
            "Their snapshots differed, in files that git doesn't record, and one of them is gone."
        )
    found.notes = list(dict.fromkeys([*found.notes, *filter(None, map(changes_of_code, (a, b)))]))
    return found
