"""What a job asks for: the `slurm.*` keys, which every back end reads."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import UsageError
from ..experiment import schema
from ..experiment.schema import Amount, Natural, Positive
from ..text import shorten

_LIMITS = {"dependents": 100, "xps_per_job": 10_000, "xps_at_once": 1000}


@dataclass
class Resources:
    """The `slurm.*` settings of an XP."""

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
    xps_per_job: Positive | None = None
    """How many XPs one job runs. By default, as many as it runs at once."""
    xps_at_once: Positive = 1
    """How many of them run at a time, each with the GPUs, cores and memory that are asked for."""
    share_gpus: bool = False
    """Those that run at a time use the same GPUs."""
    dependents: Natural = 0
    """How many more jobs wait to take over from one that fails, where requeues are forbidden."""
    container: str | None = None
    """The image that the ranks run in on Slurm: a path, or for Pyxis a name in a registry."""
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
    def pack_size(self) -> int:
        """The most XPs in one job."""
        return pack_size_in(vars(self))

    @property
    def most_at_once(self) -> int:
        """The most XPs that one job runs at a time."""
        return min(self.xps_at_once, self.pack_size)

    @property
    def may_be_in_array(self) -> bool:
        """Whether the job may be a member of a job array.

        Not if the user has dropped that option, or has dependents, which follow a single job.
        """
        dropped = [
            name.lstrip("-") for name, value in self.additional_parameters.items() if not value
        ]
        return not self.dependents and "array" not in dropped

    def warning_seconds(self, limit_seconds: float) -> int:
        """How long before its time limit a job stops: at most a quarter of its time."""
        return max(1, int(min(self.signal_delay_s, limit_seconds / 4)))

    def unpacked(self) -> "Resources":
        """These resources, for a job that runs one thing."""
        return dataclasses.replace(self, xps_per_job=None, xps_at_once=1, share_gpus=False)

    def without_nodes(self, nodes: Iterable[str]) -> "Resources":
        """These resources, with more nodes excluded."""
        names = sorted(nodes)
        if not names:
            return self
        return dataclasses.replace(self, exclude=[*node_names(self.exclude), *names])


def pack_size_in(resources: Mapping[str, Any]) -> int:
    """`Resources.pack_size` of the resources as an attempt stores them."""
    return resources.get("xps_per_job") or resources.get("xps_at_once") or 1


def seconds_of(time: int | str) -> float:
    """The seconds in a duration as Slurm writes it: minutes, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    if str(time).upper() in ("UNLIMITED", "INFINITE"):
        return math.inf
    match = re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", str(time))
    if not match:
        raise UsageError(
            f"slurm.time is {shorten(repr(time))}, but must be minutes, "
            "or H:M:S or D-H:M:S in quotes."
        )
    days, parts = match[1], [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return int(days or 0) * 86400 + seconds


def check_resources(values: Mapping[str, Any] | None, prefix: str = "slurm.") -> Resources:
    """Validate `slurm.*` settings. `prefix` is how errors name their keys."""
    resources = schema.load(Resources, values, prefix, closed=True)
    if resources.time is not None:
        seconds_of(resources.time)
    for key, limit in _LIMITS.items():
        value = getattr(resources, key) or 0
        if value > limit:
            raise UsageError(f"{prefix}{key} is {value}, and the limit is {limit}. Lower it.")
    return resources


def node_names(nodes: list[str] | str | None) -> list[str]:
    """A setting such as `slurm.exclude`, as a list."""
    if not nodes:
        return []
    return [nodes] if isinstance(nodes, str) else list(nodes)
