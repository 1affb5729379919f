"""The datasets of a solver by name, and the stage that each is for."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ...errors import UsageError
from ..randomness import SeededEntropy, derive, preserved_rng, seed_all

if TYPE_CHECKING:
    from ..solver import Solver

NAMES = {
    "train": ("train",),
    "valid": ("valid", "val", "validation", "dev"),
    "evaluate": ("evaluate", "test"),
}
"""The names under which a stage finds its data, in the order that it tries them."""


def stage_of(split: str) -> str:
    """The stage that reads a split of this name, or else the name itself."""
    return next((stage for stage, names in NAMES.items() if split in names), split)


class Splits(dict[str, Any]):
    """What `build_datasets` returned. `used` has the names that were read with `splits[name]`."""

    def __init__(self, datasets: Mapping[str, Any]) -> None:
        super().__init__(datasets)
        self.used: set[str] = set()

    def name_for(self, split: str) -> str | None:
        """The name under which the solver has a split, such as "test" for "evaluate"."""
        return next((name for name in NAMES.get(split, [split]) if name in self), None)

    def __getitem__(self, split: str) -> Any:
        name = self.name_for(split) or split
        dataset = super().__getitem__(name)
        self.used.add(name)
        return dataset

    def default_for(self, stage: str) -> str | None:
        """The split that a stage reads unless the solver overrides the stage."""
        return self.name_for(stage) or (self.name_for("valid") if stage == "evaluate" else None)


def build_splits(solver: "Solver") -> Splits:
    """The datasets that plugins supply, and the solver's own for the rest. All are seeded."""
    needed = solver.needed_splits
    with preserved_rng(solver.device), SeededEntropy():
        seed_all(derive(solver.settings.seed, "supplied datasets"))
        supplied = solver.orch_plugins.supply_datasets(solver)
        seed_all(derive(solver.settings.seed, "datasets"))
        replaces_all = "train" in supplied and needed != {"evaluate"}
        has_all_needed = needed and needed <= supplied.keys()
        built = {} if replaces_all or has_all_needed else solver.build_datasets()
    if not isinstance(built, Mapping):
        raise UsageError(
            f"build_datasets() returned a {type(built).__name__}. "
            "Return {'train': ..., 'valid': ...}."
        )
    datasets = {name: built[name] for name in built if stage_of(name) not in supplied} | supplied
    return Splits({name: dataset for name, dataset in datasets.items() if dataset is not None})
