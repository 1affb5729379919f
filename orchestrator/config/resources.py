"""What a job asks for: the `slurm.*` keys, which every back end reads."""

import dataclasses
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import UsageError
from ..experiment import schema
from ..experiment.schema import Amount, Natural, Positive
from ..secrets import secrecy
from ..text import shorten

if TYPE_CHECKING:
    from ..project.clusters import Profile

MAX_DEPENDENTS = 100


@dataclass
class Resources:
    gpus: Natural = 1
    """In total, over all nodes. There is one rank per GPU."""
    gpu_type: str | None = None
    nodes: Positive | None = None
    tasks_per_node: Positive | None = None
    """Ranks on each node of a job without GPUs."""
    one_task_per_node: bool = False
    cpus_per_gpu: Positive | None = None
    cpus_per_task: Positive | None = None
    mem_per_gpu: Amount | None = None
    """In GB."""
    time: Positive | str | None = None
    """In minutes, or in one of Slurm's forms."""
    signal_delay_s: Positive = 120
    max_num_timeout: Natural = 100
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    comment: str | None = None
    exclude: list[str] | str | None = None
    nodelist: list[str] | str | None = None
    array_parallelism: Positive | None = None
    dependents: Natural = 0
    """How many more jobs wait to take over if the one before doesn't complete, for sites that forbid requeues."""
    container: str | None = None
    """The image in which the ranks run on Slurm: a path, or for Pyxis also a name in a registry."""
    container_mounts: list[str] = field(default_factory=list)
    container_chdir: bool = False
    force_chdir: bool | None = None
    """Dora's older name for `container_chdir`."""
    setup: list[str] = field(default_factory=list)
    python: str | None = None
    srun_args: list[str] = field(default_factory=list)
    additional_parameters: dict[str, Any] = field(default_factory=dict)
    ray_resources: dict[str, Amount] = field(default_factory=dict)
    """Ray's custom resources, for each rank."""
    ray_run_name: str | None = None

    @property
    def cpu_ranks(self) -> int:
        """The ranks of a job without GPUs."""
        return (self.nodes or 1) * (self.tasks_per_node or 1)

    @property
    def may_be_in_array(self) -> bool:
        """Not if the user has dropped that line, or has dependents, which follow one job and not an array."""
        dropped = [
            name.lstrip("-") for name, value in self.additional_parameters.items() if not value
        ]
        return not self.dependents and "array" not in dropped

    def warning_seconds(self, limit_seconds: float) -> int:
        """How long before its time limit a job stops. A short job keeps three quarters of its time for work."""
        return max(1, int(min(self.signal_delay_s, limit_seconds / 4)))

    def without_nodes(self, nodes: Iterable[str]) -> "Resources":
        more = sorted(nodes)
        return (
            dataclasses.replace(self, exclude=[*node_names(self.exclude), *more]) if more else self
        )


def seconds_of(time: int | str) -> float:
    """A duration as Slurm writes it: minutes, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    if str(time).upper() in ("UNLIMITED", "INFINITE"):
        return math.inf
    match = re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", str(time))
    if not match:
        raise UsageError(
            f"slurm.time is {shorten(repr(time))}, but must be minutes, or H:M:S or D-H:M:S in quotes."
        )
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(
        part * unit for part, unit in zip(parts, units, strict=False)
    )


def check_resources(values: Mapping[str, Any] | None, prefix: str = "slurm.") -> Resources:
    resources = schema.load(Resources, values, prefix, closed=True)
    if resources.time is not None:
        seconds_of(resources.time)
    if resources.dependents > MAX_DEPENDENTS:
        raise UsageError(
            f"{prefix}dependents is {resources.dependents}, and the limit is {MAX_DEPENDENTS}. Lower it."
        )
    return resources


def node_names(nodes: list[str] | str | None) -> list[str]:
    return [nodes] if isinstance(nodes, str) and nodes else list(nodes or [])


def _located(image: str, root: Path) -> str:
    """An image's real path, so that a queued job keeps it when a link such as `latest.sif` moves on."""
    path = root / os.path.expanduser(os.path.expandvars(image))
    is_path = (
        image.startswith(("/", ".", "~", "$"))
        or image.endswith((".sif", ".sqsh"))
        or os.path.exists(path)
    )
    return (
        os.path.realpath(path)
        if is_path and "://" not in image and "${oc.env:" not in image
        else image
    )


def resolve_resources(
    defaults: Mapping[str, Any], profile: "Profile", asked: Mapping[str, Any], root: Path
) -> Resources:
    """What was asked for this XP wins over the site's profile, which wins over the config's defaults.

    Secrets are given as `${oc.env:NAME}`, since these settings are stored.
    """
    site = {
        key: value
        for key in ("partition", "account", "qos", "container")
        if (value := getattr(profile, key))
    }
    values = {**defaults, **profile.slurm, **site, **asked}
    resources = check_resources(values)
    if resources.gpus and resources.tasks_per_node:
        raise UsageError(
            f"slurm.tasks_per_node={resources.tasks_per_node} is for jobs without GPUs: with slurm.gpus="
            f"{resources.gpus} there is one task per GPU. Set slurm.gpus=0, or leave tasks_per_node out."
        )
    partitions = [
        profile.partitions.get(name, name) for name in (resources.partition or "").split(",")
    ]
    resources = dataclasses.replace(
        resources,
        partition=",".join(partitions) or None,
        container=_located(resources.container, root) if resources.container else None,
        setup=[*profile.setup, *resources.setup],
        exclude=[*node_names(profile.exclude), *node_names(resources.exclude)] or None,
    )
    return Resources(
        **{
            key: secrecy.with_references(value, f"slurm.{key}")
            for key, value in vars(resources).items()
        }
    )
