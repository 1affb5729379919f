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
from ..experiment.grid_names import grid_files
from ..experiment.project import Project, find_project, make_importable
from .explorer import Explorer

_PACKAGE = "_orch_grids"


def list_grids(project: Project | str | Path | None = None) -> list[str]:
    return list(grid_files(find_project(project)))


@contextmanager
def grid_code(file: Path | None) -> Iterator[None]:
    """Run the user's grid code. What it prints is a message, and what it raises is a usage error."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        if file is None:
            raise  # A function defined in a notebook: its traceback is the most useful thing.
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).is_relative_to(file.parent)]
        own = [f for f in own if "site-packages" not in f.filename and f.filename != __file__] or own
        where = f"{own[-1].filename}, line {own[-1].lineno}" if own else str(file)
        what = str(error) if isinstance(error, OrchError) else f"{type(error).__name__}: {error}"
        raise UsageError(f"{where}: {what}") from error


def _module_name(project: Project, file: Path) -> str:
    """A name under which the file's relative imports work."""
    base = project.grids if file.is_relative_to(project.grids) else file.parent
    while (base.parent / "__init__.py").is_file():
        base = base.parent
    parts = file.relative_to(base).with_suffix("").parts
    if base.parent in (project.root, project.root / "src") and (base / "__init__.py").is_file():
        return ".".join((base.name, *parts))
    for loaded in [name for name in sys.modules if name.partition(".")[0] == _PACKAGE]:
        del sys.modules[loaded]
    spec = importlib.machinery.ModuleSpec(_PACKAGE, None, is_package=True)
    spec.submodule_search_locations = [str(base)]
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    return ".".join((_PACKAGE, *(part.replace(".", "_") for part in parts)))


def load_explorer(project: Project, file: Path) -> Explorer:
    make_importable(project.root)
    module = ModuleType(_module_name(project, file))
    module.__file__, module.__package__ = str(file), module.__name__.rpartition(".")[0]
    sys.modules[module.__name__] = module
    with grid_code(file):
        # From the source: cached bytecode can miss an edit made within the same second.
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    explorer = getattr(module, "explorer", None)
    if not callable(explorer):
        raise UsageError(f"{file} has no `explorer`. Define `def explorer(launcher):`, decorated with @Explorer.")
    return explorer if isinstance(explorer, Explorer) else Explorer(explorer)
