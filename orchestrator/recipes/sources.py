"""What a recipe's source says about it. The file is parsed and never imported, since that would import torch."""

import ast
import importlib.machinery
import sys
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..config.layout import DECLARED_BY
from ..errors import UsageError, did_you_mean
from ..experiment import schema
from ..text import shorten, some

DECLARATION = "ORCH_RECIPE"
MAX_SOURCE_BYTES = 2 << 20
_MAX_ANCESTORS = 20
_LIBRARIES = frozenset(
    {"orchestrator", "torch", "flashy", "dora", "transformers", *sys.stdlib_module_names}
)


@dataclass(frozen=True)
class Recipe:
    name: str
    solver: str | None = None
    """Its class, with the module."""
    option: str | None = None
    """The option of the `solver` group that gives its defaults. None for the project's default."""
    overrides: tuple[str, ...] = ()
    distributed: bool = True
    check: str | None = None
    description: str = ""
    file: Path | None = None
    folders: tuple[Path, ...] = ()
    """Where its named configs are."""
    source: str = "built-in"
    is_declared: bool = False
    is_option: bool = False
    """Choosing `option` is all that it takes."""
    splits: bool | None = None
    """Whether it declares how its model splits. None if its source doesn't tell."""
    undeclared: tuple[str, ...] = ()
    """The degrees of parallelism that its source shows the declaration to leave out."""

    @property
    def configs(self) -> dict[str, Path]:
        return {
            path.stem: path
            for folder in reversed(self.folders)
            for path in sorted(folder.glob("*.yaml"))
        }

    def record(self) -> dict[str, Any]:
        about = {
            key: getattr(self, key)
            for key in ("name", "distributed", "source", "description", "solver", "file")
        }
        return about | {"configs": list(self.configs)}


def _built_in(name: str, solver: str, file: str, check: str, description: str) -> Recipe:
    folder = Path(__file__).resolve().parent
    check, folders = f"orchestrator.recipes.{check}", (folder / "configs" / name,)
    solver = f"orchestrator.recipes.{name}.{solver}"
    return Recipe(
        name,
        solver,
        name,
        (),
        True,
        check,
        description,
        folder / file,
        folders,
        is_option=True,
        splits=name == "lm",
    )


BUILT_IN = {
    "lm": _built_in(
        "lm", "LMSolver", "lm/solver.py", "lm.checks:check_lm", "Train a byte-level transformer."
    ),
    "sft": _built_in(
        "sft", "SFTSolver", "sft.py", "hf.checks:check_sft", "Fine-tune a Hugging Face model."
    ),
    "dpo": _built_in(
        "dpo",
        "DPOSolver",
        "dpo.py",
        "hf.checks:check_dpo",
        "Tune a Hugging Face model on preferences.",
    ),
}


@dataclass
class _Declaration:
    solver: str | None = None
    defaults: str | None = None
    overrides: list[str] = field(default_factory=list)
    distributed: bool = True
    check: str | None = None
    configs: str | None = None
    description: str = ""


def built_in_at(path: str) -> Recipe | None:
    """The built-in recipe that has this module or class."""
    for name, recipe in BUILT_IN.items():
        modules = (f"orchestrator.recipes.{name}", f"orchestrator.recipes.{name}.solver")
        if (
            path.replace(":", ".").removesuffix(f".{str(recipe.solver).rpartition('.')[2]}")
            in modules
        ):
            return recipe
    return None


def locate(module: str, root: Path) -> Path | None:
    """The source that a job would import for this name."""
    top, *inner = parts = module.split(".")
    if not all(part.isidentifier() for part in parts):
        return None
    importlib.invalidate_caches()
    own = [str(root), str(root / "src")]
    spec = importlib.machinery.PathFinder.find_spec(top, [*own, *sys.path])
    if not (spec and spec.origin):  # An editable install has a finder of its own.
        found = (
            getattr(finder, "find_spec", lambda *_: None)(top, None) for finder in sys.meta_path
        )
        spec = next((one for one in found if one and one.origin), None)
    if spec and not inner:
        return Path(str(spec.origin)) if str(spec.origin).endswith(".py") else None
    folders = (
        (spec.submodule_search_locations or [])
        if spec
        else [Path(one, top) for one in (*own, *sys.path)]
    )
    places = (Path(folder, *inner) for folder in folders)
    files = (
        file
        for place in places
        for file in (place / "__init__.py", place.with_name(f"{place.name}.py"))
    )
    return next((file for file in files if file.is_file()), None)


