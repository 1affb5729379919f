"""Which files are not a project's code: what is ignored, secrets, caches, environments and XP folders."""

import codecs
import fnmatch
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pathspec import GitIgnoreSpec

from ...errors import UsageError
from ...project import git

_CLUTTER = re.compile(
    r"\.(git|hg|svn|jj|tox|nox|cache|hypothesis|ipynb_checkpoints|\w+_cache|orch-snapshot\.json|nfs[0-9a-f]{16,})"
    r"|__pycache__|__pypackages__|(site|dist)-packages|.+\.(sif|sqsh)"
)
_MARKERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", ".singularity.d")
_STORE_PARTS = re.compile(
    r"(xps|submissions|queue|snapshots|provenance)(/.*)?|grids/[^/]*\.json|orch-project\.json|mirrors/[0-9a-f]{16}",
    re.DOTALL,
)


def is_secret(path: str) -> bool:
    return any(part == ".env" or part.startswith(".env.") for part in path.split("/"))


def is_clutter(name: str) -> bool:
    return bool(_CLUTTER.fullmatch(name))


def is_environment(folder: Path) -> bool:
    """A virtualenv, a conda environment, an unpacked image, or a folder that says it is a cache."""
    return any(os.path.lexists(f"{folder}/{marker}") for marker in _MARKERS)


def is_xp_folder(folder: Path) -> bool:
    """Whether orch or Dora keeps XPs here, or once did."""
    for part, digits in (("xps", "8,40"), ("submissions", "12")):
        with suppress(OSError), os.scandir(folder / part) as entries:
            if any(
                re.fullmatch(f"[0-9a-f]{{{digits}}}", entry.name) and entry.is_dir()
                for entry in entries
            ):
                return True
    return False


def is_stored(name: str, root: Path, store: Path) -> bool:
    """Whether a path of the project is in the XP folder, which may be the project's root itself."""
    if store == root:
        return bool(_STORE_PARTS.fullmatch(name))
    return f"{root}/{name}/".startswith(f"{store}/") and root in store.parents


class Patterns:
    """The gitignore patterns of one setting."""

    def __init__(self, lines: list[str], setting: str) -> None:
        self.lines = lines
        for line in lines:
            if not _is_pattern(line) or line.startswith(("./", "../")):
                raise UsageError(
                    f"tool.orch.snapshot.{setting} has {line!r}, which is not a gitignore pattern. "
                    'Write it as in "*.so", or from the project\'s root as in "/data/".'
                )
        self.spec = GitIgnoreSpec.from_lines(lines)

    def match(self, name: str, is_folder: bool) -> bool:
        return bool(self.lines) and self.spec.match_file(name + "/" * is_folder)

    def may_match_under(self, folder: str) -> bool:
        """False only if nothing in the folder can match, so that a large one need not be read."""
        for line in self.lines:
            parts = line.strip().strip("/").split("/")
            if line.startswith("!"):
                continue
            if "/" not in line.strip().rstrip("/") or "\\" in line:
                return True
            fixed = parts[: parts.index("**")] if "**" in parts else parts
            if all(
                fnmatch.fnmatchcase(name, part)
                for name, part in zip(folder.split("/"), fixed, strict=False)
            ):
                return True
        return False


def _is_pattern(line: str) -> bool:
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True


class GitView:
    """What git shows of a repository whose folder is `base` in the project."""

    def __init__(self, base: str, names: Iterable[str]) -> None:
        self.files = {base + name for name in names}
        folders = {name.rpartition("/")[0] for name in self.files}
        self.folders = folders | {
            str(above) for folder in folders for above in PurePosixPath(folder).parents
        }

    def ignores(self, name: str, is_folder: bool) -> bool:
        return name not in self.files and name not in self.folders

    def within(self, folder: Path, base: str) -> "View":
        # A folder that git lists as one entry is another repository's, even if it has no .git of its own.
        return IgnoreFiles().within(folder, base) if base.rstrip("/") in self.files else self


@dataclass(frozen=True)
class IgnoreFiles:
    """The .gitignore files down to some folder, each with the folder that it is in. For use without git."""

    specs: tuple[tuple[str, GitIgnoreSpec], ...] = ()

    def ignores(self, name: str, is_folder: bool) -> bool:
        for base, spec in reversed(self.specs):
            verdict = spec.check_file(name[len(base) :] + "/" * is_folder).include
            if verdict is not None:
                return verdict
        return False

    def within(self, folder: Path, base: str) -> "View":
        file = folder / ".gitignore"
        if not os.path.isfile(file) or not os.access(file, os.R_OK):
            return self
        text = os.fsdecode(
            file.read_bytes().removeprefix(codecs.BOM_UTF8)
        )  # Decoded like the names that it must match.
        if "\0" in text:
            raise UsageError(
                f"{file} is not UTF-8 text, so orch can't tell what it ignores. Save it as UTF-8."
            )
        # git skips a line that is no pattern. pathspec would let `DIR/**` match DIR itself, which git doesn't.
        lines = [
            re.sub(r"/\*\*$", "/**/*", line)
            for line in re.split(r"\r\n?|\n", text)
            if _is_pattern(line)
        ]
        return IgnoreFiles((*self.specs, (base, GitIgnoreSpec.from_lines(lines))))


View = GitView | IgnoreFiles


def view_of(folder: Path, base: str, store: Path) -> View:
    """git's view of the folder, or without git, and inside a folder that git ignores, that of its .gitignore."""
    with suppress(git.GitError):
        if git.may_have_repository(folder) and (names := git.visible_files(folder, store)):
            return GitView(base, names)
    return IgnoreFiles().within(folder, base)
