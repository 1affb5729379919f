"""Reading a recipe from its Python file, which is parsed because importing it would import torch.

The rule: only the recipe's own file is read, so its class either derives there from `Solver`, a
built-in recipe or one of the project's solvers, or says in ORCH_RECIPE which defaults it takes.
"""

import ast
import importlib.machinery
import sys
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..config.layout import DECLARED_BY
from ..errors import UsageError, did_you_mean
from ..experiment import schema
from ..text import shorten, some
from .recipe import BUILT_IN, Recipe, built_in_at

DECLARATION = "ORCH_RECIPE"
MAX_SOURCE_BYTES = 2 << 20
_SOLVER_PATHS = ("orchestrator.Solver", "orchestrator.training.solver.Solver")


@dataclass
class _DeclarationSchema:
    """The keys of ORCH_RECIPE, which docs/recipes.md explains."""

    solver: str | None = None
    defaults: str | None = None
    overrides: list[str] = field(default_factory=list)
    distributed: bool = True
    check: str | None = None
    configs: str | None = None
    description: str = ""


def _find_top_level(name: str, folders: list[str]) -> importlib.machinery.ModuleSpec | None:
    """Find a module or a regular package in `folders`, or else as an editable install."""
    importlib.invalidate_caches()
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec and spec.origin:
        return spec
    specs = (
        finder.find_spec(name, None) for finder in sys.meta_path if hasattr(finder, "find_spec")
    )
    return next((spec for spec in specs if spec and spec.origin), None)


def locate(module: str, root: Path) -> Path | None:
    """Return the file that a job of the project at `root` would import, and import nothing."""
    top, *inner = parts = module.split(".")
    if not all(part.isidentifier() for part in parts):
        return None
    search_path = [str(root), str(root / "src"), *sys.path]
    spec = _find_top_level(top, search_path)
    if spec and not inner:
        return Path(str(spec.origin)) if str(spec.origin).endswith(".py") else None
    namespace_folders = [str(Path(folder, top)) for folder in search_path]
    package_folders = spec.submodule_search_locations if spec else namespace_folders
    for folder in package_folders or []:
        stem = Path(folder, *inner)
        for file in (stem / "__init__.py", stem.with_suffix(".py")):
            if file.is_file():
                return file
    return None


