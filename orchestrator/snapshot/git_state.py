"""A project's commit, and the patch from that commit to its files. Nothing in .git is changed."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..experiment.store import Provenance
from ..project.git import GitError, git, may_have_repository, split
from ..project.project import Project
from ..secrets import envfile, holds_credential
from ..secrets.audience import EVERYONE, NOBODY, Audience, Audiences, common_to
from . import ignores
from .sources import SourceFile, list_sources

MAX_BYTES = 10_000_000
"""The limit on the old and new versions of a patch's files together. The smallest go in first."""
MAX_NEW_FILES = 2000
MAX_OMITTED = 100
_HEADER_BYTES = 200
_NAMES_PER_CALL = 200
_NO_HOOKS = ("-c", f"core.hooksPath={os.devnull}")


@dataclass
class GitState:
    """What git tells of a project."""

    provenance: Provenance = field(default_factory=Provenance)
    patch: bytes = b""
    """It lacks secrets, private files and those past its size, which the provenance lists."""
    audience: Audience = EVERYONE
    """Who may read the patch."""


def read_git_state(project: Project) -> GitState:
    """Return as much as git can tell. It is empty outside a repository or in an ignored folder."""
    root, state = project.root, GitState()
    if not may_have_repository(root):
        return state
    with suppress(GitError, OSError):
        prefix = _line(root, "rev-parse", "--show-prefix")
        tracked = set(split(git(root, "ls-files", "-z")))
        new = _new_files(root, list_sources(project).sources, tracked)
        if prefix and not tracked and not new:
            return state
        state.provenance = Provenance(
            commit=_line(root, "rev-parse", "--quiet", "--verify", "HEAD") or None,
            branch=_line(root, "symbolic-ref", "--quiet", "--short", "HEAD") or None,
            folder=prefix.rstrip("/") or ".",
        )
        with tempfile.TemporaryDirectory(prefix="orch-git-") as scratch:
            _add_patch(project, state, new, _Differ(root, state.provenance.commit, Path(scratch)))
    return state


def _line(folder: Path, *arguments: str) -> str:
    return git(folder, *arguments, accept=(0, 1)).removesuffix("\n")


def _git_path(root: Path, name: str) -> Path:
    return root / _line(root, "rev-parse", "--git-path", name)


def _new_files(root: Path, sources: list[SourceFile], tracked: set[str]) -> list[str]:
    """Return the sources that `git add` would add, the smallest first."""
    by_size = [source.git_name for source in sorted(sources, key=lambda source: source.size)]
    names = [f"./{name}" for name in dict.fromkeys(by_size) if name and name not in tracked]
    if not names:
        return []
    ignored = set(split(git(root, "check-ignore", "-z", "--stdin", names=names, accept=(0, 1))))
    return [name.removeprefix("./") for name in names if name not in ignored]


class _Differ:
    """Compares the files with a commit, through a copy of the index and objects of its own."""

    def __init__(self, root: Path, commit: str | None, scratch: Path) -> None:
        self._root = root
        self._base = commit or _line(root, "hash-object", "-t", "tree", os.devnull)
        with suppress(FileNotFoundError):  # With its time, by which git knows what to read again.
            shutil.copy2(_git_path(root, "index"), scratch / "index")
        alternates = scratch / "objects" / "info" / "alternates"
        alternates.parent.mkdir(parents=True)
        alternates.write_bytes(os.fsencode(_git_path(root, "objects")) + b"\n")
        self._variables = {
            "GIT_INDEX_FILE": str(scratch / "index"),
            "GIT_OBJECT_DIRECTORY": str(scratch / "objects"),
            "GIT_LITERAL_PATHSPECS": "0",
        }

    def _git(self, *arguments: str) -> str:
        return git(self._root, *_NO_HOOKS, *arguments, variables=self._variables)

    def track(self, names: list[str]) -> None:
        """Make new files show in the diff."""
        command = ("add", "--intent-to-add", "--pathspec-from-file=-", "--pathspec-file-nul")
        pathspecs = [f":(literal){name}" for name in names]
        variables = self._variables
        git(self._root, *_NO_HOOKS, *command, names=pathspecs, variables=variables, accept=(0, 1))

    def changed(self) -> list[str]:
        command = ("diff", "--name-only", "-z", "--no-renames", "--relative")
        return split(self._git("-c", "diff.autoRefreshIndex=true", *command, self._base, "--", "."))

    def sizes(self, names: list[str]) -> dict[str, int]:
        """Return the size of each file's old and new versions together."""
        sizes = dict.fromkeys(names, 0)
        listing = git(self._root, "ls-tree", "-r", "-l", "-z", self._base) if names else ""
        for line in split(listing):
            about, _, name = line.partition("\t")
            size = about.split()[3]
            if name in sizes and size.isdigit():
                sizes[name] = int(size)
        for name in names:
            with suppress(OSError):
                sizes[name] += os.lstat(self._root / name).st_size
        return sizes

    def patch(self, names: list[str], folders: set[str]) -> str:
        """Return the patch of these files. Of those that are also `folders`, not of what is in."""
        pathspecs = [f":(literal){name}" for name in names]
        pathspecs += [f":(exclude,literal){name}/" for name in names if name in folders]
        # Plumbing, which the user's settings for colours, prefixes and external tools don't reach.
        command = ("diff-index", "--patch", "--binary", "--no-renames", "--ignore-submodules=dirty")
        return self._git(*command, self._base, "--", *pathspecs)


