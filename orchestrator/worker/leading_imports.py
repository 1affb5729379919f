"""Which libraries a program imports before it does anything else, as its source tells.

Those can be imported ahead of it, in the same order, and it can't notice. Any later one may depend
on a variable that the program sets first, such as HF_HOME.
"""

import ast
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from typing import NamedTuple

from .redirect import PACKAGE_FOLDERS

_NEVER_TRUE = ("TYPE_CHECKING", "typing.TYPE_CHECKING")


class Import(NamedTuple):
    """`import MODULE`, or `from MODULE import NAMES`."""

    module: str
    names: tuple[str, ...] = ()


class _Acts(Exception):
    """The program does something here that its later imports may depend on."""


def _only_defines(statement: ast.stmt, is_first_module: bool) -> bool:
    """Whether a statement at the top of a module does no more than to give something a name."""
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.Expr(ast.Constant()):
            return True
        case ast.Assign([ast.Name()]) | ast.AnnAssign(ast.Name()):
            calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
            return all(ast.unparse(call.func).endswith("getLogger") for call in calls)
        case ast.If(test, orelse=[]):
            is_for_scripts = ast.unparse(test) == "__name__ == '__main__'"
            return ast.unparse(test) in _NEVER_TRUE or (is_for_scripts and not is_first_module)
    return False


def _places(spec: ModuleSpec) -> list[str]:
    return list(spec.submodule_search_locations or [spec.origin or ""])


class _Walk:
    """Follows a program's imports through its own modules, in the order that Python would."""

    def __init__(self, first_module: str, folders: Sequence[str]) -> None:
        self._first_module = first_module
        self._folders = list(folders)
        self._seen: dict[str, ModuleSpec] = {}

    def _own_package(self, name: str) -> ModuleSpec | None:
        """The top-level module of this name, unless it is a library's."""
        if name == "orchestrator" or name in sys.modules:
            return None
        in_folders = PathFinder.find_spec(name, self._folders)
        if in_folders and in_folders.loader:  # A mere folder of that name gives way to a library.
            return in_folders
        spec = find_spec(name) or in_folders
        if spec is None:
            raise _Acts
        is_installed = any(set(place.split("/")) & {*PACKAGE_FOLDERS} for place in _places(spec))
        is_library = is_installed or name in sys.stdlib_module_names
        return None if is_library and name != self._first_module.partition(".")[0] else spec

    def follow(self, wanted: Import) -> Iterator[Import]:
        """The imports of libraries that this import comes down to."""
        name, *parts = wanted.module.split(".")
        spec = self._seen.get(name) or self._own_package(name)
        if spec is None:
            yield wanted
            return
        yield from self._enter(name, spec)
        for part in parts:
            name, spec = f"{name}.{part}", self._submodule(spec, part)
            if spec is None:
                raise _Acts
            yield from self._enter(name, spec)
        for part in wanted.names:
            if submodule := self._submodule(spec, part):
                yield from self._enter(f"{name}.{part}", submodule)

    def _submodule(self, package: ModuleSpec, name: str) -> ModuleSpec | None:
        return PathFinder.find_spec(name, list(package.submodule_search_locations or ()))

    def _enter(self, name: str, spec: ModuleSpec) -> Iterator[Import]:
        """The imports of libraries that one of the program's own modules begins with."""
        if name in self._seen:
            return
        self._seen[name] = spec
        if spec.origin is None:  # A package without an __init__.py.
            return
        with open(spec.origin, "rb") as file:
            statements = ast.parse(file.read()).body
        package = name if spec.submodule_search_locations else name.rpartition(".")[0]
        for statement in statements:
            if isinstance(statement, ast.Import):
                for alias in statement.names:
                    yield from self.follow(Import(alias.name))
            elif isinstance(statement, ast.ImportFrom):
                module = resolve_name("." * statement.level + (statement.module or ""), package)
                names = tuple(alias.name for alias in statement.names)
                yield from self.follow(Import(module, names))
            elif not _only_defines(statement, name == self._first_module):
                raise _Acts


def leading_imports(modules: Sequence[str], folders: Sequence[str]) -> list[Import]:
    """The libraries that a program imports first.

    Args:
        modules: Those that it is started by importing, in order. The last has its entry point.
        folders: What it will have at the head of its `sys.path`.
    """
    imports: dict[Import, None] = {}
    walk = _Walk(modules[-1] if modules else "", folders)
    try:
        for module in modules:
            for found in walk.follow(Import(module)):
                imports[found] = None
    except (_Acts, ImportError, OSError, SyntaxError, ValueError, RecursionError):
        pass  # What is wrong with the program, its own run will tell.
    return list(imports)
