"""A project's commit, and how its files differ from that commit."""

import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ...project.git import GitError, git, may_have_repository, split
from ...project.project import Project
from ...secrets import envfile, holds_credential
from ...secrets.audience import EVERYONE, NOBODY, Audience, Audiences, common_to
from . import ignores
from .sources import Source, list_sources

MAX_BYTES = 10_000_000
"""The most that the old and new versions of the files in a patch come to. The smallest files go in first."""
MAX_NEW_FILES = 2000
_NAMES_PER_CALL = 200


@dataclass
class Changes:
    commit: str | None = None
    branch: str | None = None
    folder: str | None = None
    """Where the project is in its repository."""
    dirty: bool | None = None
    """None if git can't tell."""
    omitted: list[str] = field(default_factory=list)
    """Changed files that the patch lacks: secrets, private files, and those past its size."""
    patch: bytes = b""
    audience: Audience = EVERYONE
    """Who may read the patch."""


def _line(folder: Path, *arguments: str) -> str:
    return git(folder, *arguments, accept=(0, 1)).removesuffix("\n")


def _exactly(name: str) -> str:
    return f":(literal){name}"


def _new_files(root: Path, sources: list[Source], tracked: set[str]) -> list[str]:
    """The sources that `git add` would add, the smallest first."""
    by_size = sorted(sources, key=lambda source: source.size)
    names = list(
        dict.fromkeys(
            f"./{s.git_name}" for s in by_size if s.git_name and s.git_name not in tracked
        )
    )
    ignored = (
        set(split(git(root, "check-ignore", "-z", "--stdin", names=names, accept=(0, 1))))
        if names
        else set()
    )
    return [name[2:] for name in names if name not in ignored]


def _scratch_index(root: Path, scratch: Path) -> dict[str, str]:
    """Variables with which git writes to a copy of the index and to objects of its own, not to the repository."""
    index, objects = (
        root / _line(root, "rev-parse", "--git-path", name) for name in ("index", "objects")
    )
    with suppress(FileNotFoundError):
        shutil.copy2(
            index, scratch / "index"
        )  # With its time, by which git knows what it must read again.
    (scratch / "objects" / "info").mkdir(parents=True)
    (scratch / "objects" / "info" / "alternates").write_bytes(os.fsencode(objects) + b"\n")
    return {
        "GIT_INDEX_FILE": str(scratch / "index"),
        "GIT_OBJECT_DIRECTORY": str(scratch / "objects"),
        "GIT_LITERAL_PATHSPECS": "0",
    }


def _fitting(root: Path, base: str, names: list[str]) -> list[str]:
    sizes = dict.fromkeys(names, 0)
    for line in split(git(root, "ls-tree", "-r", "-l", "-z", base)) if names else []:
        about, _, name = line.partition("\t")
        if name in sizes and about.split()[3].isdigit():
            sizes[name] = int(about.split()[3])
    for name in names:
        with suppress(OSError):
            sizes[name] += os.lstat(root / name).st_size
    room, chosen = MAX_BYTES, []
    for name in sorted(names, key=sizes.__getitem__):
        room -= sizes[name] + 200  # For its header.
        if room >= 0 and (os.access(root / name, os.R_OK) or not os.path.exists(root / name)):
            chosen.append(name)
    return sorted(chosen)


