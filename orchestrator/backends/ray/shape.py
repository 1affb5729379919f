"""From the `slurm.*` settings to Ray Train's workers, and why a cluster has no room for them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...config.resources import Resources
from ...errors import UsageError
from ...secrets import revealed
from ...text import count, shorten

GB = 1 << 30
STARTING = "starting"

_SET_ELSEWHERE = {"CPU": "cpus_per_task", "GPU": "gpus", "memory": "mem_per_gpu"}

Amounts = Mapping[str, float]


@dataclass
class Shape:
    workers: int
    ranks_each: int
    needs: dict[str, float]
    """Of each worker."""
    is_spread: bool
    """Each worker has a node to itself. Otherwise Ray packs them."""

    @property
    def ranks(self) -> int:
        return self.workers * self.ranks_each

    def __str__(self) -> str:
        needs = ", ".join(_amount(name, amount) for name, amount in self.needs.items())
        return f"{count(self.workers, 'node' if self.is_spread else 'worker')} with {needs}{' each' * (self.workers > 1)}"


def _amount(name: str, amount: float) -> str:
    if name.startswith("accelerator_type:"):
        return f"GPUs of type {name.partition(':')[2]}"
    return f"{amount / GB:.3g} GB of memory" if name == "memory" else f"{amount:g} {name}"


def shape_of(resources: Resources) -> Shape:
    """A worker for each rank, or for each node where the settings say how many nodes there are."""
    gpus, nodes = resources.gpus, resources.nodes
    if gpus and nodes and gpus % nodes:
        raise UsageError(
            f"slurm.gpus={gpus} can't be spread evenly over slurm.nodes={nodes}. Change one of them."
        )
    workers = nodes or (1 if resources.one_task_per_node else gpus or 1)
    gpus_each = gpus // workers
    ranks_each = (
        1 if gpus and resources.one_task_per_node else gpus_each or resources.tasks_per_node or 1
    )
    cpus = (
        resources.cpus_per_task
        or (resources.cpus_per_gpu or 0) * max(1, gpus_each // ranks_each)
        or 1
    )
    needs = {"CPU": cpus * ranks_each, "GPU": gpus_each}
    needs["memory"] = round((resources.mem_per_gpu or 0) * GB * (gpus_each or ranks_each))
    custom: dict[str, float] = {}
    if gpus and (kind := revealed(resources.gpu_type)):  # Slurm's a100 is Ray's A100.
        custom[f"accelerator_type:{kind.upper() if kind.islower() else kind}"] = 0.001
    for name, amount in resources.ray_resources.items():
        if own := _SET_ELSEWHERE.get(name):
            raise UsageError(
                f"slurm.ray_resources has {name}, which is no custom resource. Set slurm.{own}."
            )
        custom[name] = each = round(amount * ranks_each, 6)
        if not name or 0 < each < 0.0001 or (each > 1 and each % 1):
            raise UsageError(
                f"slurm.ray_resources gives a worker {each:g} of {shorten(repr(name))}, but Ray takes a name with "
                "a whole number, or with a fraction from 0.0001 to 1. Change it."
            )
    return Shape(
        workers,
        ranks_each,
        {k: v for k, v in (needs | custom).items() if v},
        bool(nodes and nodes > 1),
    )


def _room(shape: Shape, nodes: Sequence[Amounts], names: Sequence[str]) -> int:
    """How many of the workers the nodes hold, going by these resources."""
    held = [
        min(int(node.get(name, 0) / shape.needs[name] + 1e-9) for name in names) for node in nodes
    ]
    return sum(min(1, number) if shape.is_spread else number for number in held)


def shortfall(shape: Shape, nodes: Sequence[Amounts]) -> str | None:
    """Why these nodes couldn't hold the workers even if they were idle."""
    if (room := _room(shape, nodes, list(shape.needs))) >= shape.workers:
        return None
    start = f"the cluster can't meet the request for {shape}"
    if shape.is_spread and len(nodes) < shape.workers:
        return f"{start}: it has {count(len(nodes), 'node')}"
    for name in shape.needs:
        if _room(shape, nodes, [name]) < shape.workers:
            amounts = [node.get(name, 0) for node in nodes]
            if not any(amounts):
                return f"{start}: no node has {_amount(name, 0).removeprefix('0 ')}"
            return f"{start}: it has {_amount(name, sum(amounts))}, at most {_amount(name, max(amounts))} on a node"
    return f"{start}: its nodes hold {room}"
