"""Which nodes have failed, and keeping a job off them."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress

from ...config.resources import Resources
from ...errors import UsageError
from .commands import slurm
from .layout import Node, choose_layout, expand_names


def unusable_nodes() -> set[str]:
    return set(
        slurm(
            "sinfo", "--all", "--Node", "--noheader", "--states=down,drain,fail", "--format=%N"
        ).split()
    )


def failed_since(nodes: Sequence[str], since: float) -> list[str]:
    """Those that are down, or have been restarted."""
    failed = []
    for line in slurm("scontrol", "--oneliner", "show", "node", ",".join(nodes)).splitlines():
        facts = dict(re.findall(r"\b(NodeName|State|SlurmdStartTime)=(\S+)", line)[::-1])
        restarted = False
        with suppress(ValueError):
            restarted = (
                time.mktime(time.strptime(facts.get("SlurmdStartTime", ""), "%Y-%m-%dT%H:%M:%S"))
                > since
            )
        if restarted or re.search("DOWN|FAIL|NOT_RESPONDING", facts.get("State", "")):
            failed.append(facts["NodeName"])
    return failed


def avoidable(
    resources: Resources, bad: Sequence[str], nodes: list[Node], unusable: set[str]
) -> list[str]:
    """As many of `bad` as leave room for the same job on working nodes. The last ones are given up last."""
    bad = [name for name in dict.fromkeys(bad) if name not in expand_names(resources.nodelist)]
    layout = choose_layout(resources, nodes)
    for start in range(len(bad)):
        with suppress(UsageError):
            if choose_layout(resources.without_nodes([*bad[start:], *unusable]), nodes) == layout:
                return bad[start:]
    return []
