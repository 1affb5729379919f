"""A project that was written for Dora: a package whose `train.py` has a decorated `main`."""

import dataclasses
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from contextlib import chdir, redirect_stdout
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..errors import UsageError, last_line_in
from ..experiment.entries import Entry, MainEntry
from ..experiment.files import HISTORY
from ..experiment.project_record import ProjectIdentity
from ..experiment.store import Store
from ..project.dora_dir import written_dora_dir
from ..project.project import Project, SnapshotSettings, make_importable, without_migration_warnings
from ..text import shorten
from ..util.memory import importing_torch
from .source import read_declaration

if TYPE_CHECKING:
    from ..config.compose import Composer
    from .memory import ProjectMemory


def _describe(error: BaseException, root: Path) -> str:
    """An error of the project's code, with the last of its lines in the traceback."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    line = last_line_in(
        error, lambda file: file.startswith(str(root)) and not file.startswith(sys.prefix)
    )
    cause = f"{type(error).__name__}: {shorten(str(error), 600)}"
    return f"{line}: {cause}" if line else cause


def _yaml_file(folder: Path, name: object) -> Path:
    return folder / f"{str(name).removesuffix('.yaml')}.yaml"


def _has_only_files(config: Path) -> bool:
    """Whether each entry of the primary config's `defaults` is a file, and no structured config."""
    from ..experiment.config import from_yaml, read_checked

    for entry in from_yaml(read_checked(config)).get("defaults") or []:
        for group, option in entry.items() if isinstance(entry, dict) else [("", entry)]:
            folder = str(group).split()[-1].partition("@")[0].lstrip("/") if group else ""
            is_hydras = folder.startswith("hydra/") or option in ("_self_", None)
            if not (is_hydras or _yaml_file(config.parent / folder, option).is_file()):
                return False
    return True


def _does_as_hydra_main(main: Any, method_name: str) -> bool:
    """Whether `main` has this method from `HydraMain`, and not from a class of its own."""
    method = getattr(main, method_name)
    return getattr(method, "__qualname__", None) == f"HydraMain.{method_name}"


class DoraEntry(MainEntry):
    """The decorated `main` of a Dora package. Its attempts are stored as those of any `main`."""

    description = "was written for Dora"
    is_configurable = False