def _parse(file: Path) -> ast.Module:
    size = file.stat().st_size
    if size > MAX_SOURCE_BYTES:
        raise UsageError(
            f"{file} has {size:,} bytes; a recipe may have {MAX_SOURCE_BYTES:,}. Split it."
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(file.read_bytes(), file)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line = getattr(error, "lineno", None)
        where = f"{file}, line {line}" if line else file
        raise UsageError(f"{where} is not valid Python: {getattr(error, 'msg', error)}.") from None


def _degrees_left_out(method: ast.FunctionDef) -> tuple[str, ...]:
    """Return the kinds of parallelism for which no `return Parallelism(...)` has the keyword.

    A method that builds its result in any other way gives none, and the job checks it as it starts.
    """
    keywords: set[str | None] = set()
    for call in (node.value for node in ast.walk(method) if isinstance(node, ast.Return)):
        if not (isinstance(call, ast.Call) and ast.unparse(call.func).endswith("Parallelism")):
            return ()
        # Only `initialize` and `blocks`, which every kind needs, may come without a keyword.
        if len(call.args) > 2 or any(isinstance(argument, ast.Starred) for argument in call.args):
            return ()
        keywords |= {keyword.arg for keyword in call.keywords}
    if not keywords or None in keywords:  # None stands for `**`.
        return ()
    return tuple(degree for degree, keyword in DECLARED_BY.items() if keyword not in keywords)


def _inherit(base: Recipe, node: ast.ClassDef) -> Recipe:
    """Return what a class keeps of its base's recipe, given the methods that it defines."""
    methods = {part.name: part for part in node.body if isinstance(part, ast.FunctionDef)}
    if methods.keys() & {"build_model", "build_datasets"}:
        base = replace(base, check=None)  # It is about the base's model and data.
    if "declare_parallelism" in methods:
        undeclared = _degrees_left_out(methods["declare_parallelism"])
        return replace(base, splits=True, undeclared=undeclared)
    assigned = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
    if node.decorator_list or "declare_parallelism" in assigned:
        return replace(base, splits=None, undeclared=())
    if "build_model" in methods:
        return replace(base, splits=False, undeclared=())
    return base if len(node.bases) == 1 else replace(base, splits=None, undeclared=())


class RecipeFile:
    """A parsed Python file, with its solver classes and its ORCH_RECIPE.

    Args:
        module: The name under which a job imports it.
        path: Where it is.
        project_solvers: The dotted paths of the classes in the project's `solver` group.
    """

    def __init__(self, module: str, path: Path, project_solvers: Collection[str] = ()) -> None:
        self.module = module
        self.path = path
        self.tree = _parse(path)
        self._project_solvers = project_solvers
        self._classes = {
            node.name: node for node in self.tree.body if isinstance(node, ast.ClassDef)
        }

    def absolute_module(self, node: ast.ImportFrom) -> str:
        """Return the full name of the module that a `from` statement imports from."""
        parts = self.module.split(".")
        if self.path.name == "__init__.py":
            parts.append("__init__")
        package = parts[: -node.level] if node.level else []
        return ".".join([*package, node.module] if node.module else package)

    @cached_property
    def _imports(self) -> dict[str, str]:
        """The dotted path behind each name that an import binds."""
        paths: dict[str, str] = {}
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                paths |= {alias.asname: alias.name for alias in node.names if alias.asname}
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    paths[alias.asname or alias.name] = f"{self.absolute_module(node)}.{alias.name}"
        return paths

    @cached_property
    def declaration(self) -> dict[str, Any] | None:
        """The file's ORCH_RECIPE, checked, or None if it has none."""
        for node in reversed(self.tree.body):
            if not isinstance(node, ast.Assign | ast.AnnAssign) or node.value is None:
                continue
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if ast.unparse(target) != DECLARATION:
                continue
            where = f"{self.path}, line {node.lineno}: {DECLARATION}"
            try:
                declaration = ast.literal_eval(node.value)
            except (ValueError, TypeError):
                raise UsageError(
                    f"{where} is read without running the file, so it must be a plain dict, "
                    "with names in quotes."
                ) from None
            schema.load(_DeclarationSchema, declaration, f"{where}.", closed=True)
            return declaration
        return None

    def _declaration_of(self, name: str) -> dict[str, Any] | None:
        """Return the file's ORCH_RECIPE, unless it names another class."""
        if self.declaration and self.declaration.get("solver") not in (None, name):
            return None
        return self.declaration

    def _imported_recipe(self, expression: str) -> Recipe | None:
        """Return the recipe of an imported class, if the rule knows it by its dotted path."""
        first, dot, rest = expression.partition(".")
        path = self._imports.get(first, first) + dot + rest
        if path in _SOLVER_PATHS:
            return Recipe("", splits=False)
        return built_in_at(path) or (Recipe("") if path in self._project_solvers else None)

    def _recipe_over(self, base: Recipe, name: str) -> Recipe:
        """Return a class's recipe: its base's, less what its methods undo, with ORCH_RECIPE."""
        node = self._classes.get(name)
        recipe = _inherit(base, node) if node else base
        declared = self._declaration_of(name) or {}
        if declared.get("defaults", recipe.option) != recipe.option:
            start = BUILT_IN.get(declared["defaults"], Recipe("", option=declared["defaults"]))
            recipe = replace(recipe, option=start.option, check=start.check, folders=start.folders)
        if declared.get("configs"):
            folder = self.path.parent / declared["configs"]
            recipe = replace(recipe, folders=(folder, *recipe.folders))
        docstring = (node and ast.get_docstring(node)) or ast.get_docstring(self.tree) or ""
        return replace(
            recipe,
            name=name,
            solver=f"{self.module}.{name}",
            file=self.path,
            overrides=tuple(dict.fromkeys([*recipe.overrides, *declared.get("overrides", ())])),
            distributed=declared.get("distributed", recipe.distributed),
            check=declared.get("check", recipe.check),
            description=(declared.get("description") or docstring).partition("\n")[0],
            is_declared=self._declaration_of(name) is not None,
            is_option=False,
        )

    @cached_property
    def _solvers(self) -> dict[str, Recipe]:
        """The recipe of each class that the file itself shows to be a solver."""
        solvers: dict[str, Recipe] = {}
        declared = self.declaration or {}
        for name, node in self._classes.items():
            bases = map(ast.unparse, node.bases)
            recipes = (solvers.get(base) or self._imported_recipe(base) for base in bases)
            base_recipe = next(filter(None, recipes), None)
            is_declared = declared.get("solver") == name and "defaults" in declared
            if base_recipe or is_declared or f"{self.module}.{name}" in self._project_solvers:
                solvers[name] = self._recipe_over(base_recipe or Recipe(""), name)
        return solvers

    def has(self, name: str) -> bool:
        """Whether the file may bind this name, by a class, an import or an assignment."""
        if name in self._classes or name in self._imports or "*" in self._imports:
            return True
        names = (node for node in ast.walk(self.tree) if isinstance(node, ast.Name))
        return any(node.id == name and isinstance(node.ctx, ast.Store) for node in names)

    def recipe(self, name: str) -> Recipe:
        """Return what the file shows of a class's recipe, which is little for an unknown base."""
        if name in self._solvers:
            return self._solvers[name]
        return self._recipe_over(self._imported_recipe(name) or Recipe(""), name)

    def _only_solver(self) -> str:
        """Return the name of the one solver from which no other in the file derives."""
        names = list(self._solvers) or [name for name, node in self._classes.items() if node.bases]
        bases = {ast.unparse(base) for name in names for base in self._classes[name].bases}
        leaves = [name for name in names if name not in bases] or names
        if len(leaves) == 1:
            return leaves[0]
        if not leaves:
            problem = "defines no subclass of orchestrator.Solver"
        elif self._solvers:
            problem = f"has several solvers: {some(leaves)}"
        else:
            problem = f"doesn't show which of its classes is the solver: {some(leaves)}"
        example = leaves[-1] if leaves else "MySolver"
        raise UsageError(
            f"{self.path} {problem}. "
            f'Name the class in it: {DECLARATION} = {{"solver": "{example}"}}'
        )

    def recipe_to_run(self, name: str | None = None) -> Recipe:
        """Return the recipe of the class `name`, else of the declared one, else of the only solver.

        Raises:
            UsageError: If the file doesn't show the class, or which defaults it starts from.
        """
        name = name or (self.declaration or {}).get("solver") or self._only_solver()
        if not self.has(name):
            hint = did_you_mean(name, self._classes) or f" It has: {some(self._classes) or 'none'}."
            raise UsageError(f"{self.path} has no class {shorten(name)!r}.{hint}")
        is_known = name in self._solvers or self._imported_recipe(name)
        if not is_known and "defaults" not in (self._declaration_of(name) or {}):
            raise UsageError(
                f"{self.path} doesn't show which recipe {name} starts from, and orch reads no "
                "other file. Say so in it, with None for the project's defaults or a name such as "
                f'"sft": {DECLARATION} = {{"solver": "{name}", "defaults": None}}'
            )
        return self.recipe(name)


def recipe_of(target: str, root: Path) -> Recipe | None:
    """Return what is known of the recipe whose class is this `solver._target_`.

    A file that is missing or can't be parsed gives None, and is left for its import to report.
    """
    if recipe := built_in_at(target):
        return recipe
    module, _, name = target.rpartition(":" if ":" in target else ".")
    path = locate(module, root)
    if path is None:
        return None
    try:
        file = RecipeFile(module, path)
    except (UsageError, OSError):
        return None
    return file.recipe(name) if file.has(name) else None
