"""Loading a grid file, and reporting its mistakes by line."""

import importlib.machinery
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType

from ..errors import OrchError, UsageError
from ..project.discovery import find_project
from ..project.grid_names import grid_files
from ..project.project import Project, make_importable, without_migration_warnings
from ..text import shorten
from .explorer import Explorer, as_explorer

_PACKAGE = "_orch_grids"


def list_grids(project: Project | str | Path | None = None) -> list[str]:
    return list(grid_files(find_project(project)))


@contextmanager
def grid_code(file: Path | None) -> Iterator[None]:
    """Run the user's grid code. What it prints is a message, and what it raises is a usage error."""
    # Bytecode of a grid's helpers would be written by a dry run, and can miss an edit made within the same second.
    wrote_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        with redirect_stdout(sys.stderr), without_migration_warnings():
            yield
    except (Exception, SystemExit) as error:
        if file is None:
            raise  # A function defined in a notebook: its traceback is the most useful thing.
        raise UsageError(_describe(error, file)) from error
    finally:
        sys.dont_write_bytecode = wrote_none


def _describe(error: BaseException, file: Path) -> str:
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return f"{error.filename}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    frames = traceback.extract_tb(error.__traceback__)
    libraries = (sys.prefix, sys.base_prefix, str(Path(__file__).parent.parent), "<")
    own = [
        frame
        for frame in frames
        if frame.filename == str(file) or not frame.filename.startswith(libraries)
    ]
    where = f"{own[-1].filename}, line {own[-1].lineno}" if own else str(file)
    what = str(error) if isinstance(error, OrchError) else f"{type(error).__name__}: {error}"
    return f"{where}: {shorten(what, 2000)}"


def _execute(file: Path, module: ModuleType) -> None:
    module.__file__ = str(file)
    with grid_code(file):
        exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))


def _module_name(project: Project, file: Path) -> str:
    """A name under which the file's relative imports work."""
    start = base = project.grids if file.is_relative_to(project.grids) else file.parent
    while base != base.parent and (base.parent / "__init__.py").is_file():
        base = base.parent
    parts = file.relative_to(base).with_suffix("").parts
    importlib.invalidate_caches()
    package_file = getattr(sys.modules.get(base.name), "__file__", None)
    is_loaded = package_file and Path(package_file).resolve().parent == base
    if is_loaded or (base != start and base.parent in (project.root, project.root / "src")):
        with grid_code(file):
            project.import_grid_package(".".join((base.name, *parts[:-1])))
        return ".".join(
            (base.name, *parts)
        )  # Part of the user's package, which must not be loaded twice.
    for loaded in [name for name in sys.modules if name.partition(".")[0] == _PACKAGE]:
        del sys.modules[loaded]
    spec = importlib.machinery.ModuleSpec(_PACKAGE, None, is_package=True)
    spec.submodule_search_locations = [str(base)]
    package = sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    if (base / "__init__.py").is_file():
        _execute(base / "__init__.py", package)
    return ".".join((_PACKAGE, *(part.replace(".", "_") for part in parts)))


def load_explorer(project: Project, file: Path) -> Explorer:
    make_importable(project.root)
    project.value_files.add(file)
    module = ModuleType(_module_name(project, file))
    module.__package__ = module.__name__.rpartition(".")[0]
    sys.modules[module.__name__] = module
    _execute(file, module)
    explorer = getattr(module, "explorer", None)
    if not callable(explorer):
        raise UsageError(
            f"{file} has no `explorer`. Define `def explorer(launcher):`, decorated with @Explorer."
        )
    return as_explorer(explorer)
