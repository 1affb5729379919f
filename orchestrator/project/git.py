"""Asking git about a folder, without changing its repository."""

import os
import re
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..secrets import envfile

TIMEOUT_SECONDS = 120

# A git hook or alias sets these for its own repository, which need not be the project's.
_LOCATING = (
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_COMMON_DIR",
    "GIT_OBJECT_DIRECTORY",
    "GIT_PREFIX",
)


class GitError(Exception):
    """git is missing, refuses the folder, or didn't answer."""


def git(
    folder: Path,
    *arguments: str,
    names: Iterable[str] = (),
    variables: Mapping[str, str] | None = None,
    accept: tuple[int, ...] = (0,),
) -> str:
    """The command's output, decoded like a file name.

    Args:
        folder: Where to run it.
        arguments: What follows `git`.
        names: Its input, where each is ended by a zero byte.
        variables: More environment variables.
        accept: The exit codes that are no failure.

    Raises:
        GitError: It failed.
    """
    environment = {
        name: value for name, value in envfile.environment().items() if name not in _LOCATING
    }
    try:
        done = subprocess.run(
            ["git", "-c", "core.fsmonitor=", "-c", "core.splitIndex=false", *arguments],
            cwd=folder,
            env={**environment, "GIT_OPTIONAL_LOCKS": "0", **(variables or {})},
            input=b"".join(os.fsencode(name) + b"\0" for name in names),
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise GitError(str(error)) from None
    if done.returncode not in accept:
        raise GitError(done.stderr.decode(errors="replace").strip())
    return os.fsdecode(done.stdout)


def split(output: str) -> list[str]:
    """The entries that a command printed with -z."""
    return output.split("\0")[:-1]


def pattern_for(name: str) -> str:
    """The gitignore pattern for exactly this relative path."""
    return "/" + re.sub(r"[\\*?\[]| $", r"\\\g<0>", name).replace("\n", "?")


def may_have_repository(folder: Path) -> bool:
    """Whether there is a `.git` at or above the folder, which is quicker than asking git."""
    return any(os.path.lexists(above / ".git") for above in (folder, *folder.parents))


def visible_files(folder: Path, skip: Path) -> list[str]:
    """The files that git tracks or doesn't ignore, outside `skip`. A repository is one entry."""
    arguments = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    if folder in skip.parents:
        prefix = git(folder, "rev-parse", "--show-prefix").removesuffix("\n")
        arguments.append(f"--exclude={pattern_for(prefix + skip.relative_to(folder).as_posix())}/")
    return [name.rstrip("/") for name in split(git(folder, *arguments))]
