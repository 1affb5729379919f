"""The constants that no data sheet gives. `scripts/planner_accuracy.py --fit` finds them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Speeds:
    """The fitted constants of a step's time."""

    matmul: float = 0.9
    """The share of a GPU's sustained rate that matrix products get in training."""
    attention: float = 0.37
    """The share that flash attention gets."""
    passes: float = 5.6
    """How often elementwise kernels move each byte of the activations, forward and backward."""


@dataclass(frozen=True)
class Sizes:
    """The fitted constants of peak memory."""

    activation_cache: float = 0.27
    """What torch's allocator caches while it has room, as a share of the activations."""
    gradient_cache: float = 0.52
    """The same, as a share of the gradients."""
    overhead_gb: float = 0.39
    """Workspaces and communication buffers."""


SPEEDS = Speeds()
SIZES = Sizes()

# The rest are not fitted. They are round numbers, chosen with the published sweep in view.
HOP_SECONDS = 1e-5
"""The latency of each step of a collective that leaves its node."""
HOST_SECONDS = 0.0035
"""What the host takes to launch a layer's kernels, forward and backward: a floor on its time."""
LAUNCH_SECONDS = 5e-5
"""What the host takes to start a collective."""
EXPOSED = 0.4
"""The share of overlapped communication that still delays the computation."""
ROOMY = 0.85
"""Up to this share of a GPU's memory, a step runs at full speed."""
CROWDED_SLOWDOWN = 0.05
"""A step takes up to this much longer as the rest of the memory fills.

In the sweep most such layouts crashed or crawled, and in other sources they ran at full speed.
"""