def _add_patch(project: Project, state: GitState, new: list[str], differ: _Differ) -> None:
    root, store = project.root, project.store.folder
    if new:
        differ.track(new[:MAX_NEW_FILES])
    changed = [name for name in differ.changed() if not ignores.is_stored(name, root, store)]
    state.provenance.dirty = bool(changed or new)
    fitting = _fitting(root, differ.sizes(_without_secrets(root, changed)))
    readers = _readers(project, [name for name in fitting if not _hides_credential(root / name)])
    state.audience = common_to(readers.values())

    # The name of a file that became a folder, or the reverse, would bring all that is under it.
    folders = {str(folder) for name in changed for folder in Path(name).parents}
    others = [name for name in readers if name not in folders]
    batches = [[name] for name in readers if name in folders]
    batches += [others[at : at + _NAMES_PER_CALL] for at in range(0, len(others), _NAMES_PER_CALL)]
    parts = [part for names in batches for part in _safe_patches(differ, names, folders)]
    state.patch = os.fsencode("".join(patch for _, patch in parts))
    included = {name for names, _ in parts for name in names}
    state.provenance.omitted = sorted({*changed, *new} - included)[:MAX_OMITTED]


def _without_secrets(root: Path, names: Iterable[str]) -> list[str]:
    """Leave out `.env` and its like, and whatever file `.env` links to."""
    env_file = envfile.identity(root / envfile.NAME)
    names = [name for name in names if not ignores.is_secret(name)]
    return [name for name in names if not env_file or envfile.identity(root / name) != env_file]


def _fitting(root: Path, sizes: dict[str, int]) -> list[str]:
    """Return the readable files that fit into a patch."""
    room, chosen = MAX_BYTES, []
    for name in sorted(sizes, key=sizes.__getitem__):
        room -= sizes[name] + _HEADER_BYTES
        if room >= 0 and (os.access(root / name, os.R_OK) or not os.path.exists(root / name)):
            chosen.append(name)
    return sorted(chosen)


def _safe_patches(
    differ: _Differ, names: list[str], folders: set[str]
) -> list[tuple[list[str], str]]:
    """Return files with their patch, halving the list to leave out any that shows a credential.

    The patch of a file that a token has just been moved out of would hold the token.
    """
    patch = differ.patch(names, folders)
    if not holds_credential(os.fsencode(patch)):
        return [(names, patch)]
    if len(names) == 1:
        return []
    halves = names[: len(names) // 2], names[len(names) // 2 :]
    return [part for half in halves for part in _safe_patches(differ, half, folders)]


def _hides_credential(path: Path) -> bool:
    """Whether a file holds one that its patch would disguise: in binary, or in a long key."""
    with suppress(OSError):
        content = b"" if path.is_symlink() or not path.is_file() else path.read_bytes()
        if b"\0" in content or b"PRIVATE KEY" in content:
            return holds_credential(content)
    return False


def _readers(project: Project, names: list[str]) -> dict[str, Audience]:
    """Return who may read each file that the patch takes.

    A private file is left out, so that it doesn't close the patch to all who can read the rest.
    """
    root, audiences = project.root, Audiences(project.store.provenance("new"))
    of_history = audiences.of_folder(_git_path(root, "objects"))
    readers = {}
    for name in names:
        path = root / name
        readers[name] = of_history & audiences.of(path.parent if os.path.islink(path) else path)
    return {name: audience for name, audience in readers.items() if audience != NOBODY} or readers
