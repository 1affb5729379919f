"""Random numbers as a function of where the run is, so that a resumed run draws what an unbroken one would."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(*parts: object) -> int:
    """A 64-bit seed for this purpose and place."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seed Python, NumPy and torch, and the generator of `device` if it is a GPU."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed % 2**64)
    if device is not None and device.type == "cuda":
        with torch.cuda.device(device):  # In a notebook, another GPU may be the current one.
            torch.cuda.manual_seed(seed % 2**64)


@contextmanager
def preserved(device: torch.device | None = None) -> Iterator[None]:
    """Leave the global generators as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device is not None and device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def shuffled(positions: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Where a seeded permutation of range(size) sends each position, without building it: a Feistel network."""
    half = np.uint64(max(3, ((size - 1).bit_length() + 1) // 2))
    mask = np.uint64((1 << int(half)) - 1)
    keys = [np.uint64(derive(seed, round)) for round in range(6)]
    values, outside = positions.astype(np.uint64), np.ones(len(positions), dtype=bool)
    while outside.any():  # The network permutes a power of four, so walk on until the value is back in range.
        left, right = values[outside] >> half, values[outside] & mask
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> (np.uint64(64) - half))
        values[outside] = (left << half) | right
        outside = values >= size
    return values.astype(np.int64)
