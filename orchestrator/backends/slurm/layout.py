"""From a total of GPUs to nodes and tasks, given what the partition's nodes really have."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ...config.resources import Resources
from ...errors import UsageError, did_you_mean, raise_all
from ...secrets import revealed
from ...text import count, shorten, some
from .nodes import Node, default_partition, expand_names


@dataclass
class NodeLayout:
    """How a job is spread over nodes."""

    nodes: int
    tasks_per_node: int
    gpus_per_node: int


@dataclass
class PackLayout(NodeLayout):
    """How one XP of a pack lies on its node, and how the slots of the job are spread."""

    slots: int
    slot_nodes: int | None
    """Each has as many of the slots. None leaves that to Slurm."""


def as_sbatch_sees(resources: Resources) -> Resources:
    """The resources with the values of secrets, and the partition that the environment gives."""
    seen = Resources(**revealed(vars(resources)))
    seen.partition = seen.partition or os.environ.get("SBATCH_PARTITION")
    return seen


def choose_layout(resources: Resources, nodes: list[Node]) -> NodeLayout:
    """The fewest nodes that hold the GPUs in equal parts, within one of the partitions asked for.

    Raises:
        UsageError: If there is no such layout, or the resources name what the cluster lacks.
    """
    _check_names(resources, nodes)
    layouts, refusals = [], []
    for partition in (resources.partition or default_partition(nodes) or "").split(","):
        try:
            layouts.append(_layout_in(partition, resources, nodes))
        except UsageError as error:
            refusals.append(str(error))
    if not layouts and not resources.partition:
        # A plugin of the site's may choose another partition than the default.
        for partition in dict.fromkeys(node.partition for node in nodes):
            with suppress(UsageError):
                layouts.append(_layout_in(partition, resources, nodes))
    if not layouts:
        raise_all(list(dict.fromkeys(refusals)))
    return min(layouts, key=lambda layout: layout.nodes)


def layout_of_pack(
    of_one: NodeLayout, slots: int, resources: Resources, nodes: list[Node]
) -> PackLayout:
    """The fewest nodes that hold at least so many slots in equal parts.

    Raises:
        UsageError: If there are none, or one XP needs several nodes.
    """
    if of_one.nodes > 1:
        raise UsageError(
            f"Each of these XPs needs {of_one.nodes} nodes, but XPs that share a job must each fit "
            "on one. Give them slurm.xps_per_job=1."
        )
    # In a container, only the job's first node can reach Slurm.
    is_on_one_node = slots == 1 or resources.container
    if slots == 1 or not resources.gpus:
        return PackLayout(**vars(of_one), slots=slots, slot_nodes=1 if is_on_one_node else None)
    for number in range(slots, resources.most_at_once + 1):
        for node_count in [1] if is_on_one_node else range(1, min(number, len(nodes)) + 1):
            whole = replace(resources, gpus=number * resources.gpus, nodes=node_count)
            with suppress(UsageError):
                if number % node_count == 0 and choose_layout(whole, nodes):
                    return PackLayout(**vars(of_one), slots=number, slot_nodes=node_count)
    where = "one node, as a container needs" if is_on_one_node else "the nodes in equal parts"
    raise UsageError(
        f"slurm.xps_at_once={resources.xps_at_once} XPs with {count(resources.gpus, 'GPU')} each "
        f"don't fit on {where}. Lower it, or set slurm.share_gpus=true."
    )


def avoidable(
    resources: Resources, suspects: Sequence[str], nodes: list[Node], unusable: set[str]
) -> list[str]:
    """As many of `suspects` as the job can do without. The earliest are given up first."""
    required = expand_names(resources.nodelist)
    suspects = [name for name in dict.fromkeys(suspects) if name not in required]
    layout = choose_layout(resources, nodes)
    for start in range(len(suspects)):
        narrowed = resources.without_nodes([*suspects[start:], *unusable])
        with suppress(UsageError):
            if choose_layout(narrowed, nodes) == layout:
                return suspects[start:]
    return []


def _check_names(resources: Resources, nodes: list[Node]) -> None:
    """Refuse a partition, node, feature or type of GPU that the cluster doesn't have."""

    def require(key: str, noun: str, names: Iterable[str], known: set[str]) -> None:
        for name in names:
            if name not in known:
                raise UsageError(
                    f"slurm.{key} names {shorten(name)!r}, but this cluster has no such {noun}."
                    f"{did_you_mean(name, known)} It has: {some(sorted(known), 20) or 'none'}."
                )

    if resources.partition:
        partitions = {node.partition for node in nodes}
        require("partition", "partition", resources.partition.split(","), partitions)
    listed = sorted(expand_names(resources.nodelist))
    require("nodelist", "node", listed, {node.name for node in nodes})
    features = {name for node in nodes for name in node.features} - {"(null)"}
    for alternative in _feature_alternatives(resources.constraint):
        require("constraint", "feature", filter(None, alternative), features)
    if resources.gpu_type and resources.gpus:
        gpu_types = {name for node in nodes for name in node.gpus} - {""}
        require("gpu_type", "type of GPU", [resources.gpu_type], gpu_types)


