"""Loading a grid file, and reporting its mistakes by line."""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType

from ..errors import OrchError, UsageError, last_line_in
from ..project.discovery import find_project
from ..project.grid_names import GRID_PACKAGE, grid_files
from ..project.project import Project, make_importable, without_migration_warnings
from ..text import shorten
from .explorer import Explorer, as_explorer


def list_grids(project: Project | str | Path | None = None) -> list[str]:
    """Return the names of a project's grid files and sweeps, without running any.

    Args:
        project: The project, or a folder in it. By default, that of the current folder.
    """
    project = find_project(project)
    return list(dict.fromkeys([*grid_files(project), *project.store.sweep_names()]))


@contextmanager
def without_bytecode() -> Iterator[None]:
    """Write no .pyc file in the block.

    A dry run must write nothing, and bytecode can miss an edit made within the same second.
    """
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before


@contextmanager
def grid_code(file: Path | None) -> Iterator[None]:
    """Run the user's grid code. What it prints is a message, and what it raises a usage error."""
    try:
        with without_bytecode(), redirect_stdout(sys.stderr), without_migration_warnings():
            yield
    except (Exception, SystemExit) as error:
        if file is None:
            raise  # A function defined in a notebook: its traceback is the most useful thing.
        raise UsageError(_describe(error, file)) from error


def _describe(error: BaseException, file: Path) -> str:
    """Describe an error in one line, with the last place in the user's code that it passed."""
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return f"{error.filename}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    libraries = (sys.prefix, sys.base_prefix, str(Path(__file__).parent.parent), "<")
    where = last_line_in(error, lambda name: name == str(file) or not name.startswith(libraries))
    what = str(error) if isinstance(error, OrchError) else f"{type(error).__name__}: {error}"
    return f"{where or file}: {shorten(what, 2000)}"


def _execute(file: Path, module: ModuleType) -> None:
    module.__file__ = str(file)
    with grid_code(file):
        exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))


def _make_package(folder: Path) -> None:
    """Load the folder as the package `GRID_PACKAGE`, in the place of any that was before."""
    for name in [name for name in sys.modules if name.partition(".")[0] == GRID_PACKAGE]:
        del sys.modules[name]
    spec = importlib.machinery.ModuleSpec(GRID_PACKAGE, None, is_package=True)
    spec.submodule_search_locations = [str(folder)]
    package = sys.modules[GRID_PACKAGE] = importlib.util.module_from_spec(spec)
    if (folder / "__init__.py").is_file():
        _execute(folder / "__init__.py", package)


def _import_parents(project: Project, file: Path) -> str:
    """Import the packages above a grid file, and return the file's name as a module of those."""
    start = top = project.grids if file.is_relative_to(project.grids) else file.parent
    while top != top.parent and (top.parent / "__init__.py").is_file():
        top = top.parent
    parts = file.relative_to(top).with_suffix("").parts
    importlib.invalidate_caches()
    package_file = getattr(sys.modules.get(top.name), "__file__", None)
    is_loaded = package_file and Path(package_file).resolve().parent == top
    is_in_users_package = top != start and top.parent in (project.root, project.root / "src")
    if is_loaded or is_in_users_package:  # That package must not be loaded twice.
        with grid_code(file):
            project.import_grid_package(".".join((top.name, *parts[:-1])))
        return ".".join((top.name, *parts))
    _make_package(top)
    return ".".join((GRID_PACKAGE, *(part.replace(".", "_") for part in parts)))


def load_explorer(project: Project, file: Path) -> Explorer:
    """Run a grid file, so that its relative imports work, and return its `explorer`."""
    make_importable(project.root)
    project.import_modules()
    project.value_files.add(file)
    module = ModuleType(_import_parents(project, file))
    module.__package__ = module.__name__.rpartition(".")[0]
    sys.modules[module.__name__] = module
    _execute(file, module)
    explorer = getattr(module, "explorer", None)
    if not callable(explorer):
        raise UsageError(
            f"{file} has no `explorer`. Define `def explorer(launcher):`, decorated with @Explorer."
        )
    return as_explorer(explorer)
