"""How a model is spread over ranks, and whether that can work, for the launcher and the planner."""

import functools
import heapq
import math
from dataclasses import dataclass
from typing import Literal

from ..experiment.schema import Positive
from ..text import count

Recompute = Literal["none", "selective", "full"]
DECLARED_BY = {"tp": "tensor", "pp": "after", "cp": "attention", "ep": "experts"}
"""The field of a solver's `Parallelism` that each degree needs."""
DEGREES = tuple(DECLARED_BY)


@dataclass
class Parallel:
    """The config's `parallel` section: degrees of tensor, pipeline, context and expert parallelism.

    The methods that end in `problems`, and `must_divide`, return a message for each fault.
    """

    tp: Positive = 1
    pp: Positive = 1
    cp: Positive = 1
    ep: Positive = 1
    """It takes no ranks of its own: this many data-parallel ranks share the experts out."""
    interleave: Positive = 1
    """Stages on each rank of a pipeline. 1 is the 1F1B schedule."""
    micro_batch: Positive | None = None
    recompute: Recompute = "none"

    @property
    def replica_ranks(self) -> int:
        """How many ranks work on the same samples."""
        return self.tp * self.pp * self.cp

    @property
    def is_split(self) -> bool:
        """Whether any degree is above 1."""
        return self.replica_ranks * self.ep > 1

    def product(self, *names: str) -> str:
        """The named degrees in words, such as `parallel.tp=2 x parallel.cp=4 = 8`."""
        factors = {name: getattr(self, name) for name in names if getattr(self, name) > 1}
        total = f" = {math.prod(factors.values())}" if len(factors) > 1 else ""
        return " x ".join(f"parallel.{name}={factor}" for name, factor in factors.items()) + total

    def rank_problems(self, ranks: int) -> list[str]:
        problems, least = [], self.replica_ranks * self.ep
        if self.interleave > 1 and self.pp == 1:
            problems.append(
                f"parallel.interleave={self.interleave} needs a pipeline. "
                "Raise parallel.pp, or set it to 1."
            )
        if ranks % least:
            problems.append(
                f"The layout takes a multiple of {self.product(*DEGREES)} ranks, and this run has "
                f"{ranks}. Ask for {math.ceil(ranks / least) * least}, with --gpus or "
                "--nproc-per-node, or change the layout."
            )
        return problems

    def schedule_problems(self, micro_batches: int) -> list[str]:
        rounds = max(1, micro_batches // self.pp)
        if self.interleave == 1 or self.pp == 1 or micro_batches % rounds == 0:
            return []
        return [
            f"An interleaved pipeline of parallel.pp={self.pp} runs {micro_batches} micro-batches "
            f"in {rounds} rounds, which can't be equal. Change the batch or "
            f"parallel.micro_batch to give a multiple of {self.pp}."
        ]

    def layer_problems(self, layers: int, name: str) -> list[str]:
        if layers >= self.pp * self.interleave or self.pp == 1:
            return []
        return [
            f"{self.product('pp', 'interleave')} stages need a layer each, and {name} has "
            f"{count(layers, 'layer')}. Use fewer stages."
        ]

    def must_divide(self, amount: int, name: str, *degrees: str) -> list[str]:
        if amount % math.prod(getattr(self, degree) for degree in degrees) == 0:
            return []
        return [f"{name}={amount} doesn't divide by {self.product(*degrees)}. Change one of them."]


@functools.lru_cache(maxsize=1024)
def stage_layers(layers: int, pp: int, interleave: int, head: float) -> tuple[int, ...]:
    """How many layers each stage of a pipeline gets, so that the ranks have equal work.

    Stage n is on rank n % pp, and the last stage also has a head that weighs as much as `head`
    layers. The first rank, which holds the most activations, is filled last.
    """
    stages = [1] * (pp * interleave)
    loads = [(interleave + (head if rank == pp - 1 else 0), rank == 0, rank) for rank in range(pp)]
    heapq.heapify(loads)
    for _ in range(layers - len(stages)):
        load, is_first, rank = loads[0]
        stages[min(range(rank, len(stages), pp), key=stages.__getitem__)] += 1
        heapq.heapreplace(loads, (load + 1, is_first, rank))
    return tuple(stages)
