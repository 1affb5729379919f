"""From a total of GPUs to nodes and tasks, given what the partition's nodes really have."""

import re
from collections import Counter
from dataclasses import dataclass

from ...errors import UsageError, did_you_mean
from ...experiment.resources import Resources, node_names
from ...text import count
from .commands import slurm
from .submitit_internals import SlurmParseException, expand_nodes


@dataclass
class Node:
    name: str
    partition: str
    is_default: bool
    gpus: dict[str, int]
    """By type, which is empty where the site gives none."""
    features: set[str]


@dataclass
class Layout:
    nodes: int
    tasks_per_node: int
    gpus_per_node: int


def parse_nodes(listing: str) -> list[Node]:
    nodes = []
    for line in listing.splitlines():
        name, partition, gres, features = line.split("|", 3)
        gpus: Counter[str] = Counter()
        # As in gpu:2, or gpu:a100:4(S:0-1),gpu:v100:2(S:0,1),shard:8
        for kind, number in re.findall(r"(?:^|,)gpu:(?:([^,(]+):)?(\d+)(?=$|[,(])", gres):
            gpus[kind] += int(number)
        nodes.append(Node(name, partition.rstrip("*"), partition.endswith("*"), gpus, set(features.split(","))))
    return nodes


def list_nodes() -> list[Node]:
    return parse_nodes(slurm("sinfo", "--all", "--Node", "--noheader", "--format=%N|%P|%G|%f"))


def _expand(nodes: list[str] | str | None) -> set[str]:
    try:
        return {name for pattern in node_names(nodes) for name in expand_nodes(pattern)}
    except SlurmParseException:
        raise UsageError(f"{nodes!r} is not a list of nodes. Write it as Slurm does: node1,node[3-5].") from None


def _has_features(node: Node, constraint: str | None) -> bool:
    if not constraint or re.search(r"[\[(*!]", constraint):  # Slurm itself judges the richer forms.
        return True
    return any(set(re.split("[&,]", option)) <= node.features for option in constraint.split("|"))


def _candidates(resources: Resources, nodes: list[Node]) -> tuple[str, list[Node]]:
    known = sorted({node.partition for node in nodes})
    wanted = resources.partition.split(",") if resources.partition else [n.partition for n in nodes if n.is_default][:1]
    for name in wanted:
        if name not in known:
            raise UsageError(
                f"slurm.partition is {name!r}, but this cluster has no such partition.{did_you_mean(name, known)} "
                f"It has: {', '.join(known)}."
            )
    excluded, listed = _expand(resources.exclude), _expand(resources.nodelist)
    usable = {
        node.name: node
        for node in nodes
        if (node.partition in wanted or not wanted)
        and node.name not in excluded
        and (node.name in listed or not listed)
        and _has_features(node, resources.constraint)
    }
    narrowed = [f"slurm.{key}" for key in ("exclude", "nodelist", "constraint", "gpu_type") if getattr(resources, key)]
    where = f"partition {','.join(wanted)}" if wanted else "this cluster"
    return where + (f" (after {', '.join(narrowed)})" if narrowed else ""), list(usable.values())


def choose_layout(resources: Resources, nodes: list[Node]) -> Layout:
    """The fewest nodes that hold the GPUs in equal parts."""
    where, usable = _candidates(resources, nodes)
    if not resources.gpus:
        if (resources.nodes or 1) > len(usable):
            raise UsageError(f"The job needs {count(resources.nodes or 1, 'node')}, but {where} has {len(usable)}.")
        return Layout(resources.nodes or 1, resources.tasks_per_node or 1, 0)
    kind, total = resources.gpu_type, resources.gpus
    sizes = [node.gpus.get(kind, 0) if kind else sum(node.gpus.values()) for node in usable]
    for number in [resources.nodes] if resources.nodes else range(1, min(total, len(sizes)) + 1):
        each = total // number
        if total % number == 0 and sum(size >= each for size in sizes) >= number:
            return Layout(number, 1 if resources.one_task_per_node else each, each)
    has = ", ".join(f"{count(n, 'node')} with {count(size, 'GPU')}" for size, n in Counter(sizes).items() if size)
    if not has:
        raise UsageError(
            f"slurm.gpus={total}, but {where} has no GPUs. Choose another partition, or set slurm.gpus=0 for a CPU job."
        )
    on = f"slurm.nodes={resources.nodes}" if resources.nodes else "the nodes"
    raise UsageError(
        f"slurm.gpus={total} can't be spread evenly over {on}: {where} has {has}. "
        "Ask for a number that does, or choose another partition."
    )
