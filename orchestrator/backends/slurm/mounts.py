"""What of the node's files a container sees, and where."""

import functools
import os
import re
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ...errors import UsageError
from ...secrets.secrecy import revealed
from ..job_spec import JobSpec

FIRST, LAST = "/.orch/first", "/.orch/last"
"""Where the image finds the launcher's packages, before and after its own. At their own paths they could hide it."""

_FIRST_MODULES = ("orchestrator", "hydra", "omegaconf", "antlr4", "dora", "flashy", "submitit")
"""These must match each other and the launcher, which has composed the config."""
_FIRST_DISTRIBUTIONS = ("orch", "hydra_core", "omegaconf", "dora_search", "flashy", "submitit")
_LAST_MODULES = (
    *("yaml", "packaging", "cloudpickle", "typing_extensions", "treetable", "retrying", "colorlog"),
    *(
        "rich",
        "markdown_it",
        "mdurl",
        "pygments",
        "dotenv",
        "fsspec",
        "pathspec",
        "psutil",
        "safetensors",
        "wrapt",
    ),
)
"""What else orch needs in a job, and works on any Python. torch and NumPy are always the image's own."""

_FOLDER_VARIABLE = re.compile(
    r"TMPDIR|(HF|TORCH|TORCHINDUCTOR|TRITON|WANDB|XDG_CACHE|ORCH)(_\w+)?_(HOME|CACHE|DIR)"
)
_SYSTEM = re.compile(r"/(bin|dev|etc|lib\w*|opt|proc|run|sbin|sys|var|usr(/[^/]+)?)?")
"""Folders in which an image has its own software."""
_MAX_LINKS = 40


class Mount(NamedTuple):
    target: Path
    source: Path
    mode: str = ""
    """`ro` or `rw` if the user has named it. Otherwise it is bound only where the node has it."""


def require_bindable(path: Path) -> Path:
    if re.search(r"[,:]", str(path)):
        raise UsageError(
            f"A container can't be given the path {str(path)!r}, which has a comma or colon. Rename it."
        )
    return path


def _module_paths(names: tuple[str, ...]) -> Iterator[Path]:
    for spec in map(find_spec, names):
        if spec and spec.origin:
            yield Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)


@functools.cache
def lent_packages() -> dict[str, list[Path]]:
    """The files and folders to bind in FIRST and in LAST."""
    first = list(_module_paths(_FIRST_MODULES))
    for name in _FIRST_DISTRIBUTIONS:  # They tell the versions.
        first += [
            path
            for folder in sys.path
            for path in Path(folder).absolute().glob(f"{name}-*.dist-info")
        ][:1]
    return {FIRST: first, LAST: list(_module_paths(_LAST_MODULES))}


def _named_mount(text: str, project: Path) -> Mount:
    """An entry of `slurm.container_mounts`."""
    expanded = os.path.expandvars(revealed(text))
    if unset := re.search(r"\$\{?\w+\}?", expanded):
        raise UsageError(
            f"slurm.container_mounts has {text!r}, but {unset[0]} is not set. Set it, or write the path."
        )
    parts = expanded.split(":")
    mode = parts.pop() if len(parts) > 1 and parts[-1] in ("ro", "rw") else "rw"
    paths = [Path(os.path.abspath(project / os.path.expanduser(part))) for part in parts]
    if len(parts) > 2 or not all(parts) or "," in expanded:
        raise UsageError(
            f"slurm.container_mounts has {text!r}, but each entry must be PATH or SOURCE:TARGET, with or without :ro."
        )
    return Mount(paths[-1], paths[0], mode)


def _through_links(path: Path) -> Iterator[Path]:
    """The path, and what it becomes as each link on its way is followed."""
    for _ in range(_MAX_LINKS):
        yield (path := Path(os.path.abspath(path)))
        link = next(
            (part for part in reversed([path, *path.parents]) if os.path.islink(part)), None
        )
        if link is None:
            return
        path = link.parent / link.readlink() / path.relative_to(link)


def _needed_for(paths: list[Path]) -> set[Path]:
    """What to bind so that these can be read or made: the nearest folder, unless that is one of the system's."""
    needed = set()
    for path in {form for given in set(paths) for form in _through_links(given)}:
        folder = next(folder for folder in (path, *path.parents) if os.path.isdir(folder))
        needed.add(path if _SYSTEM.fullmatch(str(folder)) else folder)
    return {path for path in needed if not _SYSTEM.fullmatch(str(path))}


def mounts_for(spec: JobSpec) -> list[Mount]:
    """Each comes before those that lie in it. The user's win over orch's, but the job keeps its project and XPs."""
    store = spec.folder.parents[1]
    links = [
        entry for entry in spec.project.iterdir() if entry.is_symlink() and os.path.exists(entry)
    ]
    variables = [value for name, value in os.environ.items() if _FOLDER_VARIABLE.fullmatch(name)]
    useful = [Path.home(), Path("/tmp"), *links, *spec.data, *map(Path, variables)]
    named = [_named_mount(text, spec.project) for text in spec.resources.container_mounts]
    mounts = {mount.target: mount for mount in named}
    vital = _needed_for([spec.project, store])
    for path in sorted(vital | _needed_for(useful)):
        around = next(
            (mounts[folder] for folder in (path, *path.parents) if folder in mounts), None
        )
        is_hidden = (
            around
            and (around.source != around.target or around.mode == "ro")
            and around.target != path
        )
        if around is None or (path in vital and is_hidden):
            mounts[path] = Mount(require_bindable(path), path)
    return sorted(mounts.values())
