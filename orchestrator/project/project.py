"""A project: its config, grids, entry point and XP folder."""

import copy
import importlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar

from ..config.programs import program_in
from ..errors import UsageError
from ..experiment import schema
from ..experiment.config import resolved
from ..experiment.entries import Entry, Program, entry_for
from ..experiment.project_record import ProjectIdentity
from ..experiment.store import Store
from ..secrets import envfile
from .clusters import Profile, select_profile
from .dora_dir import written_dora_dir
from .folder import checkout_at, claim_folder, own_folder

if TYPE_CHECKING:
    from ..config.compose import Composer
    from ..config.composed import Composed
    from ..config.resources import Resources

_claiming = threading.Lock()


@dataclass
class SnapshotSettings:
    """The keys of [tool.orch.snapshot]."""

    enabled: bool = True
    include: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    max_mb: schema.Amount = 100
    max_files: schema.Positive = 20_000


def make_importable(root: Path) -> None:
    """Let a project's own modules be imported without installing it."""
    for folder in (root / "src", root):
        if folder.is_dir() and str(folder) not in sys.path:
            sys.path.insert(0, str(folder))


@contextmanager
def without_migration_warnings() -> Iterator[None]:
    """Hide what Hydra says about its next version whenever the user's code composes."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"(?s).*(hydra\.cc/docs/\S*upgrades|version_base)")
        yield


def import_modules(root: Path, modules: list[str]) -> None:
    """Import the modules that register a project's resolvers and structured configs."""
    make_importable(root)
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise UsageError(
                f"{module}, listed in [tool.orch] imports, can't be imported: {error!r}"
            ) from None