def _feature_alternatives(constraint: str | None) -> list[list[str]]:
    """The sets of features that meet a constraint such as `a&b|c`.

    One with counts, brackets or negations is left for Slurm to judge, so any node meets it here.
    """
    if not constraint or re.search(r"[\[(*!]", constraint):
        return [[]]
    return [re.split("[&,]", alternative) for alternative in constraint.split("|")]


def _usable_nodes(partition: str, resources: Resources, nodes: list[Node]) -> list[Node]:
    """The nodes that the job may get in a partition, or in any if that is empty."""
    excluded = expand_names(resources.exclude)
    listed = expand_names(resources.nodelist)
    alternatives = _feature_alternatives(resources.constraint)
    by_name = {
        node.name: node
        for node in nodes
        if partition in (node.partition, "")
        and node.name not in excluded
        and (node.name in listed or not listed)
        and any(node.features.issuperset(features) for features in alternatives)
    }
    return list(by_name.values())


def _describe_scope(partition: str, resources: Resources) -> str:
    where = f"partition {partition}" if partition else "this cluster"
    keys = ("exclude", "nodelist", "constraint", "gpu_type")
    filters = [f"slurm.{key}" for key in keys if getattr(resources, key)]
    return f"{where} (after {', '.join(filters)})" if filters else where


def _layout_in(partition: str, resources: Resources, nodes: list[Node]) -> NodeLayout:
    usable = _usable_nodes(partition, resources, nodes)
    scope = _describe_scope(partition, resources)
    if resources.gpus:
        return _spread_gpus(resources, usable, scope)
    needed = resources.nodes or 1
    if needed > len(usable):
        raise UsageError(f"The job needs {count(needed, 'node')}, but {scope} has {len(usable)}.")
    return NodeLayout(needed, resources.tasks_per_node or 1, 0)


def _spread_gpus(resources: Resources, usable: list[Node], scope: str) -> NodeLayout:
    total, gpu_type = resources.gpus, resources.gpu_type
    sizes = [node.gpus.get(gpu_type, 0) if gpu_type else sum(node.gpus.values()) for node in usable]
    node_counts = [resources.nodes] if resources.nodes else range(1, min(total, len(sizes)) + 1)
    for node_count in node_counts:
        per_node, remainder = divmod(total, node_count)
        if not remainder and sum(size >= per_node for size in sizes) >= node_count:
            tasks = 1 if resources.one_task_per_node else per_node
            return NodeLayout(node_count, tasks, per_node)
    if not any(sizes):
        raise UsageError(
            f"slurm.gpus={total}, but {scope} has no GPUs. "
            "Choose another partition, or set slurm.gpus=0 for a CPU job."
        )
    available = ", ".join(
        f"{count(number, 'node')} with {count(size, 'GPU')}"
        for size, number in Counter(filter(None, sizes)).items()
    )
    target = f"slurm.nodes={resources.nodes}" if resources.nodes else "the nodes"
    raise UsageError(
        f"slurm.gpus={total} can't be spread evenly over {target}: {scope} has {available}. "
        "Ask for a number that does, or choose another partition."
    )
