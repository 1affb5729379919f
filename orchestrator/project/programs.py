"""A project as the XPs see it that run a program, such as a command, in place of its own code."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..experiment.entries import Program
from ..experiment.project_record import ProjectIdentity
from ..experiment.store import Store
from .clusters import Profile
from .project import Project

if TYPE_CHECKING:
    from ..config.composed import Composed


class ProgramProject(Project):
    """The base of the classes that `ProgramEntry.project` names. `Project.for_xp` makes them.

    The root, the XP folder, the cluster profile and the snapshot's settings are those of the real
    project. The entry, the config and the composer are the program's, so a subclass has `config`,
    and overrides `_new_composer` and `require_runnable` as it needs.

    One is also made to list or check stored XPs, whose program may be gone. So making one must be
    quick and raise nothing, and what is wrong with the program is for the composer to say.

    Args:
        host: The real project.
        program: What the XPs run.
    """

    program: Program

    def __init__(self, host: Project, program: Program) -> None:
        # `Project.__init__` would set `config` and `grids`, which may take an import to tell.
        self.host = host
        self.program = program
        self.root = host.root
        self.main = program.main
        self.imports = host.imports
        self.inputs = host.inputs
        self.clusters = host.clusters
        self.snapshot = host.snapshot
        self.snapshot_folder = host.snapshot_folder
        self.builtin = host.builtin
        self.value_files = host.value_files

    @classmethod
    def of(cls, host: Project, program: Program) -> Project:
        """The project for a program's XPs.

        A subclass returns `host` for a program that is the host's own entry, whose XPs then have
        no reserved override. It passes on one spelling of a program that has several.
        """
        return cls(host, program)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.program.text!r}, in {self.root})"

    def for_program(self, program: Program | None) -> Project:
        """This project if no other program is named, and else the host's choice."""
        return self.host.for_program(program) if program else self

    def prepare_for(self, programs: Sequence[Program]) -> None:
        self.host.prepare_for(programs)

    def claim_store(self) -> None:
        self.host.claim_store()

    @property
    def store(self) -> Store:
        return self.host.store

    @property
    def profile(self) -> Profile:
        return self.host.profile

    @property
    def identity(self) -> ProjectIdentity:
        return self.host.identity

    @property
    def selecting_variables(self) -> dict[str, str]:
        return self.host.selecting_variables

    @cached_property
    def slurm_defaults(self) -> dict[str, Any] | None:
        return self.host.slurm_defaults

    @cached_property
    def inherited_config(self) -> "Composed | None":
        """The host's default config. Its `slurm` section holds for the program's XPs too."""
        from ..config.composed import FixedComposed
        from ..experiment.config import from_dictconfig

        if self.host.builtin or self.host.slurm_defaults is not None:
            return None
        config = from_dictconfig(self.host.composer().defaults, enum_to_str=True)
        inherited = FixedComposed([], [], config, {})
        inherited.slurm = self.host.composer().slurm_apart()
        return inherited
