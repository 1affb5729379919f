"""Importing a `@hydra_main` module composes its defaults and lists its groups. This makes that quick and careful."""

from collections.abc import Iterator
from contextlib import contextmanager

from .hydra_files import careful_reading, config_groups


@contextmanager
def quick_dora_start() -> Iterator[None]:
    from hydra._internal.hydra import Hydra

    theirs = Hydra.list_all_config_groups
    Hydra.list_all_config_groups = lambda self, parent="": theirs(self, parent) if parent else config_groups()  # type: ignore[method-assign]
    try:
        with careful_reading():
            yield
    finally:
        Hydra.list_all_config_groups = theirs  # type: ignore[method-assign]