@dataclass
class Project:
    """A folder with a config, grids and code to run. `find_project` returns one.

    The fields are the keys of [tool.orch]. A subclass for another tool's projects, such as Dora's,
    overrides the class variables and the methods that do little or nothing here.
    """

    root: Path
    config: Path
    grids: Path
    main: str | None = None
    imports: list[str] = field(default_factory=list)
    clusters: dict[str, Any] = field(default_factory=dict)
    snapshot: SnapshotSettings = field(default_factory=SnapshotSettings)
    builtin: bool = False
    """Whether no pyproject.toml declares it, so that its root is just the current folder."""
    inputs: list[str] = field(default_factory=list)
    """Config keys whose values are paths of data."""
    id: str | None = None
    program: Program | None = field(default=None, init=False, repr=False)
    """What the XPs run, in a project that `for_xp` has made for a program."""
    bare: bool = field(default=False, init=False, repr=False, compare=False)
    """Whether it is the built-in project, and this command runs programs of the current folder."""
    value_files: set[Path] = field(default_factory=set, init=False, repr=False, compare=False)
    """The grid and config files named to this command, which limit who may read its XPs."""
    snapshot_folder: Path | None = field(default=None, init=False, repr=False, compare=False)
    """Where its scripts are read from, if not from its root. See `as_in`."""
    shares_xps_with_dora: ClassVar[bool] = False
    """Whether Dora may run the same XPs, so that orch's files keep clear of the names of Dora's."""
    expands_signatures: ClassVar[bool] = True
    """Whether `continue_from` and `resume_from` may give a signature that orch spells out."""
    composes_without_torch: ClassVar[bool] = True
    grid_loader: ClassVar[str | None] = None
    """What takes the place of `grid.files.load_explorer` in `orch grid`, as "module:function"."""

    def expect_training(self) -> None:
        """Take note that the project's code is going to run in this very process."""

    @property
    def entry(self) -> Entry:
        """How the project's code is run."""
        return entry_for(self.main)

    def for_xp(self, overrides: Iterable[str]) -> "Project":
        """The project whose `entry` and `composer()` hold for the XP with these overrides.

        That is this one, unless a reserved override names a program. See `ProgramProject`.
        """
        return self.for_program(program_in(overrides))

    def for_program(self, program: Program | None) -> "Project":
        """The project for the XPs of a program. Each program gets one, and so one composer."""
        if program is None:
            return self
        projects = vars(self).setdefault("_by_program", {})
        if program not in projects:
            chosen = resolve_name(program.entry.project).of(self, program)
            projects[program] = projects.setdefault(chosen.program or program, chosen)
        return projects[program]

    def runs(self, program: Program | None) -> bool:
        """Whether the XPs whose overrides name this program, or none, are composed here."""
        return self.for_program(program) is self if program else self.program is None

    def prepare_for(self, programs: Sequence[Program]) -> None:
        """Take note that this command is to run these programs, before it uses the XP folder."""

    def require_runnable(self, composed: "Composed", resources: "Resources | None") -> None:
        """Raise UsageError if an XP's code is known not to start.

        Args:
            composed: The XP's config.
            resources: What its job asks for. None if it runs in the foreground.
        """

    @property
    def has_config_files(self) -> bool:
        """Whether its defaults are in files of their own, and not in code."""
        return not self.takes_flags

    @property
    def inherited_config(self) -> "Composed | None":
        """A config whose `slurm` section holds where an XP's own says nothing."""
        return None

    @property
    def selecting_variables(self) -> dict[str, str]:
        """The environment variables that another process needs, besides the root, to find it."""
        return {}

    @property
    def declaration(self) -> list[str]:
        """The lines that a new pyproject.toml needs to declare the project, if it may have none."""
        return []

    @property
    def primary_config(self) -> str | None:
        """The primary config file, relative to the root. None if the code itself names it."""
        return os.path.relpath(self.config, self.root)

    def config_folder(self, recorded: str | None = None) -> str:
        """The folder of the configs, relative to the root. `recorded` is where they last were."""
        return os.path.relpath(self.config.parent, self.root)

    def files_with_settings(self) -> list[Path]:
        """The files that may spell out `dora.*` settings, found without running any code."""
        return [self.config]

    def guess_grids(self, grid_package: str | None) -> Path:
        """The folder of the grids, found without running any code."""
        return self.grids

    def prepare_grid(self, name: str) -> None:
        """Make what a grid's code expects to find in the XP folder, before that code runs."""

    def publish_grid(self, name: str, sigs: list[str]) -> None:
        """Show a grid's XPs to other tools that read the XP folder."""

    def import_grid_package(self, package: str) -> None:
        """Run what must be run before a grid file of one of the project's packages."""

    @property
    def identity(self) -> ProjectIdentity:
        """What tells this project from others without asking git."""
        ids, is_builtin = [self.id] if self.id else [], self.builtin and not self.bare
        return ProjectIdentity(checkout_at(self.root), ids, builtin=is_builtin, bare=self.bare)

    @property
    def takes_flags(self) -> bool:
        """Whether its XPs are given as argparse's flags, in place of Hydra's overrides."""
        return False

    @property
    def write_overrides(self) -> Callable[[Any], list[str]] | None:
        """What turns a grid's bound values into overrides, if the project has a way of its own."""
        return None

    @cached_property
    def slurm_defaults(self) -> dict[str, Any] | None:
        """The `slurm` settings of all XPs. None if each XP's config gives them."""
        return None

    @cached_property
    def shared(self) -> Store | None:
        """The lab's folder of shared overrides, `dora.shared`."""
        folder = self._dora_setting("shared")
        return Store(self.root / Path(str(folder)).expanduser()) if folder else None

    @property
    def import_folders(self) -> list[Path]:
        """The folders that its code imports from, besides the root and `src`."""
        return []

    @contextmanager
    def passively(self) -> Iterator[None]:
        """Have composing raise NeedsCode during the block, where it would run a script."""
        yield

    def _new_composer(self) -> "Composer":
        from ..config.compose import Composer

        return Composer(self)

    def composer(self) -> "Composer":
        """The project's composer, up to date with its config files and `.env`."""
        envfile.load(self.root)
        if "_composer" not in vars(self):
            self._composer = self._new_composer()
        with self._composer.steady():
            return self._composer

    @cached_property
    def profile(self) -> Profile:
        """The settings for this cluster."""
        envfile.load(self.root)
        return select_profile(self.clusters)

    @cached_property
    def store(self) -> Store:
        """The project's XP folder. Raises UsageError if that may be another project's."""
        return Store(own_folder(self._given_folder(), self.identity))

    def claim_store(self) -> None:
        """Record that the XP folder is this project's. Call it before writing anything there."""
        with _claiming:
            if not vars(self).get("_has_claimed"):
                claim_folder(self.store.folder, self.identity)
                self._has_claimed = True

    def _given_folder(self) -> Path:
        """The XP folder that ORCH_DIR, the cluster profile or `dora.dir` gives, in that order."""
        envfile.load(self.root)  # Another project may have been used since this one was found.
        if given := os.environ.get("ORCH_DIR"):
            return Path(given).expanduser().resolve()
        folder = os.path.expandvars(self.profile.dir or "")
        if "$" in folder:
            raise UsageError(
                f"The cluster profile's dir is {folder!r}, with a variable that is not set. Set it."
            )
        folder = folder or self._dora_dir() or "outputs"
        return (self.root / Path(folder).expanduser()).resolve()

    def writer(self) -> Callable[[Any], list[str]]:
        """Return what turns the values that a grid binds into this project's overrides."""
        from ..config.overrides import to_overrides

        groups = self.composer().groups
        return self.write_overrides or (lambda value: to_overrides(value, groups))

    def as_in(self, snapshot: Path | None) -> "Project":
        """A copy that can be pickled, and that takes its configs and scripts from a snapshot."""
        copied = copy.copy(self)
        for name in list(vars(copied)):
            is_cached = isinstance(getattr(type(self), name, None), cached_property)
            if (is_cached and name != "shared") or name.startswith("_") or name == "primary":
                del vars(copied)[name]
        vars(copied).update(store=self.store, profile=self.profile, snapshot_folder=snapshot)
        config = vars(self).get("config")
        if snapshot and config and config.is_relative_to(self.root):
            in_snapshot = snapshot / config.relative_to(self.root)
            vars(copied)["config"] = in_snapshot if in_snapshot.exists() else config
        copied.expect_training()  # What it composes is not that of today's files, to remember.
        return copied

    def import_modules(self) -> None:
        """Import the modules that `imports` lists."""
        import_modules(self.root, self.imports)

    def _dora_dir(self) -> str | None:
        folder = written_dora_dir(self.config, has_structured_configs=bool(self.imports))
        if folder is None:
            folder = self._dora_setting("dir")
        return None if folder is None else str(folder)

    def _dora_setting(self, key: str) -> Any:
        return (resolved(self.composer().defaults, "dora") or {}).get(key)
