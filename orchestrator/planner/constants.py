"""The numbers that no data sheet gives. `scripts/planner_accuracy.py --fit` finds them from published runs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Speeds:
    matmul: float = 0.95
    """The share of a GPU's sustained rate that matrix products get in training."""
    attention: float = 0.6
    """The share that attention gets."""
    passes: float = 3.0
    """How often elementwise kernels move each byte of the activations, forward and backward together."""
    host_seconds: float = 0.003
    """What the host takes to launch a layer's kernels, forward and backward. The GPU can't be faster."""
    inside: float = 0.7
    """The share of the links inside a node that a collective gets."""
    between: float = 0.4
    """The share of those between nodes."""
    hop_seconds: float = 2e-5
    """For each node that a collective passes."""
    exposed: float = 0.3
    """The share of overlapped communication that still delays the computation."""


@dataclass(frozen=True)
class Sizes:
    slack: float = 1.0
    """Memory for activations, as a multiple of what the backward pass needs: unfused kernels and fragmentation."""
    logit_bytes: float = 14.0
    """At the loss's peak, for each logit: itself, its softmax and their gradients."""
    overhead_gb: float = 1.0
    """Workspaces and communication buffers."""


SPEEDS, SIZES = Speeds(), Sizes()
