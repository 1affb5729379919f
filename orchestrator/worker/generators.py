"""Keeping the random generators of a slot's forks as they would be in new processes."""

import pickle
import random
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from . import patches

_STATE_OF: dict[str, Callable[[Any], object]] = {
    "numpy.random": lambda module: pickle.dumps(module.get_state()),
    "torch": lambda module: module.get_rng_state().tolist(),
}
"""The libraries that have a global generator. From Python's own, rich draws as it is imported."""


class Generators:
    """What the libraries that a slot imports have done with random generators."""

    def __init__(self) -> None:
        self._first_states: dict[str, object] = {}
        self._unseeded: dict[int, random.Random] = {}
        self._was_seed_chosen = False

    def watch(self, stack: ExitStack) -> None:
        """Take note until the stack closes."""
        patches.wrap_method(stack, random.Random, "seed", self._note_seed)
        patches.wrap_method(stack, random, "seed", self._note_choice_of_seed)
        patches.when_imported(stack, "numpy.random", partial(self._watch_numpy, stack))
        for name in _STATE_OF:
            patches.when_imported(stack, name, partial(self._note_first_state, name))

    def _note_first_state(self, name: str) -> None:
        self._first_states[name] = _STATE_OF[name](sys.modules[name])

    def _note_seed(
        self, seed: Any, generator: random.Random, a: Any = None, **options: Any
    ) -> None:
        seed(generator, a, **options)
        self._unseeded.pop(id(generator), None)
        if a is None:
            self._unseeded[id(generator)] = generator

    def _watch_numpy(self, stack: ExitStack) -> None:
        """Note calls such as `default_rng()`, whose generator a fork has no way to find."""
        module = sys.modules["numpy.random.bit_generator"]
        patches.wrap_method(stack, module, "randbits", self._note_choice_of_seed)

    def _note_choice_of_seed(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._was_seed_chosen = True
        return function(*args, **kwargs)

    def can_be_reseeded(self) -> bool:
        """Whether `reseed` would undo no library's seed, and would miss no generator."""
        return not self._was_seed_chosen and all(
            _STATE_OF[name](sys.modules[name]) == state
            for name, state in self._first_states.items()
        )

    def reseed(self) -> None:
        """In a fork: give new seeds to the generators that a new process would draw them for.

        Python does that for its global one.
        """
        for generator in self._unseeded.values():
            generator.seed()
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        if torch := sys.modules.get("torch"):
            torch.default_generator.seed()
