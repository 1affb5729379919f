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
from ...secrets import revealed
from ..job_spec import JobSpec

FIRST, LAST = "/.orch/first", "/.orch/last"
"""Where the image finds the launcher's packages, before and after its own.

At their own paths they could hide those of the image.
"""

_FIRST_MODULES = ("orchestrator", "hydra", "omegaconf", "antlr4", "dora", "flashy", "submitit")
"""These must match each other and the launcher, which has composed the config."""
_FIRST_DISTRIBUTIONS = ("orch", "hydra_core", "omegaconf", "dora_search", "flashy", "submitit")
_LAST_MODULES = (
    "cloudpickle",
    "colorlog",
    "dotenv",
    "fsspec",
    "markdown_it",
    "mdurl",
    "packaging",
    "pathspec",
    "psutil",
    "pygments",
    "retrying",
    "rich",
    "safetensors",
    "treetable",
    "typing_extensions",
    "yaml",
)
"""What else orch needs in a job, and works on any Python. torch and NumPy are the image's own."""

_FOLDER_VARIABLE = re.compile(
    r"TMPDIR|(HF|TORCH|TORCHINDUCTOR|TRITON|WANDB|XDG_CACHE|ORCH)(_\w+)?_(HOME|CACHE|DIR)"
)
_SYSTEM = re.compile(r"/(bin|dev|etc|lib\w*|opt|proc|run|sbin|sys|var|usr(/[^/]+)?)?")
"""Folders in which an image has its own software."""
_MAX_LINKS = 40


class Mount(NamedTuple):
    """A path of the node, `source`, that the container sees at `target`."""

    target: Path
    source: Path
    mode: str = ""
    """`ro` or `rw` if the user has named it. Otherwise it is bound only where the node has it."""


def _module_paths(names: tuple[str, ...]) -> Iterator[Path]:
    for spec in map(find_spec, names):
        if spec and spec.origin:
            yield Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)


def require_bindable(path: Path) -> Path:
    """The path, unless it can't be written in a list of mounts."""
    if re.search(r"[,:]", str(path)):
        raise UsageError(
            f"A container can't be given the path {str(path)!r}, which has a comma or colon. "
            "Rename it."
        )
    return path


@functools.cache
def lent_packages() -> dict[str, list[Path]]:
    """The files and folders to bind in FIRST and in LAST."""
    first = list(_module_paths(_FIRST_MODULES))
    folders = [Path(folder).absolute() for folder in sys.path]
    for name in _FIRST_DISTRIBUTIONS:  # They tell the versions.
        metadata = [path for folder in folders for path in folder.glob(f"{name}-*.dist-info")]
        first += metadata[:1]
    return {FIRST: first, LAST: list(_module_paths(_LAST_MODULES))}


def mounts_for(spec: JobSpec) -> list[Mount]:
    """The job's mounts, each before those that lie in it.

    The user's win over orch's, but the job always keeps its project and its XP folder.
    """
    named = [_parse_mount(text, spec.project) for text in spec.resources.container_mounts]
    mounts = {mount.target: mount for mount in named}
    vital = _folders_to_bind([spec.project, spec.folder.parents[1]])
    for path in sorted(vital | _folders_to_bind(_useful_paths(spec))):
        around = next((mounts[top] for top in (path, *path.parents) if top in mounts), None)
        if around is None or (path in vital and _hides(around, path)):
            mounts[path] = Mount(require_bindable(path), path)
    return sorted(mounts.values())


def _hides(mount: Mount, path: Path) -> bool:
    """Whether a mount above the path shows other files there, or makes it read-only."""
    return mount.target != path and (mount.source != mount.target or mount.mode == "ro")


def _useful_paths(spec: JobSpec) -> list[Path]:
    """What a job is likely to use outside its project: its data, caches and temporary files."""
    links = [path for path in spec.project.iterdir() if path.is_symlink() and os.path.exists(path)]
    caches = [Path(path) for name, path in os.environ.items() if _FOLDER_VARIABLE.fullmatch(name)]
    return [Path.home(), Path("/tmp"), *links, *spec.data, *caches]


def _parse_mount(text: str, project: Path) -> Mount:
    """An entry of `slurm.container_mounts`."""
    expanded = os.path.expandvars(revealed(text))
    if unset := re.search(r"\$\{?\w+\}?", expanded):
        raise UsageError(
            f"slurm.container_mounts has {text!r}, but {unset[0]} is not set. "
            "Set it, or write the path."
        )
    parts = expanded.split(":")
    mode = parts.pop() if len(parts) > 1 and parts[-1] in ("ro", "rw") else "rw"
    if len(parts) > 2 or not all(parts) or "," in expanded:
        raise UsageError(
            f"slurm.container_mounts has {text!r}, but each entry must be PATH or SOURCE:TARGET, "
            "with or without :ro."
        )
    paths = [Path(os.path.abspath(project / os.path.expanduser(part))) for part in parts]
    return Mount(target=paths[-1], source=paths[0], mode=mode)


def _through_links(path: Path) -> Iterator[Path]:
    """The path, and what it becomes as each link on its way is followed."""
    for _ in range(_MAX_LINKS):
        path = Path(os.path.abspath(path))
        yield path
        link = next(filter(os.path.islink, reversed([path, *path.parents])), None)
        if link is None:
            return
        path = link.parent / link.readlink() / path.relative_to(link)


def _folders_to_bind(paths: list[Path]) -> set[Path]:
    """What lets these paths be read or made: the nearest folder, unless that is the system's."""
    needed = set()
    for path in {form for given in set(paths) for form in _through_links(given)}:
        folder = next(filter(os.path.isdir, (path, *path.parents)))
        needed.add(path if _SYSTEM.fullmatch(str(folder)) else folder)
    return {path for path in needed if not _SYSTEM.fullmatch(str(path))}