def _splits(node: ast.ClassDef, inherited: bool | None) -> bool | None:
    names = {getattr(part, "name", None) or getattr(part, "id", None) for part in ast.walk(node)}
    if "declare_parallelism" in names:
        return True
    if (
        "build_model" in {getattr(part, "name", None) for part in node.body}
        and not node.decorator_list
    ):
        return False
    return inherited if len(node.bases) == 1 and not node.decorator_list else None


def _undeclared(node: ast.ClassDef, inherited: tuple[str, ...]) -> tuple[str, ...]:
    method = next(
        (part for part in node.body if getattr(part, "name", None) == "declare_parallelism"), None
    )
    if method is None:
        return inherited
    named: set[str | None] = set()
    for value in (part.value for part in ast.walk(method) if isinstance(part, ast.Return)):
        if not (
            isinstance(value, ast.Call)
            and ast.unparse(value.func).rpartition(".")[2] == "Parallelism"
        ):
            return ()
        if len(value.args) > 2 or any(isinstance(one, ast.Starred) for one in value.args):
            return ()
        named |= {one.arg for one in value.keywords}
    return (
        ()
        if None in named or not named
        else tuple(key for key, one in DECLARED_BY.items() if one not in named)
    )


class Source:
    """One module: its classes, the names that it imports, and its declaration."""

    def __init__(self, module: str, file: Path, root: Path) -> None:
        self.module, self.file, self._root = module, file, root
        if (size := file.stat().st_size) > MAX_SOURCE_BYTES:
            raise UsageError(
                f"{file} has {size:,} bytes; a recipe may have {MAX_SOURCE_BYTES:,}. Split it."
            )
        try:
            with warnings.catch_warnings(action="ignore"):
                self.tree = ast.parse(file.read_bytes(), file)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            line = (
                f", line {error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
            )
            raise UsageError(
                f"{file}{line} is not valid Python: {getattr(error, 'msg', error)}."
            ) from None
        self._classes = {
            node.name: node for node in self.tree.body if isinstance(node, ast.ClassDef)
        }
        self._imports: dict[str, str] = {}
        self._starred: list[str] = []
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                self._imports |= {alias.asname: alias.name for alias in node.names if alias.asname}
            elif isinstance(node, ast.ImportFrom):
                origin = self.origin_of(node)
                self._imports |= {
                    alias.asname or alias.name: f"{origin}.{alias.name}" for alias in node.names
                }
                self._starred += [origin for alias in node.names if alias.name == "*"]

    def origin_of(self, node: ast.ImportFrom) -> str:
        """The absolute name of the module that is imported from."""
        parts = [*self.module.split("."), *["__init__"] * (self.file.name == "__init__.py")]
        return ".".join(
            [*(parts[: -node.level] if node.level else []), *filter(None, [node.module])]
        )

    def declaration(self) -> dict[str, Any] | None:
        for node in reversed(self.tree.body):
            if not isinstance(node, ast.Assign | ast.AnnAssign) or node.value is None:
                continue
            if (
                ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
                == DECLARATION
            ):
                where = f"{self.file}, line {node.lineno}: {DECLARATION}"
                try:
                    given = ast.literal_eval(node.value)
                except (ValueError, TypeError):
                    raise UsageError(
                        f"{where} is read without running the file, so it must be a plain dict, with names in quotes."
                    ) from None
                schema.load(_Declaration, given, f"{where}.", closed=True)
                return given
        return None

    def _imported(self, path: str, depth: int) -> Recipe | None:
        module, _, name = path.rpartition(".")
        if found := built_in_at(path):
            return found
        if module.partition(".")[0] in _LIBRARIES:
            return {
                "Solver": Recipe(name, splits=False),
                "FineTuner": replace(BUILT_IN["sft"], check=None),
            }.get(name)
        file = locate(module, self._root)
        return Source(module, file, self._root).recipe(name, depth + 1) if file else None

    def _parent(self, name: str, base: ast.expr, depth: int) -> Recipe | None:
        first, dot, rest = (written := ast.unparse(base)).partition(".")
        if not dot and (written != name or written not in self._imports):
            return self.recipe(written, depth + 1)
        return self._imported(self._imports.get(first, first) + dot + rest, depth)

    def recipe(self, name: str, depth: int = 0) -> Recipe | None:
        """What a class declares, over what it inherits. None if nothing shows it to be a solver."""
        if depth > _MAX_ANCESTORS:
            return None
        if node := self._classes.get(name):
            found = next(
                filter(None, (self._parent(name, base, depth) for base in node.bases)), None
            )
            # A parent's checks are about the model and the data that the parent would build.
            if found and {getattr(part, "name", None) for part in node.body} & {
                "build_model",
                "build_datasets",
            }:
                found = replace(found, check=None)
            found = found and replace(
                found,
                splits=_splits(node, found.splits),
                undeclared=_undeclared(node, found.undeclared),
            )
        else:
            paths = (
                [self._imports[name]]
                if name in self._imports
                else [f"{one}.{name}" for one in self._starred]
            )
            found = next(filter(None, (self._imported(path, depth) for path in paths)), None)
        given = self.declaration()
        is_declared = given is not None and (given.get("solver") or (node and name)) == name
        if (
            given is not None
            and is_declared
            and (found or given.get("solver") or name.endswith("Solver"))
        ):
            found = self._declared(found or Recipe(name), given)
        own: dict[str, Any] = {
            "solver": f"{self.module}.{name}",
            "file": self.file,
            "description": "",
        }
        return found and replace(found, **own, is_declared=is_declared, is_option=False)

    def _declared(self, found: Recipe, given: dict[str, Any]) -> Recipe:
        if (option := given.get("defaults", found.option)) != found.option:
            base = BUILT_IN.get(option or "", Recipe(""))
            found = replace(found, option=option, check=base.check, folders=base.folders)
        folders = (self.file.parent / given["configs"],) if given.get("configs") else ()
        return replace(
            found,
            overrides=tuple(dict.fromkeys((*found.overrides, *given.get("overrides", ())))),
            folders=(*folders, *found.folders),
            **{key: given[key] for key in ("distributed", "check") if key in given},
        )

    def _only_solver(self) -> str:
        solvers = [name for name in self._classes if self.recipe(name)]
        solvers = solvers or [name for name in self._classes if name.endswith("Solver")]
        parents = {ast.unparse(base) for name in solvers for base in self._classes[name].bases}
        if len(last := [name for name in solvers if name not in parents] or solvers) == 1:
            return last[0]
        has = (
            f"has several solvers: {some(last)}"
            if last
            else "defines no subclass of orchestrator.Solver"
        )
        example = last[0] if last else "MySolver"
        raise UsageError(
            f'{self.file} {has}. Name the class in it: {DECLARATION} = {{"solver": "{example}"}}'
        )

    def main_recipe(self, name: str | None = None) -> Recipe:
        """That of the named class, else of the declared one, else of the module's only solver."""
        given = self.declaration() or {}
        name = name or given.get("solver") or self._only_solver()
        bound = {
            node.id
            for node in ast.walk(self.tree)
            if isinstance(node, ast.Name) and type(node.ctx) is ast.Store
        }
        if name not in {*self._classes, *self._imports, *bound} and not self._starred:
            hint = did_you_mean(name, self._classes) or f" It has: {some(self._classes) or 'none'}."
            raise UsageError(f"{self.file} has no class {shorten(name)!r}.{hint}")
        found = self.recipe(name) or Recipe(name, f"{self.module}.{name}", file=self.file)
        node = self._classes.get(name)
        told = (
            given.get("description")
            or (node and ast.get_docstring(node))
            or ast.get_docstring(self.tree)
            or ""
        )
        return replace(found, description=told.partition("\n")[0])


def recipe_of(target: str, root: Path) -> Recipe | None:
    """The recipe of a `solver._target_`. What keeps the module from being read is left for its import to report."""
    if found := built_in_at(target):
        return found
    module, _, name = target.rpartition(":" if ":" in target else ".")
    file = locate(module, root)
    try:
        return Source(module, file, root).recipe(name) if file else None
    except (UsageError, OSError) as error:
        if DECLARATION in str(error):
            raise
        return None
