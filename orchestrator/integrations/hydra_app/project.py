"""The projects of Hydra apps: one whose `main` is an app, and any project as a script sees it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ...config.location import PrimaryConfig
from ...errors import UsageError
from ...experiment.entries import Program
from ...experiment.store import Store
from ...project.discovery import ProjectTable
from ...project.dora_dir import written_dora_dir
from ...project.programs import ProgramProject
from ...project.project import Project
from ...util.extensions import SCRIPT
from .source import Script, config_folder_of, module_file

if TYPE_CHECKING:
    from ...config.compose import Composer


class App(Project):
    """What the two projects share. Only their composer ever runs the script."""

    expands_signatures = False
    composes_without_torch = False
    primary_config = None
    primary: PrimaryConfig | None = None
    """Where the script's config is, once the composer has found out."""
    is_passive = False

    @cached_property
    def script(self) -> Script:
        program = Program.of_main(self.main)
        assert program
        return Script.named(self.snapshot_folder or self.root, program.text)

    def _place(self) -> tuple[str | None, str | None] | None:
        """The config's folder and name, if they are known without running the script."""
        if self.primary:
            return self.primary.folder, self.primary.name
        if arguments := self.script.arguments:
            folder = config_folder_of(self.script.file, arguments["config_path"])
            return folder, arguments.get("config_name")
        return None

    @property
    def config(self) -> Path:  # type: ignore[override]
        """The primary config's file, or the script if no folder of configs is known."""
        folder, name = self._place() or (None, None)
        if folder and folder.startswith("pkg://"):
            package = module_file(self.script.import_folders, folder[6:].replace("/", "."))
            folder = str(package.parent) if package else None
        if folder is None:
            return self.script.file
        return Path(folder, f"{(name or 'config').removesuffix('.yaml')}.yaml")

    @property
    def has_config_files(self) -> bool:
        return self._place() is None or self.config != self.script.file

    @property
    def import_folders(self) -> list[Path]:
        return self.script.import_folders

    def config_folder(self, recorded: str | None = None) -> str:
        return recorded if recorded and self._place() is None else super().config_folder()

    def files_with_settings(self) -> list[Path]:
        return [self.config] if self.config.suffix == ".yaml" else []

    @contextmanager
    def passively(self) -> Iterator[None]:
        self.is_passive = True
        try:
            yield
        finally:
            self.is_passive = False

    def _new_composer(self) -> "Composer":
        from .composer import AppComposer

        return AppComposer(self)


class AppProject(App):
    """A project whose `main` is a Hydra app."""

    def __init__(self, script: Script, table: ProjectTable) -> None:
        # `Project.__init__` would set `config`, which the script tells.
        self.root = script.root
        self.main = Program(SCRIPT, script.name).main
        self.grids = script.root / table.grids
        self.imports = table.imports
        self.value_files = set()

    def __repr__(self) -> str:
        return f"AppProject({self.script.name!r}, in {self.root})"

    @cached_property
    def shared(self) -> Store | None:
        """`dora.shared`, if the config files have it. Composing might run the script."""
        has_it = self._has_dora_section()
        return super().shared if has_it else None

    def _has_dora_section(self) -> bool:
        try:
            return self.config.suffix == ".yaml" and b"dora" in self.config.read_bytes()
        except OSError:
            return False

    def _dora_dir(self) -> str | None:
        if not self._has_dora_section():
            return None
        folder = written_dora_dir(self.config, has_structured_configs=False)
        return super()._dora_dir() if folder is None else folder


class ScriptProject(App, ProgramProject):
    """The project for the XPs of `launcher.script`."""

    @classmethod
    def of(cls, host: Project, program: Program) -> Project:
        script = Script.named(host.root, program.text)
        if not script.file.is_relative_to(host.root):  # It may be the same folder by another path.
            script.file = script.file.parent.resolve() / script.file.name
        program = Program(SCRIPT, script.name)
        return host if program.main == host.main else cls(host, program)

    def _new_composer(self) -> "Composer":
        if not self.script.file.is_relative_to(self.script.root):
            raise UsageError(
                f"{self.script.file} is outside the project {self.root}, so no snapshot would "
                "have it. Run the command in a folder that holds the script."
            )
        return super()._new_composer()
