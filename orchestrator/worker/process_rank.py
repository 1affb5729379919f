"""Which rank a process of the user's is, whoever has started it. It imports next to nothing."""

import os
import sys
from collections.abc import Iterator
from typing import NamedTuple


class ProcessRank(NamedTuple):
    rank: int
    ranks: int


def _number(variable: str, default: int) -> int:
    """Launchers also write -1, or nothing, for "none"."""
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else default


def _exported(rank_variable: str, ranks_variable: str) -> ProcessRank:
    if rank_variable not in os.environ:
        return ProcessRank(0, 1)
    return ProcessRank(_number(rank_variable, 0), _number(ranks_variable, 1))


def launched_ranks() -> int:
    """Return how many ranks orch, or a launcher such as torchrun, has started."""
    return _exported("RANK", "WORLD_SIZE").ranks


def _by_each_launcher() -> Iterator[ProcessRank]:
    yield _exported("RANK", "WORLD_SIZE")
    if "LOCAL_RANK" in os.environ:  # Lightning gives the ranks that it starts no RANK.
        before = _number("NODE_RANK", 0) * _number("NPROC_PER_NODE", 1)
        yield ProcessRank(before + _number("LOCAL_RANK", 0), _number("WORLD_SIZE", 1))
    yield _exported("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    yield _exported("PMI_RANK", "PMI_SIZE")
    yield _exported("NODE_RANK", "NNODES")


def process_rank() -> ProcessRank:
    """Return the rank by torch's count, or else by the first launcher that has started several."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return ProcessRank(distributed.get_rank(), distributed.get_world_size())
    alone = ProcessRank(0, 1)
    return next((found for found in _by_each_launcher() if found != alone), alone)
