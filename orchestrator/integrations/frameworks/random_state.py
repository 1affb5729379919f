"""The states of the random generators, in types that torch loads with `weights_only`."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

RandomState = dict[str, Any]


def get_random_state(generators: Sequence[torch.Generator] = ()) -> RandomState:
    """Return the states of the global generators, and of these."""
    numpy: Any = np.random.get_state()
    has_gpus = torch.cuda.is_initialized()
    return {
        "python": random.getstate(),
        "numpy": (numpy[0], numpy[1].tolist(), *numpy[2:]),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if has_gpus else [],
        "own": [generator.get_state() for generator in generators],
    }


def set_random_state(state: RandomState, generators: Sequence[torch.Generator] = ()) -> None:
    """Put the generators back as `get_random_state` found them."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
    for generator, own_state in zip(generators, state["own"], strict=False):
        generator.set_state(own_state)
