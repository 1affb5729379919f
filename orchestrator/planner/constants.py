"""The numbers that no data sheet gives. `scripts/planner_accuracy.py --fit` finds them from published runs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Speeds:
    matmul: float = 0.9
    """The share of a GPU's sustained rate that matrix products get in training."""
    attention: float = 0.37
    """The share that flash attention gets."""
    passes: float = 5.6
    """How often elementwise kernels move each byte of the activations, forward and backward together."""


@dataclass(frozen=True)
class Sizes:
    activation_cache: float = 0.27
    """What torch's allocator holds on to, as a share of the activations and logits. It gives that up if it must."""
    gradient_cache: float = 0.52
    """The same, for the model's state."""
    overhead_gb: float = 0.39
    """Workspaces and communication buffers."""


SPEEDS, SIZES = Speeds(), Sizes()

# The rest are round numbers that were chosen with the published sweep of layouts in view, and not fitted.
HOP_SECONDS = 1e-5
"""For each step of a collective that leaves its node."""
HOST_SECONDS = 0.0035
"""What the host takes to launch a layer's kernels, forward and backward. The GPU can't be faster."""
LAUNCH_SECONDS = 5e-5
"""What the host takes to start a collective."""
EXPOSED = 0.4
"""The share of overlapped communication that still delays the computation."""
ROOMY, CROWDED_SLOWDOWN = 0.85, 0.05
"""A step takes up to this much longer as memory fills from this share to all. In the sweep most such layouts crashed
or were several times slower, and in other sources they ran at full speed."""
