"""A project as the XPs of one command see it."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from ...experiment.entries import Program
from ...project.programs import ProgramProject
from ...project.project import Project

if TYPE_CHECKING:
    from ...config.compose import Composed, Composer
    from ...config.resources import Resources
    from .checks import CommandChecks


SLURM_DEFAULTS = {"one_task_per_node": True}
"""A command starts its own ranks, so on each node it gets all of the job's GPUs and cores."""


class CommandProject(ProgramProject):
    """It has no config files, and imports none of the project's modules."""

    expands_signatures = False

    def __init__(self, host: Project, program: Program) -> None:
        super().__init__(host, program)
        self.imports = []

    @classmethod
    def of(cls, host: Project, program: Program) -> Project:
        return cls(host, Program(program.key, program.text.strip()))

    @property
    def has_config_files(self) -> bool:
        return False

    @cached_property
    def slurm_defaults(self) -> dict[str, Any] | None:
        of_host = self.host.slurm_defaults
        return None if of_host is None else of_host | SLURM_DEFAULTS

    def _new_composer(self) -> "Composer":
        from .composer import CommandComposer

        return CommandComposer(self, {"slurm": SLURM_DEFAULTS})

    def require_runnable(self, composed: "Composed", resources: "Resources | None") -> None:
        self._checks.require_runnable(composed.overrides, resources)

    @cached_property
    def _checks(self) -> "CommandChecks":
        from .checks import CommandChecks

        return CommandChecks(self.program.text, self.root)
