"""The registry of back ends: which there are, and the one to use for a name.

A back end is a package `orchestrator/backends/NAME/` whose module `backend.py` has a subclass of
`Backend`, marked with `@register`. Nothing else has to name it. Listing the back ends imports none
of them, so `orch --help` and shell completion stay quick.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ..errors import UsageError, did_you_mean

if TYPE_CHECKING:
    from ..experiment.attempt import AttemptSpec
    from ..experiment.store import Store
    from ..project.project import Project
    from .base import Backend, Capabilities, JobSource
    from .running import RunningJob

Source = TypeVar("Source", bound="type[JobSource]")

_OTHER_SOURCES = {"foreground": ".foreground", "dora": ".slurm.dora_jobs"}
"""The modules of the job sources that take no submissions, by the name in their attempts."""

_registered: dict[str, type[JobSource]] = {}


def register(source: Source) -> Source:
    """Class decorator that makes a back end, or another job source, known by its `name`."""
    _registered[source.name] = source
    return source


def unregister(name: str) -> None:
    """Forget a back end that was registered from outside this package, as tests do."""
    del _registered[name]


@functools.cache
def _packages() -> dict[str, str]:
    """The module of each back end in this package, by its name."""
    folders = map(Path, import_module(".", __package__).__path__)
    names = [path.parent.name for folder in folders for path in folder.glob("*/backend.py")]
    return {name: f".{name}.backend" for name in names}


def backend_names() -> list[str]:
    """The names that `--backend` accepts."""
    return sorted({*_packages(), *_registered} - _OTHER_SOURCES.keys())


def require_backend_name(name: str) -> None:
    """Raise UsageError unless a back end has this name."""
    names = backend_names()
    if name not in names:
        raise UsageError(
            f"There is no back end {name!r}.{did_you_mean(name, names)} "
            f"Choose from: {', '.join(names)}."
        )


def _find_source(name: str) -> type[JobSource] | None:
    if name not in _registered:
        module = _OTHER_SOURCES.get(name) or _packages().get(name)
        if module:
            import_module(module, __package__)
    return _registered.get(name)


def _source_or_default(name: str) -> type[JobSource]:
    """An XP must stay readable where the back end that ran it is not installed."""
    if source := _find_source(name):
        return source
    from .base import JobSource

    return JobSource


def _backend_class(name: str) -> type[Backend]:
    from .base import Backend

    require_backend_name(name)
    source = _find_source(name)
    if source is None or not issubclass(source, Backend):
        raise TypeError(f"backends/{name}/backend.py must @register a Backend named {name!r}.")
    return source


def choose_backend(project: Project, given: str | None = None) -> tuple[str, str]:
    """The name of the back end to submit to, and why it is that one."""
    if given:
        return given, "--backend says so"
    if name := os.environ.get("ORCH_BACKEND"):
        return name, "ORCH_BACKEND says so"
    if name := project.profile.backend:
        return name, "the cluster profile says so"
    for name in backend_names():
        if _backend_class(name).is_set_up_here():
            return name, f"{name.capitalize()} is set up here"
    return "local", "Slurm is not set up here"


def get_backend(project: Project, name: str | None = None, store: Store | None = None) -> Backend:
    """The back end to submit to: the one named, or else the default here.

    Args:
        store: Stands in for the project's XP folder.
    """
    name, _ = choose_backend(project, name)
    return _backend_class(name)(store or project.store, project.profile)


def get_source(name: str, store: Store, place: str = "") -> JobSource:
    """What to ask about the jobs of the attempts that name this back end and place."""
    source = _find_source(name) or _backend_class(name)
    return source.at(store, place)


def capabilities_of(spec: AttemptSpec) -> Capabilities:
    """What the back end of an attempt declares about its jobs."""
    return _source_or_default(spec.backend).capabilities


def container_of(spec: AttemptSpec) -> str | None:
    """The image that an attempt runs in, if it names one and its back end runs containers."""
    return spec.resources.get("container") if capabilities_of(spec).runs_containers else None


def get_running_job(spec: AttemptSpec) -> RunningJob:
    """The job that this process is a worker of."""
    from ..config.resources import Resources
    from .member import PackMember
    from .running import TURN

    job = running_job_class(spec.backend)(Resources(**spec.resources))
    is_member = TURN in os.environ and capabilities_of(spec).runs_packs
    return PackMember(job, os.environ[TURN]) if is_member else job


def running_job_class(name: str) -> type[RunningJob]:
    """The class through which a worker on this back end sees its job."""
    return _source_or_default(name).running_job_class()


def possible_senders(submission: Path) -> Iterator[tuple[str, str]]:
    """The name and place of each back end that may have been sent this submission."""
    for name in backend_names():
        place = _backend_class(name).place_of_submission(submission)
        if place is not None:
            yield name, place
