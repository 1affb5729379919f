"""Which files are not code: ignored ones, secrets, caches, environments and XP folders."""

import codecs
import fnmatch
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from ..errors import UsageError
from ..project import git

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_CLUTTER = re.compile(
    r"\.(git|hg|svn|jj|tox|nox|cache|hypothesis|ipynb_checkpoints|\w+_cache"
    r"|orch-snapshot\.json|nfs[0-9a-f]{16,})"
    r"|__pycache__|__pypackages__|(site|dist)-packages|.+\.(sif|sqsh)"
)
_MARKERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", ".singularity.d")
_STORE_PARTS = re.compile(
    r"(xps|submissions|queue|snapshots|provenance)(/.*)?"
    r"|grids/[^/]*\.json|orch-project\.json|mirrors/[0-9a-f]{16}",
    re.DOTALL,
)


def is_secret(path: str) -> bool:
    """Whether a path is `.env` or one like it, or lies in such a folder."""
    return any(part == ".env" or part.startswith(".env.") for part in path.split("/"))


def is_clutter(name: str) -> bool:
    """Whether a name is that of a tool's cache or records, or of a container image."""
    return bool(_CLUTTER.fullmatch(name))


def is_environment(folder: Path) -> bool:
    """Whether a folder is a virtualenv, a conda environment, an unpacked image or a cache."""
    return any(os.path.lexists(f"{folder}/{marker}") for marker in _MARKERS)


def is_xp_folder(folder: Path) -> bool:
    """Whether orch or Dora keeps XPs here, or once did."""
    for part, pattern in (("xps", "[0-9a-f]{8,40}"), ("submissions", "[0-9a-f]{12}")):
        with suppress(OSError), os.scandir(folder / part) as entries:
            if any(re.fullmatch(pattern, entry.name) and entry.is_dir() for entry in entries):
                return True
    return False


def is_stored(name: str, root: Path, store: Path) -> bool:
    """Whether a path of the project is in the XP folder, which may be the project's root itself."""
    if store == root:
        return bool(_STORE_PARTS.fullmatch(name))
    return f"{root}/{name}/".startswith(f"{store}/") and root in store.parents


def _parse(lines: list[str]) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec  # A worker has no use for it, and it is slow to import.

    return GitIgnoreSpec.from_lines(lines)


class Patterns:
    """The gitignore patterns of one setting."""

    def __init__(self, lines: list[str], setting: str) -> None:
        self.lines = lines
        for line in lines:
            if not _is_pattern(line) or line.startswith(("./", "../")):
                raise UsageError(
                    f"tool.orch.snapshot.{setting} has {line!r}, which is not a gitignore "
                    'pattern. Write it as in "*.so", or from the project\'s root as in "/data/".'
                )
        self.spec = _parse(lines)

    def match(self, name: str, is_folder: bool) -> bool:
        return bool(self.lines) and self.spec.match_file(_with_slash(name, is_folder))

    def may_match_under(self, folder: str) -> bool:
        """Whether anything in a folder can match. If not, a large one need not be listed."""
        for line in self.lines:
            parts = line.strip().strip("/").split("/")
            if line.startswith("!"):
                continue
            if "/" not in line.strip().rstrip("/") or "\\" in line:
                return True
            fixed = parts[: parts.index("**")] if "**" in parts else parts
            if all(map(fnmatch.fnmatchcase, folder.split("/"), fixed)):
                return True
        return False


def _with_slash(name: str, is_folder: bool) -> str:
    return f"{name}/" if is_folder else name


def _is_pattern(line: str) -> bool:
    try:
        _parse([line])
    except (ValueError, re.error):
        return False
    return True


class GitView:
    """What git shows of a repository whose folder is `base` in the project."""

    def __init__(self, base: str, names: Iterable[str]) -> None:
        self.files = {base + name for name in names}
        folders = {name.rpartition("/")[0] for name in self.files}
        above = {str(parent) for folder in folders for parent in PurePosixPath(folder).parents}
        self.folders = folders | above

    def ignores(self, name: str, is_folder: bool) -> bool:
        return name not in self.files and name not in self.folders

    def within(self, folder: Path, base: str) -> "View":
        # A folder that git lists as one entry is another repository's, even without a .git.
        return IgnoreFiles().within(folder, base) if base.rstrip("/") in self.files else self


@dataclass(frozen=True)
class IgnoreFiles:
    """What the .gitignore files down to some folder ignore. For use without git."""

    specs: tuple[tuple[str, "GitIgnoreSpec"], ...] = ()
    """Each file's folder in the project, and its patterns."""

    def ignores(self, name: str, is_folder: bool) -> bool:
        for base, spec in reversed(self.specs):
            is_ignored = spec.check_file(_with_slash(name.removeprefix(base), is_folder)).include
            if is_ignored is not None:
                return is_ignored
        return False

    def within(self, folder: Path, base: str) -> "View":
        file = folder / ".gitignore"
        if not os.path.isfile(file) or not os.access(file, os.R_OK):
            return self
        text = os.fsdecode(file.read_bytes().removeprefix(codecs.BOM_UTF8))  # As names are.
        if "\0" in text:
            raise UsageError(
                f"{file} is not UTF-8 text, so orch can't tell what it ignores. Save it as UTF-8."
            )
        # git skips a line that is no pattern. Unlike git, pathspec lets `DIR/**` match DIR itself.
        lines = [
            re.sub(r"/\*\*$", "/**/*", line)
            for line in re.split(r"\r\n?|\n", text)
            if _is_pattern(line)
        ]
        return IgnoreFiles((*self.specs, (base, _parse(lines))))


View = GitView | IgnoreFiles
"""Tells which names it `ignores`, and gives the view `within` a subfolder."""


def view_of(folder: Path, base: str, store: Path) -> View:
    """Return git's view of a folder. Where git shows nothing, return that of its .gitignore."""
    with suppress(git.GitError):
        if git.may_have_repository(folder) and (names := git.visible_files(folder, store)):
            return GitView(base, names)
    return IgnoreFiles().within(folder, base)
