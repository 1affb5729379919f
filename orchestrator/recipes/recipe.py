"""What the launcher knows of a recipe, and the table of the built-in ones."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Recipe:
    """A solver class with its defaults, its checks and its named configs."""

    name: str
    solver: str | None = None
    """The dotted path of its class."""
    option: str | None = None
    """The option of the `solver` group that gives its defaults. None for the project's default."""
    overrides: tuple[str, ...] = ()
    distributed: bool = True
    check: str | None = None
    """The function that checks an XP's config before it starts, as `module:function`."""
    description: str = ""
    file: Path | None = None
    folders: tuple[Path, ...] = ()
    """The folders of its named configs. The first one that has a name wins."""
    source: str = "built-in"
    is_declared: bool = False
    """Whether its file has an ORCH_RECIPE that is about this class."""
    is_option: bool = False
    """Whether `solver=OPTION` alone selects it."""
    splits: bool | None = None
    """Whether it has `declare_parallelism`. None if its file doesn't show that."""
    undeclared: tuple[str, ...] = ()
    """The kinds of parallelism, such as "cp", that its `declare_parallelism` leaves out."""

    @property
    def configs(self) -> dict[str, Path]:
        """The files of its named configs, by name."""
        paths = [path for folder in self.folders[::-1] for path in sorted(folder.glob("*.yaml"))]
        return {path.stem: path for path in paths}

    def record(self) -> dict[str, Any]:
        """Return what `orch recipes --json` prints for it."""
        keys = ("name", "distributed", "source", "description", "solver", "file")
        return {key: getattr(self, key) for key in keys} | {"configs": list(self.configs)}


def _built_in(name: str, solver: str, check: str, description: str, splits: bool = False) -> Recipe:
    """Describe the recipe whose class is in `NAME.py` or `NAME/solver.py` of this package."""
    is_package = (_FOLDER / name).is_dir()
    return Recipe(
        name,
        solver=f"{__package__}.{name}.{solver}",
        option=name,
        check=f"{__package__}.{check}",
        description=description,
        file=_FOLDER / name / "solver.py" if is_package else _FOLDER / f"{name}.py",
        folders=(_FOLDER / "configs" / name,),
        is_option=True,
        splits=splits,
    )


# A line here adds a recipe. Its defaults are config/solver/NAME.yaml in the repository's root, and
# its named configs are in configs/NAME beside this file.
_RECIPES = (
    _built_in(
        "lm", "LMSolver", "lm.checks:check_lm", "Train a byte-level transformer.", splits=True
    ),
    _built_in("sft", "SFTSolver", "hf.checks:check_sft", "Fine-tune a Hugging Face model."),
    _built_in(
        "dpo", "DPOSolver", "hf.checks:check_dpo", "Tune a Hugging Face model on preferences."
    ),
)
BUILT_IN = {recipe.name: recipe for recipe in _RECIPES}


def built_in_at(path: str) -> Recipe | None:
    """Return the built-in recipe whose module or class has this dotted path."""
    for name, recipe in BUILT_IN.items():
        class_name = str(recipe.solver).rpartition(".")[2]
        module = path.replace(":", ".").removesuffix(f".{class_name}")
        if module in (f"{__package__}.{name}", f"{__package__}.{name}.solver"):
            return recipe
    return None
