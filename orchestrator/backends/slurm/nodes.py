"""The cluster's nodes: what they have, how lists of them are written, and which have failed."""

import math
import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ...config.resources import node_names
from ...errors import UsageError
from ...text import shorten
from .commands import slurm

MAX_NODES = 200_000

_GPUS_IN_GRES = re.compile(r"(?:^|,)gpu:(?:([^,(]+):)?(\d+)(?=$|[,(])")
"""As in `gpu:2`, or `gpu:a100:4(S:0-1),gpu:v100:2(S:0,1),shard:8`."""


@dataclass
class Node:
    """A node in one partition. One that is in several is listed for each."""

    name: str
    partition: str
    is_default: bool
    """Whether that is the default partition."""
    gpus: dict[str, int]
    """By type, which is empty where the site gives none."""
    features: set[str]


def parse_nodes(listing: str) -> list[Node]:
    """The nodes in the output of `sinfo --Node --format=%N|%P|%G|%f`."""
    nodes = []
    for line in listing.splitlines():
        name, partition, gres, features = line.split("|", 3)
        gpus: Counter[str] = Counter()
        for gpu_type, number in _GPUS_IN_GRES.findall(gres):
            gpus[gpu_type] += int(number)
        is_default = partition.endswith("*")
        nodes.append(Node(name, partition.rstrip("*"), is_default, gpus, set(features.split(","))))
    return nodes


def list_nodes() -> list[Node]:
    """Ask `sinfo` for the nodes of all partitions, even hidden ones."""
    return parse_nodes(slurm("sinfo", "--all", "--Node", "--noheader", "--format=%N|%P|%G|%f"))


def default_partition(nodes: list[Node]) -> str | None:
    return next((node.partition for node in nodes if node.is_default), None)


def _count_names(hostlist: str) -> int:
    """How many names a list such as `a[1-4]b[1,2],c` stands for, without expanding it."""

    def count_in_brackets(inner: str) -> int:
        ranges = re.findall(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", inner)
        return sum(abs(int(last or first) - int(first)) + 1 for first, last in ranges) or 1

    patterns = re.findall(r"(?:[^,\[]|\[[^\[\]]*\])+", hostlist)
    return sum(
        math.prod(map(count_in_brackets, re.findall(r"\[(.*?)\]", pattern))) for pattern in patterns
    )


def expand_names(nodes: list[str] | str | None) -> set[str]:
    """Each name in lists of nodes as Slurm writes them, such as `node1,node[3-5]`."""
    # submitit is slow to import, and a status seldom needs it.
    from .submitit_internals import SlurmParseException, expand_nodes

    hostlist = ",".join(node_names(nodes))
    if _count_names(hostlist) > MAX_NODES:
        raise UsageError(
            f"{shorten(hostlist)!r} names more than {MAX_NODES:,} nodes. Check its ranges."
        )
    try:
        return set(expand_nodes(hostlist))
    except SlurmParseException:
        raise UsageError(
            f"{shorten(hostlist)!r} is not a list of nodes. "
            "Write it as Slurm does: node1,node[3-5]."
        ) from None


def unusable_nodes() -> set[str]:
    """The nodes that are down, drained or failing."""
    options = ("--all", "--Node", "--noheader", "--states=down,drain,fail", "--format=%N")
    return set(slurm("sinfo", *options).split())


def _epoch_seconds(timestamp: str) -> float:
    """A time as `scontrol` prints it. 0 for `None` and the like."""
    try:
        return time.mktime(time.strptime(timestamp, "%Y-%m-%dT%H:%M:%S"))
    except ValueError:
        return 0


def failed_since(nodes: Sequence[str], since: float) -> list[str]:
    """Those of the nodes that are down, or have been restarted since that time."""
    failed = []
    for line in slurm("scontrol", "--oneliner", "show", "node", ",".join(nodes)).splitlines():
        # The first of each counts: the text of a later field, such as Reason, may look like one.
        fields = dict(reversed(re.findall(r"\b(NodeName|State|SlurmdStartTime)=(\S+)", line)))
        was_restarted = _epoch_seconds(fields.get("SlurmdStartTime", "")) > since
        if was_restarted or re.search("DOWN|FAIL|NOT_RESPONDING", fields.get("State", "")):
            failed.append(fields["NodeName"])
    return failed
