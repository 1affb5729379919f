"""The datasets of a solver by name, and the stage that each is for."""

from collections.abc import Mapping
from typing import Any

NAMES = {
    "train": ("train",),
    "valid": ("valid", "val", "validation", "dev"),
    "evaluate": ("evaluate", "test"),
}
"""The names under which a stage finds its data, in the order that it tries them."""


def stage_of(split: str) -> str:
    return next((stage for stage, names in NAMES.items() if split in names), split)


class Splits(dict[str, Any]):
    """What `build_datasets` returned. It notes which splits are asked for."""

    def __init__(self, datasets: Mapping[str, Any]) -> None:
        super().__init__(datasets)
        self.used: set[str] = set()

    def name_for(self, split: str) -> str | None:
        """The name that a split has here: a solver with "test" has it for "evaluate"."""
        return next((name for name in NAMES.get(split, [split]) if name in self), None)

    def __getitem__(self, split: str) -> Any:
        name = self.name_for(split) or split
        dataset = super().__getitem__(name)
        self.used.add(name)
        return dataset

    def default_for(self, stage: str) -> str | None:
        """The split that a stage reads unless the solver overrides it."""
        return self.name_for(stage) or (self.name_for("valid") if stage == "evaluate" else None)
