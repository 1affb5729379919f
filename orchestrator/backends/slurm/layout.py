"""From a total of GPUs to nodes and tasks, given what the partition's nodes really have."""

import dataclasses
import math
import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from ...config.resources import Resources, node_names
from ...errors import UsageError, did_you_mean, raise_all
from ...secrets.secrecy import revealed
from ...text import count, shorten, some
from .commands import slurm

MAX_NODES = 200_000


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
        nodes.append(
            Node(
                name, partition.rstrip("*"), partition.endswith("*"), gpus, set(features.split(","))
            )
        )
    return nodes


def list_nodes() -> list[Node]:
    return parse_nodes(slurm("sinfo", "--all", "--Node", "--noheader", "--format=%N|%P|%G|%f"))


def expand_names(nodes: list[str] | str | None) -> set[str]:
    from .submitit_internals import SlurmParseException, expand_nodes

    text = ",".join(node_names(nodes))
    size = 0
    for pattern in re.findall(r"(?:[^,\[]|\[[^\[\]]*\])+", text):
        brackets = [
            re.findall(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", inner)
            for inner in re.findall(r"\[(.*?)\]", pattern)
        ]
        size += math.prod(
            sum(abs(int(b or a) - int(a)) + 1 for a, b in ranges) or 1 for ranges in brackets
        )
    if size > MAX_NODES:
        raise UsageError(
            f"{shorten(text)!r} names more than {MAX_NODES:,} nodes. Check its ranges."
        )
    try:
        return set(expand_nodes(text))
    except SlurmParseException:
        raise UsageError(
            f"{shorten(text)!r} is not a list of nodes. Write it as Slurm does: node1,node[3-5]."
        ) from None


def _check_names(resources: Resources, nodes: list[Node]) -> None:
    """A name that the cluster doesn't have is a slip, and is reported as one."""
    features = (
        [] if _is_rich(resources.constraint) else re.findall(r"[^&,|]+", resources.constraint or "")
    )
    gpu_types = [resources.gpu_type] if resources.gpu_type and resources.gpus else []
    partitions = resources.partition.split(",") if resources.partition else []
    for key, noun, names, known in (
        ("partition", "partition", partitions, {node.partition for node in nodes}),
        (
            "nodelist",
            "node",
            sorted(expand_names(resources.nodelist)),
            {node.name for node in nodes},
        ),
        (
            "constraint",
            "feature",
            features,
            {name for node in nodes for name in node.features} - {"(null)"},
        ),
        (
            "gpu_type",
            "type of GPU",
            gpu_types,
            {name for node in nodes for name in node.gpus} - {""},
        ),
    ):
        for name in names:
            if name not in known:
                raise UsageError(
                    f"slurm.{key} names {shorten(name)!r}, but this cluster has no such {noun}."
                    f"{did_you_mean(name, known)} It has: {some(sorted(known), 20) or 'none'}."
                )


def _is_rich(constraint: str | None) -> bool:
    """Counts, brackets and negations are left for Slurm itself to judge."""
    return bool(re.search(r"[\[(*!]", constraint or ""))


def _has_features(node: Node, constraint: str | None) -> bool:
    if not constraint or _is_rich(constraint):
        return True
    return any(set(re.split("[&,]", option)) <= node.features for option in constraint.split("|"))


def _candidates(
    resources: Resources, nodes: list[Node], partition: str | None
) -> tuple[str, list[Node]]:
    excluded, listed = expand_names(resources.exclude), expand_names(resources.nodelist)
    usable = {
        node.name: node
        for node in nodes
        if partition in (node.partition, None)
        and node.name not in excluded
        and (node.name in listed or not listed)
        and _has_features(node, resources.constraint)
    }
    narrowed = [
        f"slurm.{key}"
        for key in ("exclude", "nodelist", "constraint", "gpu_type")
        if getattr(resources, key)
    ]
    where = f"partition {partition}" if partition else "this cluster"
    return where + (f" (after {', '.join(narrowed)})" if narrowed else ""), list(usable.values())


def with_partition(resources: Resources) -> Resources:
    """With the partition that `sbatch` would take from the environment, and the values of secrets."""
    resources = Resources(**revealed(vars(resources)))
    return dataclasses.replace(
        resources, partition=resources.partition or os.environ.get("SBATCH_PARTITION")
    )


def choose_layout(resources: Resources, nodes: list[Node]) -> Layout:
    """The fewest nodes that hold the GPUs in equal parts. Given several partitions, a job runs within one of them."""
    _check_names(resources, nodes)
    default = next((node.partition for node in nodes if node.is_default), None)
    layouts, refusals = [], []
    for partition in (resources.partition or default or "").split(","):
        try:
            layouts.append(_fit(resources, *_candidates(resources, nodes, partition or None)))
        except UsageError as error:
            refusals.append(str(error))
    if not (
        layouts or resources.partition
    ):  # A plugin of the site's may choose another than the default.
        for partition in dict.fromkeys(node.partition for node in nodes):
            with suppress(UsageError):
                layouts.append(_fit(resources, *_candidates(resources, nodes, partition)))
    if not layouts:
        raise_all(list(dict.fromkeys(refusals)))
    return min(layouts, key=lambda layout: layout.nodes)


def _fit(resources: Resources, where: str, usable: list[Node]) -> Layout:
    if not resources.gpus:
        if (resources.nodes or 1) > len(usable):
            raise UsageError(
                f"The job needs {count(resources.nodes or 1, 'node')}, but {where} has {len(usable)}."
            )
        return Layout(resources.nodes or 1, resources.tasks_per_node or 1, 0)
    kind, total = resources.gpu_type, resources.gpus
    sizes = [node.gpus.get(kind, 0) if kind else sum(node.gpus.values()) for node in usable]
    for number in [resources.nodes] if resources.nodes else range(1, min(total, len(sizes)) + 1):
        each = total // number
        if total % number == 0 and sum(size >= each for size in sizes) >= number:
            return Layout(number, 1 if resources.one_task_per_node else each, each)
    has = ", ".join(
        f"{count(n, 'node')} with {count(size, 'GPU')}"
        for size, n in Counter(sizes).items()
        if size
    )
    if not has:
        raise UsageError(
            f"slurm.gpus={total}, but {where} has no GPUs. Choose another partition, or set slurm.gpus=0 for a CPU job."
        )
    on = f"slurm.nodes={resources.nodes}" if resources.nodes else "the nodes"
    raise UsageError(
        f"slurm.gpus={total} can't be spread evenly over {on}: {where} has {has}. "
        "Ask for a number that does, or choose another partition."
    )
