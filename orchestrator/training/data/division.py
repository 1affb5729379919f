"""Whether a stream shards itself among ranks and workers, told from each lane's first samples.

A lane's `head` is the list of the fingerprints of those samples.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from .lanes import SEEDED_ALIKE

_BEYOND_CHANCE = 8
"""So many distinct samples in common are no coincidence."""


@dataclass
class StreamLayout:
    """Which ranks read a stream, and with how many workers. Checkpoints hold these fields."""

    ranks: int
    readers: list[int]
    """The ranks whose samples no earlier rank has."""
    workers: int
    is_repeatable: bool = False
    """Whether all ranks get the same samples in the same order."""


def start_alike(heads: Sequence[list[int]]) -> bool:
    """Whether all lanes begin with the same samples, and those vary enough to rule out chance."""
    starts = [head[:SEEDED_ALIKE] for head in heads]
    return all(start == starts[0] for start in starts) and len(set(starts[0])) >= _BEYOND_CHANCE


def _are_copies(first: list[int], second: list[int]) -> bool:
    """Whether two lanes read the same samples, in whatever order.

    Data with duplicates shows them between shards too, but no more often than within a shard.
    """
    if not (first and second):
        return False
    if first == second or start_alike([first, second]):
        return True
    shared = len(set(first) & set(second))
    repeated = len(first) - len(set(first)) + len(second) - len(set(second))
    return shared >= min(_BEYOND_CHANCE, max(len(first), len(second))) + 4 * repeated


def distinct_lanes(heads: Sequence[list[int]]) -> list[int]:
    """The indices of the lanes that are no copy of an earlier one."""
    distinct: list[int] = []
    for lane, head in enumerate(heads):
        if not any(_are_copies(heads[earlier], head) for earlier in distinct):
            distinct.append(lane)
    return distinct
