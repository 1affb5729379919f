"""What composing needs to know of a project."""

from pathlib import Path
from typing import Protocol


class ConfigLocation(Protocol):
    """Where a project's configs are, and whose rules they follow. A `Project` is one."""

    @property
    def root(self) -> Path:
        """The project's folder."""

    @property
    def config(self) -> Path:
        """The primary config file. The config groups are the folders beside it."""

    @property
    def main(self) -> str | None:
        """The project's own `main`, if that and not orch gives the keys their meaning."""

    @property
    def is_dora(self) -> bool:
        """Whether the project was written for Dora."""

    def import_modules(self) -> None:
        """Import the modules that register the project's resolvers and structured configs."""
