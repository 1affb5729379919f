"""How the code that two XPs ran differs, as far as their records can show."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...backends.registry import capabilities_of
from ...snapshot.ignores import is_secret
from ...snapshot.provenance import RecordedCode
from ...snapshot.trees import SUBMODULE, Tree, Unavailable, git_tree, snapshot_tree
from ...states.ran_with import changes_of_code, telling_attempt
from ...states.status import Status
from ...text import some
from .patches import FileChange, make_patch

SNAPSHOTS, GIT = "snapshots", "git"


@dataclass
class CodeDifference:
    """The `code` of `orch diff --json`."""

    a: dict[str, Any]
    b: dict[str, Any]
    same: bool | None = None
    """None if the records can't tell."""
    source: str | None = None
    """What was compared: SNAPSHOTS or GIT."""
    files: list[FileChange] = field(default_factory=list)
    patch: str | None = None
    is_cut: bool = False
    notes: list[str] = field(default_factory=list)


class _Side:
    """The code of one of the two XPs."""

    def __init__(self, name: str, status: Status) -> None:
        self.name, self.sig = name, status.sig
        self.attempt = telling_attempt(status)
        self.code = RecordedCode.of(self.attempt)
        self.obstacles: list[str] = []
        """Why its files couldn't be had."""

    def record(self) -> dict[str, Any]:
        code = self.code
        return {
            "attempt": self.attempt.number if self.attempt else None,
            "commit": code.commit,
            "branch": code.branch,
            "dirty": code.dirty,
            "snapshot": code.snapshot and str(code.snapshot),
            "diff": code.diff and str(code.diff),
        }

    def doubts(self, source: str, tree: Tree | None = None) -> list[str]:
        """Say what it may have run that a comparison from this source doesn't cover."""
        sig, code, doubts = self.sig, self.code, []
        if source == SNAPSHOTS:
            if tree and tree.live:
                doubts.append(f"{sig} imported {some(tree.live)} from outside its snapshot.")
            return doubts
        if code.omitted:
            doubts.append(f"The changes that {sig} had in {some(code.omitted)} were not recorded.")
        if code.dirty and tree and any(entry.mode == SUBMODULE for entry in tree.files.values()):
            doubts.append(
                f"Any uncommitted changes that {sig} had inside submodules were not recorded."
            )
        is_orchs_job = self.attempt and self.attempt.number  # With a commit, Dora's ran a clone.
        is_queued = self.attempt and capabilities_of(self.attempt.spec).is_queued
        if is_queued and (is_orchs_job or not code.commit) and not code.snapshot:
            doubts.append(
                f"{sig} had no snapshot, so its job ran the project as it was when the job "
                "started. Only the code at its submission is recorded."
            )
        return doubts


def compare_code(a: Status, b: Status, root: Path, full: bool) -> CodeDifference:
    """Compare two XPs' snapshots, or else their commits with their uncommitted changes.

    A snapshot and a commit leave out different files, so one is never compared with the other.
    """
    sides = [_Side("a", a), _Side("b", b)]
    result = CodeDifference(sides[0].record(), sides[1].record())
    attempts = [side.attempt for side in sides if side.attempt and side.attempt.number]
    repositories = [root, *(Path(attempt.spec.project) for attempt in attempts)]
    if trees := _trees(sides, lambda side: snapshot_tree(side.code)):
        _compare_trees(result, sides, trees, SNAPSHOTS, full)
    else:
        with tempfile.TemporaryDirectory(prefix="orch-diff-") as scratch:
            trees = _trees(
                sides, lambda side: git_tree(side.code, repositories, Path(scratch, side.name))
            )
            if trees:
                _compare_trees(result, sides, trees, GIT, full)
            else:
                _compare_records(result, sides)
    first, second = (side.code.snapshot for side in sides)
    if result.source == GIT and result.same and first and second and first != second:
        result.same = False
        result.notes.append(
            "Their snapshots differed, in files that git doesn't record, and one of them is gone."
        )
    result.notes += filter(None, [changes_of_code(a), changes_of_code(b)])
    result.notes = list(dict.fromkeys(result.notes))
    return result


def _trees(sides: list[_Side], build: Callable[[_Side], Tree]) -> list[Tree] | None:
    """Return the files of both sides, or None if those of either can't be had."""
    trees = []
    for side in sides:
        try:
            trees.append(build(side))
        except Unavailable as obstacle:
            side.obstacles.append(str(obstacle))
    return trees if len(trees) == len(sides) else None


def _compare_trees(
    result: CodeDifference, sides: list[_Side], trees: list[Tree], source: str, full: bool
) -> None:
    """Fill in the result from the files of both sides."""
    a, b = trees
    names = {name for name, _ in a.files.items() ^ b.files.items()}
    if source == GIT:
        names -= {name for side in sides for name in side.code.omitted}
    secret = sorted(filter(is_secret, names))
    result.files, result.patch, result.is_cut = make_patch(a, b, sorted(names - {*secret}), full)
    for name in secret:
        result.files.append(FileChange(name, "changed", why_not_shown="it may hold secrets"))
    doubts = sides[0].doubts(source, a) + sides[1].doubts(source, b)
    result.source = source
    if names or not doubts:
        result.same = not names
    result.notes += doubts
    if a.partial or b.partial:
        result.notes.append("The built-in project's snapshots hold only Python files.")


def _compare_records(result: CodeDifference, sides: list[_Side]) -> None:
    """Fill in the result without the files. The records may still show that nothing differs."""
    a, b = (side.code for side in sides)
    if a.snapshot and a.snapshot == b.snapshot:
        result.source, result.same, result.patch = SNAPSHOTS, True, ""
        return
    if not (a.gap or b.gap or a.differs_from(b)):
        doubts = [doubt for side in sides for doubt in side.doubts(GIT)]
        result.source, result.patch = GIT, ""
        result.same = None if doubts else True
        result.notes += doubts
        return
    if a.snapshot and b.snapshot:
        result.same = False
    for side in sides:
        if side.attempt is None or side.attempt.number == 0:
            result.notes.append(f"orch has not run {side.sig}, so nothing is recorded of its code.")
        elif side.obstacles:
            result.notes.append(f"Of {side.sig}: {', and '.join(side.obstacles)}.")
