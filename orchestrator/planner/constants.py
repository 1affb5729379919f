"""The numbers that no data sheet gives. `scripts/planner_accuracy.py --fit` finds them from published runs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Speeds:
    matmul: float = 0.9
    """The share of a GPU's sustained rate that matrix products get in training."""
    attention: float = 0.41
    """The share that flash attention gets."""
    passes: float = 8.5
    """How often elementwise kernels move each byte of the activations, forward and backward together."""
    host_seconds: float = 0.0034
    """What the host takes to launch a layer's kernels, forward and backward. The GPU can't be faster."""
    hop_seconds: float = 8e-6
    """For each step of a collective that leaves its node."""
    exposed: float = 0.64
    """The share of overlapped communication that still delays the computation."""


@dataclass(frozen=True)
class Sizes:
    activation_cache: float = 0.35
    """What torch's allocator holds on to, as a share of the activations and logits. It gives that up if it must."""
    gradient_cache: float = 0.18
    """The same, for the model's state."""
    overhead_gb: float = 0.5
    """Workspaces and communication buffers."""


SPEEDS, SIZES = Speeds(), Sizes()

ROOMY, CROWDED_SLOWDOWN = 0.85, 0.08
"""A step takes up to this much longer as memory fills from this share to all. These two are chosen, not fitted: in the
published sweep most such layouts crashed or were several times slower, and in other sources they ran at full speed."""