class DoraProject(Project):
    """A Dora package. Importing its module imports torch, so that is put off for as long as can be.

    Args:
        root: The folder that the package is run from.
        module: The name of the module that has `main`.
        file: That module's file.
    """

    shares_xps_with_dora = True
    expands_signatures = False
    composes_without_torch = False
    grid_loader = "orchestrator.dora.remembered_grid:open_grid"
    primary_config = None

    def __init__(self, root: Path, module: str, file: Path) -> None:
        # `Project.__init__` would set `config` and `grids`, which only the module can tell.
        self.root = root
        self.module = module
        self.file = file
        self.main = f"{module}:main"
        self.imports = []
        self.inputs = []
        self.clusters = {}
        self.snapshot = SnapshotSettings()
        self.value_files = set()
        self._may_remember = True

    def __repr__(self) -> str:
        return f"DoraProject({self.module!r}, in {self.root})"

    @property
    def identity(self) -> ProjectIdentity:
        return dataclasses.replace(super().identity, packages=[self.package], name="")

    @property
    def entry(self) -> Entry:
        return DoraEntry(self.main)

    @property
    def package(self) -> str:
        return self.module.rpartition(".")[0]

    @property
    def selecting_variables(self) -> dict[str, str]:
        return {"DORA_PACKAGE": self.package, "DORA_MAIN_MODULE": self.module.rpartition(".")[2]}

    @property
    def declaration(self) -> list[str]:
        return ["[tool.orch]", f'package = "{self.package}"']

    def config_folder(self, recorded: str | None = None) -> str:
        """Asking the module imports torch, so the record and the source are asked first."""
        if recorded:
            return recorded
        declared = read_declaration(self.file)
        if declared and declared.config_path is not None:
            return os.path.relpath(self.file.parent / declared.config_path, self.root)
        return super().config_folder()

    def files_with_settings(self) -> list[Path]:
        files = [self.file]
        for folder in (self.file.parent, self.root):
            files += sorted(folder.glob("conf*/*.yaml"))
        return files

    def guess_grids(self, grid_package: str | None) -> Path:
        package = grid_package or f"{self.package}.grids"
        return self._top_package.parent.joinpath(*package.split("."))

    @property
    def _top_package(self) -> Path:
        return self.file.parents[self.module.count(".") - (self.file.name != "__init__.py")]

    @cached_property
    def memory(self) -> "ProjectMemory":
        """What the project's code has answered before."""
        from .memory import ProjectMemory

        return ProjectMemory(self.root, self.module, self._top_package, self._may_remember)

    def expect_training(self) -> None:
        self._may_remember = False  # To watch the import would leave hooks in the process.

    def import_modules(self) -> None:
        self.dora_main  # noqa: B018

    def prepare_grid(self, name: str) -> None:
        """Dora's grids may list their own folder, even on their first run."""
        (self.store.folder / "grids" / name).mkdir(parents=True, exist_ok=True)

    def publish_grid(self, name: str, sigs: list[str]) -> None:
        self.store.link_grid(name, sigs)

    def import_grid_package(self, package: str) -> None:
        """Run each `__init__.py` on the way to the grid, as Dora does."""
        importlib.import_module(package)

    def _import_module(self) -> ModuleType:
        from ..config.hydra_loader import checking_doras_configs

        make_importable(self.root)
        memory = self.memory
        try:
            with (
                importing_torch(),
                chdir(self.root),
                redirect_stdout(sys.stderr),
                checking_doras_configs(),
                without_migration_warnings(),
                memory.watching(is_importing=True),
            ):
                return importlib.import_module(self.module)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            cause = _describe(error, self.root)
            raise UsageError(f"{self.module} can't be imported: {cause}") from error

    @cached_property
    def _imported(self) -> Any:
        """The decorated `main`, with the settings that its module has given it."""
        main: Any = getattr(self._import_module(), "main", None)
        if not any(kind.__name__ == "DecoratedMain" for kind in type(main).__mro__):
            raise UsageError(
                f"{self.file} has no `main` that is decorated with Dora's @hydra_main or "
                "@argparse_main. Name another module with -P and --main-module, or declare the "
                "project under [tool.orch] in pyproject.toml."
            )
        for key, usual in (("xps", "xps"), ("history", HISTORY)):
            value = getattr(main.dora, key)
            if value != usual:
                raise UsageError(
                    f"dora.{key} is {value!r}, but orch knows only {usual!r}. "
                    "Rename it and drop the key."
                )
        with self.memory.watching(is_importing=True):
            self._facts_as_imported = self._facts_of(main)
        if "_facts" not in vars(self):  # Otherwise they were recalled, and are on record.
            self.memory.keep("facts", self._facts_as_imported)
        return main

    def _facts_of(self, main: Any) -> dict[str, Any]:
        """What commands that only read need of the `main`."""
        config = self.file
        if hasattr(main, "full_config_path"):
            config = _yaml_file(Path(main.full_config_path).resolve(), main.config_name)
        return {
            "dir": str(main.dora.dir),
            "shared": str(main.dora.shared or ""),
            "config": str(config),
            "grids": str(self._folder_of(main.dora.grid_package or f"{main.package}.grids")),
            "takes_flags": hasattr(main, "parser"),
            "writes_as_hydra": _does_as_hydra_main(main, "value_to_argv"),
            "composes_as_hydra": _does_as_hydra_main(main, "get_xp"),
        }

    def _folder_of(self, package: str) -> Path:
        try:
            spec = importlib.util.find_spec(package)
        except ImportError:
            spec = None
        if spec and spec.submodule_search_locations:
            return Path(next(iter(spec.submodule_search_locations))).resolve()
        return self.root.joinpath(*package.split("."))

    @cached_property
    def _facts(self) -> dict[str, Any]:
        if "_imported" not in vars(self) and (facts := self.memory.recall("facts")):
            return facts
        self._imported  # noqa: B018
        return self._facts_as_imported

    @cached_property
    def dora_main(self) -> Any:
        """The decorated `main`. Grid files that read other XPs through it look where orch does."""
        self._imported.dora.dir = self.store.folder
        return self._imported

    @property
    def write_overrides(self) -> Callable[[Any], list[str]] | None:
        if self._facts["writes_as_hydra"] and self.composes_as_hydra:
            return None
        return lambda value: self.dora_main.value_to_argv(value)

    @property
    def takes_flags(self) -> bool:
        if declared := read_declaration(self.file):
            return declared.takes_flags
        return self._facts["takes_flags"]

    @cached_property
    def config(self) -> Path:  # type: ignore[override]
        return Path(self._facts["config"])

    @cached_property
    def grids(self) -> Path:  # type: ignore[override]
        return Path(self._facts["grids"])

    def _dora_dir(self) -> str | None:
        if self.module not in sys.modules and (declared := read_declaration(self.file)):
            if declared.dir or declared.takes_flags:
                return declared.dir
            folder = self.file.parent / (declared.config_path or "")
            config = _yaml_file(folder, declared.config_name or "")
            # A structured config can set `dora.dir` where no file shows it.
            plain = written_dora_dir(config.resolve(), has_structured_configs=False)
            if plain or (plain is not None and _has_only_files(config)):
                return plain
        return self._facts["dir"]

    @property
    def composes_as_hydra(self) -> bool:
        """Whether Hydra composes the XPs, and not code of the project's own."""
        return self._facts["composes_as_hydra"]

    def use_composer(self, composer: Any) -> None:
        """Have `composer()` give this stand-in for `own_composer()`."""
        self._composer = composer

    def _new_composer(self) -> "Composer":
        return self.own_composer()

    def own_composer(self) -> "Composer":
        from ..config.compose import UNSPECIFIED, Composer
        from .composer import MainComposer

        main = self.dora_main
        if not self.composes_as_hydra:
            return MainComposer(self)
        version_base = main.hydra_kwargs.get("version_base", UNSPECIFIED)
        job_name = self.module.rpartition(".")[2]
        return Composer(
            self,
            exclude=main.dora.exclude,
            version_base=version_base,
            job_name=job_name,
            signs_as_dora=True,
        )

    @cached_property
    def slurm_defaults(self) -> dict[str, Any]:
        try:
            return dataclasses.asdict(self.dora_main.get_slurm_config())
        except Exception as error:
            cause = _describe(error, self.root)
            raise UsageError(f"The project's Slurm settings can't be read: {cause}") from error

    @cached_property
    def shared(self) -> Store | None:
        return Store(Path(self._facts["shared"])) if self._facts["shared"] else None