def _without_credentials(
    patch_of: Callable[[list[str]], str], names: list[str], omitted: set[str]
) -> str:
    """The patch of a file that a token has just been moved out of would hold the token."""
    patch = patch_of(names)
    if not holds_credential(os.fsencode(patch)):
        return patch
    if not (half := len(names) // 2):
        omitted.update(names)
        return ""
    return "".join(
        _without_credentials(patch_of, part, omitted) for part in (names[:half], names[half:])
    )


def _hides_credential(path: Path) -> bool:
    """Whether a file holds one that its patch would disguise: in a binary file, or as a part of a long key."""
    with suppress(OSError):
        content = b"" if path.is_symlink() or not path.is_file() else path.read_bytes()
        if b"\0" in content or b"PRIVATE KEY" in content:
            return holds_credential(content)
    return False


def _readers(project: Project, names: list[str]) -> dict[str, Audience]:
    """Who may read each file that the patch takes. One private file must not close it to all who can read the rest."""
    root, audiences = project.root, Audiences(project.store.provenance("new"))
    of_history = audiences.of_folder(root / _line(root, "rev-parse", "--git-path", "objects"))
    readers = {
        name: of_history
        & audiences.of((root / name).parent if os.path.islink(root / name) else root / name)
        for name in names
    }
    return {name: audience for name, audience in readers.items() if audience != NOBODY} or readers


def _add_patch(project: Project, changes: Changes, new: list[str], scratch: Path) -> None:
    root = project.root
    run = partial(git, root, variables=_scratch_index(root, scratch))
    base = changes.commit or _line(root, "hash-object", "-t", "tree", os.devnull)
    if new:
        adding = ("add", "--intent-to-add", "--pathspec-from-file=-", "--pathspec-file-nul")
        run(
            "-c",
            f"core.hooksPath={os.devnull}",
            *adding,
            names=map(_exactly, new[:MAX_NEW_FILES]),
            accept=(0, 1),
        )
    listing = ("diff", "--name-only", "-z", "--no-renames", "--relative", base, "--", ".")
    changed = split(
        run("-c", "diff.autoRefreshIndex=true", "-c", f"core.hooksPath={os.devnull}", *listing)
    )
    changed = [name for name in changed if not ignores.is_stored(name, root, project.store.folder)]
    changes.dirty = bool(changed or new)
    env_file = envfile.identity(root / envfile.NAME)
    secret = {
        name
        for name in changed
        if ignores.is_secret(name) or (env_file and envfile.identity(root / name) == env_file)
    }
    chosen = _fitting(root, base, [name for name in changed if name not in secret])
    readers = _readers(project, [name for name in chosen if not _hides_credential(root / name)])
    chosen, changes.audience = list(readers), common_to(readers.values())
    # Plumbing, which the user's settings for colours, prefixes and external tools don't reach.
    diff = partial(
        run,
        "diff-index",
        "--patch",
        "--binary",
        "--no-renames",
        "--ignore-submodules=dirty",
        base,
        "--",
    )
    # The name of a file that became a folder, or the reverse, would bring along all that is under it.
    folders = {name[:at] for name in changed for at, letter in enumerate(name) if letter == "/"}
    others = [name for name in chosen if name not in folders]
    groups = [[name] for name in chosen if name in folders]
    groups += [others[at : at + _NAMES_PER_CALL] for at in range(0, len(others), _NAMES_PER_CALL)]

    def patch_of(names: list[str]) -> str:
        return diff(
            *map(_exactly, names),
            *(f":(exclude,literal){name}/" for name in names if name in folders),
        )

    changes.patch = os.fsencode(
        "".join(_without_credentials(patch_of, names, secret) for names in groups)
    )
    changes.omitted = sorted({*changed, *new} - set(chosen) | secret)[:100]


def find_changes(project: Project) -> Changes:
    """As much as git can tell. Nothing for a project that is in no repository, or in a folder that one ignores."""
    root, changes = project.root, Changes()
    if not may_have_repository(root):
        return changes
    with suppress(GitError, OSError):
        folder, tracked = (
            _line(root, "rev-parse", "--show-prefix"),
            set(split(git(root, "ls-files", "-z"))),
        )
        new = _new_files(root, list_sources(project).sources, tracked)
        if folder and not tracked and not new:
            return changes
        changes.folder = folder.rstrip("/") or "."
        changes.commit = _line(root, "rev-parse", "--quiet", "--verify", "HEAD") or None
        changes.branch = _line(root, "symbolic-ref", "--quiet", "--short", "HEAD") or None
        with tempfile.TemporaryDirectory(prefix="orch-git-") as scratch:
            _add_patch(project, changes, new, Path(scratch))
    return changes
