"""Random numbers as a function of where the run is, so that a resumed run draws what an unbroken one would."""

import hashlib
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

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
def preserved_rng(device: torch.device | None = None) -> Iterator[None]:
    """Leave the global generators as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(
            [device] if device is not None and device.type == "cuda" else []
        ):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def global_states() -> tuple[Any, ...]:
    """Equal before and after some code if it drew from none of the global generators of the CPU."""
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), numpy[2:], torch.get_rng_state().numpy().tobytes()


def is_generator(value: Any) -> bool:
    is_seedable = not isinstance(value, random.SystemRandom)
    return is_seedable and isinstance(
        value, torch.Generator | random.Random | np.random.RandomState | np.random.Generator
    )


def generator_state(value: Any) -> Any:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state()
    return value.getstate() if isinstance(value, random.Random) else value.bit_generator.state


def load_generator_state(value: Any, state: Any) -> None:
    if isinstance(value, torch.Generator | np.random.RandomState):
        value.set_state(state)
    elif isinstance(value, random.Random):
        value.setstate(state)
    else:
        value.bit_generator.state = state


def states_of(generators: Sequence[Any]) -> list[Any]:
    return [generator_state(generator) for generator in generators]


def load_states(generators: Sequence[Any], states: Sequence[Any]) -> None:
    """Unless these are of other generators, as after a change of the code."""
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


def reseed(value: Any, seed: int) -> None:
    if isinstance(value, torch.Generator):
        value.manual_seed(seed)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = type(value.bit_generator)(seed).state
    else:
        value.seed(seed % 2**32)


class SeededEntropy:
    """Inside, `random.Random()` and `np.random.default_rng()` take their seeds from the latest `seed_all`.

    They would take them from the system, so that no two ranks, and no resumed run, would shuffle alike.
    """

    def __enter__(self) -> None:
        self._frame, self._draws = sys._getframe(1), 0
        self._seed, self._randbits = random.Random.seed, np.random.bit_generator.randbits  # type: ignore[attr-defined]

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            self._seed(generator, self._draw(128) if a is None else a, version)

        random.Random.seed, np.random.bit_generator.randbits = seed, self._draw  # type: ignore

    def _is_meant(self) -> bool:
        """Not for other threads, temporary files or a library that is being imported: theirs name things for good."""
        frame: FrameType | None = sys._getframe()
        while frame and frame is not self._frame:
            if frame.f_globals.get("__name__") in (
                "importlib._bootstrap",
                "_frozen_importlib",
                "tempfile",
            ):
                return False
            frame = frame.f_back
        return frame is not None

    def _draw(self, bits: int) -> int:
        if not self._is_meant():
            return self._randbits(bits)
        self._draws += 1
        return derive(torch.initial_seed(), self._draws)

    def __exit__(self, *error: object) -> None:
        random.Random.seed, np.random.bit_generator.randbits = self._seed, self._randbits  # type: ignore


def shuffled(positions: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Where a seeded permutation of range(size) sends each position, without building it: a Feistel network."""
    half = np.uint64(max(3, ((size - 1).bit_length() + 1) // 2))
    mask = np.uint64((1 << int(half)) - 1)
    keys = [np.uint64(derive(seed, round)) for round in range(6)]
    values, outside = positions.astype(np.uint64), np.ones(len(positions), dtype=bool)
    while (
        outside.any()
    ):  # The network permutes a power of four, so walk on until the value is back in range.
        left, right = values[outside] >> half, values[outside] & mask
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> (np.uint64(64) - half))
        values[outside] = (left << half) | right
        outside = values >= size
    return values.astype(np.int64)
