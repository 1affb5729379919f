"""Random numbers that follow from where a run is, so that resuming doesn't change them."""

import hashlib
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch

_NEED_TRUE_ENTROPY = ("importlib._bootstrap", "_frozen_importlib", "tempfile")
"""Temporary files, and libraries as they are imported, draw names that must be unique."""


def derive(*parts: object) -> int:
    """A 64-bit seed that depends only on `parts`, such as a run's seed, a purpose and a step."""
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
def preserved_rng(device: torch.device | None = None) -> Iterator[None]:
    """Leave the global generators as they were, with that of `device` if it is a GPU."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = [device] if device is not None and device.type == "cuda" else []
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def global_states() -> tuple[Any, ...]:
    """The states of the CPU's global generators, in a form that `==` can compare."""
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), numpy[2:], torch.get_rng_state().numpy().tobytes()


def is_generator(value: Any) -> bool:
    """Whether this is a random generator of Python, NumPy or torch that can be seeded."""
    classes = torch.Generator, random.Random, np.random.RandomState, np.random.Generator
    return isinstance(value, classes) and not isinstance(value, random.SystemRandom)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator | np.random.RandomState):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.bit_generator.state


def load_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator | np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.bit_generator.state = state


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)


def states_of(generators: Sequence[Any]) -> list[Any]:
    return [generator_state(generator) for generator in generators]


def load_states(generators: Sequence[Any], states: Sequence[Any]) -> None:
    """Load a state into each generator, unless their numbers differ, as after a change of code."""
    if len(generators) == len(states):
        for generator, state in zip(generators, states, strict=True):
            load_generator_state(generator, state)


@contextmanager
def preserved_generators(generators: Sequence[Any]) -> Iterator[None]:
    """Leave these generators as they were."""
    states = states_of(generators)
    try:
        yield
    finally:
        load_states(generators, states)


class SeededEntropy:
    """Has `random.Random()` and `np.random.default_rng()` seed themselves from `seed_all`'s seed.

    They would ask the system, so that no two ranks, and no resumed run, would shuffle alike.
    """

    def __enter__(self) -> None:
        self._frame = sys._getframe(1)
        self._draws = 0
        self._seed = random.Random.seed
        self._randbits = np.random.bit_generator.randbits  # type: ignore[attr-defined]

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            self._seed(generator, self._draw(128) if a is None else a, version)

        random.Random.seed, np.random.bit_generator.randbits = seed, self._draw  # type: ignore

    def __exit__(self, *error: object) -> None:
        random.Random.seed, np.random.bit_generator.randbits = self._seed, self._randbits  # type: ignore

    def _is_called_from_inside(self) -> bool:
        """Whether the caller runs under the `with`, on its thread, and can do with a fixed seed."""
        frame: FrameType | None = sys._getframe()
        while frame and frame is not self._frame:
            if frame.f_globals.get("__name__") in _NEED_TRUE_ENTROPY:
                return False
            frame = frame.f_back
        return frame is not None

    def _draw(self, bits: int) -> int:
        if not self._is_called_from_inside():
            return self._randbits(bits)
        self._draws += 1
        return derive(torch.initial_seed(), self._draws)


def shuffled(positions: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Where a seeded permutation of `range(size)` sends each position, without building it.

    A Feistel network permutes a power of four, so it is applied until each value is in range.
    """
    half = np.uint64(max(3, ((size - 1).bit_length() + 1) // 2))
    mask = np.uint64((1 << int(half)) - 1)
    keys = [np.uint64(derive(seed, number)) for number in range(6)]
    values = positions.astype(np.uint64)
    outside = np.ones(len(positions), dtype=bool)
    while outside.any():
        left, right = values[outside] >> half, values[outside] & mask
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> (np.uint64(64) - half))
        values[outside] = (left << half) | right
        outside = values >= size
    return values.astype(np.int64)
