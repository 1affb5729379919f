"""From the `slurm.*` settings to Ray Train's workers, and why a cluster has no room for them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ...config.resources import Resources
from ...errors import UsageError
from ...secrets import revealed
from ...text import count, shorten

GB = 1 << 30

_BUILT_IN = {"CPU": "cpus_per_task", "GPU": "gpus", "memory": "mem_per_gpu"}
"""Ray's own resources, and the setting that gives each."""

Amounts = Mapping[str, float]


@dataclass
class WorkerShape:
    """The workers that a job asks Ray Train for."""

    workers: int
    ranks_each: int
    needs: dict[str, float]
    """The resources of each worker."""
    is_spread: bool
    """Each worker has a node to itself. Otherwise Ray packs them."""

    @property
    def ranks(self) -> int:
        return self.workers * self.ranks_each

    def __str__(self) -> str:
        workers = count(self.workers, "node" if self.is_spread else "worker")
        needs = ", ".join(_describe(name, amount) for name, amount in self.needs.items())
        return f"{workers} with {needs} each" if self.workers > 1 else f"{workers} with {needs}"


def shape_of(resources: Resources) -> WorkerShape:
    """A worker for each rank, or for each node where the settings say how many nodes there are."""
    gpus, nodes = resources.gpus, resources.nodes
    if gpus and nodes and gpus % nodes:
        raise UsageError(
            f"slurm.gpus={gpus} can't be spread evenly over slurm.nodes={nodes}. "
            "Change one of them."
        )
    workers = nodes or 1
    if not nodes and not resources.one_task_per_node:
        workers = gpus or 1
    gpus_each = gpus // workers
    if gpus:
        ranks_each = 1 if resources.one_task_per_node else gpus_each
    else:
        ranks_each = resources.tasks_per_node or 1
    gpus_per_rank = max(1, gpus_each // ranks_each)
    cpus_per_rank = resources.cpus_per_task or (resources.cpus_per_gpu or 0) * gpus_per_rank or 1
    needs = {
        "CPU": cpus_per_rank * ranks_each,
        "GPU": gpus_each * _part_of_gpu(resources),
        "memory": round((resources.mem_per_gpu or 0) * GB * (gpus_each or ranks_each)),
        **_custom_needs(resources, ranks_each),
    }
    needs = {name: amount for name, amount in needs.items() if amount}
    return WorkerShape(workers, ranks_each, needs, is_spread=(nodes or 1) > 1)


def _part_of_gpu(resources: Resources) -> float:
    """How much of a GPU a job reserves, so that Ray puts `slurm.xps_at_once` of them on one."""
    if not resources.share_gpus or resources.most_at_once == 1:
        return 1
    if resources.gpus > 1:
        raise UsageError(
            f"On Ray, only XPs of one GPU can share it, and these have {resources.gpus}. "
            "Leave slurm.share_gpus out."
        )
    return 10_000 // resources.most_at_once / 10_000  # Ray counts in ten-thousandths.


def _custom_needs(resources: Resources, ranks_each: int) -> dict[str, float]:
    """A worker's type of GPU, and its share of `slurm.ray_resources`."""
    needs: dict[str, float] = {}
    if resources.gpus and (gpu_type := revealed(resources.gpu_type)):
        rays_name = gpu_type.upper() if gpu_type.islower() else gpu_type  # Slurm's a100 is A100.
        needs[f"accelerator_type:{rays_name}"] = 0.001
    for name, per_rank in resources.ray_resources.items():
        if name in _BUILT_IN:
            raise UsageError(
                f"slurm.ray_resources has {name}, which is no custom resource. "
                f"Set slurm.{_BUILT_IN[name]}."
            )
        amount = round(per_rank * ranks_each, 6)
        if not name or 0 < amount < 0.0001 or (amount > 1 and amount % 1):
            raise UsageError(
                f"slurm.ray_resources gives a worker {amount:g} of {shorten(repr(name))}, but Ray "
                "takes a name with a whole number, or with a fraction from 0.0001 to 1. Change it."
            )
        needs[name] = amount
    return needs


def shortfall(shape: WorkerShape, nodes: Sequence[Amounts]) -> str | None:
    """Why these nodes couldn't hold the workers even if they were idle. None if they could."""
    if _capacity(shape, nodes, shape.needs) >= shape.workers:
        return None
    return f"the cluster can't meet the request for {shape}: {_what_it_has(shape, nodes)}"


def _what_it_has(shape: WorkerShape, nodes: Sequence[Amounts]) -> str:
    """The first thing that the nodes have too little of."""
    if shape.is_spread and len(nodes) < shape.workers:
        return f"it has {count(len(nodes), 'node')}"
    for name in shape.needs:
        if _capacity(shape, nodes, [name]) >= shape.workers:
            continue
        amounts = [node.get(name, 0) for node in nodes]
        if not any(amounts):
            return f"no node has {_describe(name, 0).removeprefix('0 ')}"
        total, largest = _describe(name, sum(amounts)), _describe(name, max(amounts))
        return f"it has {total}, at most {largest} on a node"
    return f"its nodes hold {_capacity(shape, nodes, shape.needs)}"


def _capacity(shape: WorkerShape, nodes: Sequence[Amounts], names: Iterable[str]) -> int:
    """How many of the workers the nodes hold, going by the resources of these names."""
    total = 0
    for node in nodes:
        workers = min(int(node.get(name, 0) / shape.needs[name] + 1e-9) for name in names)
        total += min(1, workers) if shape.is_spread else workers
    return total


def _describe(name: str, amount: float) -> str:
    if name.startswith("accelerator_type:"):
        return f"GPUs of type {name.partition(':')[2]}"
    return f"{amount / GB:.3g} GB of memory" if name == "memory" else f"{amount:g} {name}"
