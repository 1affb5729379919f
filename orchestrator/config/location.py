"""What composing needs to know of a project."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ..experiment.entries import Entry, Program
from ..experiment.store import Store


@dataclass(frozen=True)
class PrimaryConfig:
    """Where Hydra starts to compose: what `@hydra.main` is told, or finds out by itself."""

    folder: str | None
    """An absolute path, or a package as `pkg://NAME`. None leaves only structured configs."""
    name: str | None
    job_name: str = "app"
    version_base: Any = "1.3"
    fallback: str | None = None
    """A folder for the configs that `folder` lacks, as a snapshot does those that git ignores."""


class ConfigLocation(Protocol):
    """Where a project's configs are, and whose rules they follow. A `Project` is one."""

    @property
    def root(self) -> Path:
        """The project's folder."""

    @property
    def config(self) -> Path:
        """The primary config file. The config groups are the folders beside it."""

    @property
    def entry(self) -> Entry:
        """How the project's code is run. A `main` gives the keys a meaning of its own."""

    @property
    def program(self) -> Program | None:
        """What its XPs run, if that is not the project's own code. It enters their signatures."""

    def runs(self, program: Program | None) -> bool:
        """Whether the XPs whose overrides name this program, or none, are composed here."""

    @property
    def store(self) -> Store:
        """Where its XPs are. Finding that may take the composer."""

    @property
    def expands_signatures(self) -> bool:
        """Whether `continue_from` and `resume_from` may give a signature that orch spells out."""

    def import_modules(self) -> None:
        """Import the modules that register the project's resolvers and structured configs."""
