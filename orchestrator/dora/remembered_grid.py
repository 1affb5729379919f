"""A grid of a Dora project that answers from memory: its XPs, their configs, and its table.

Whatever isn't remembered has the project imported and the grid run after all, and is then added.
So does any submission, which first checks that the grid really gives what was remembered.
"""

import dataclasses
import inspect
import numbers
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..config.composed import Composed, FixedComposed
from ..errors import OrchError, UsageError
from ..experiment.config import Config, is_excluded
from ..grid.explorer import Explorer, Recollection, columns_of
from ..grid.files import grid_code, load_explorer
from ..grid.launcher import Launcher
from ..project.project import Project
from ..reports.table import Column
from ..scheduling.expand import Declared
from ..scheduling.wanted import WantedXP
from ..snapshot.fingerprints import digest
from ..states.status import History, Status
from .explorer import DoraExplorer
from .memory import is_plain
from .project import DoraProject

if TYPE_CHECKING:
    from ..config.compose import Composer

MAX_XPS = 100
"""For a larger grid, the import is the smaller part of the time."""
_STORED = (
    *("overrides", "digest", "delta", "config", "frozen", "choices"),
    *("follows_hydra", "missing_group", "needs_hydra", "hydra_settings"),
)


def open_grid(project: DoraProject, file: Path) -> Explorer:
    """Return a grid file's explorer, which may not have to be loaded."""
    return RememberedGrid(project, file) if project.memory.is_on else load_explorer(project, file)


def _stored_form(composed: Composed) -> dict[str, Any]:
    stored = {name: getattr(composed, name) for name in _STORED}
    return stored | {"slurm": composed.resolved(["slurm"])}


def _in_any_order(declared: Iterable[Declared]) -> list[str]:
    """What is equal for equal declarations, although a grid may loop over a set."""
    return sorted(repr((xp.overrides, xp.slurm, sorted(xp.after))) for xp in declared)


def _may_time_its_job(config: Config) -> bool:
    """Whether the time may be in the `slurm` settings, which alone are remembered as resolved."""
    return "${" in str(config.get("slurm")) and "now:" in str(config)


def _without_numpy(value: Any) -> Any:
    """A table's values with Python's numbers in place of NumPy's, which are shown alike."""
    if type(value) is dict:
        return {key: _without_numpy(item) for key, item in value.items()}
    if type(value).__module__ == "numpy" and isinstance(value, float | numbers.Integral):
        return value.item()  # type: ignore[union-attr]
    return value


class _Remembered(FixedComposed):
    """An XP as it was composed before. For anything else, it is composed again."""

    def __init__(self, stored: dict[str, Any], composer: "_RememberingComposer") -> None:
        super().__init__(stored["overrides"], stored["delta"], stored["config"], stored["frozen"])
        self.digest = stored["digest"]
        self._stored, self._composer = stored, composer

    @cached_property
    def _anew(self) -> Composed:
        return self._composer.compose_anew(self.overrides)

    def is_current(self) -> bool:
        return repr(_stored_form(self._anew)) == repr(self._stored)

    choices = property(lambda self: self._stored["choices"])
    follows_hydra = property(lambda self: self._stored["follows_hydra"])
    cfg = property(lambda self: self._anew.cfg)
    missing_group = property(lambda self: self._stored["missing_group"])
    needs_hydra = property(lambda self: self._stored["needs_hydra"])
    hydra_settings = property(lambda self: self._stored["hydra_settings"])

    def resolved(self, keys: Collection[str]) -> Config:
        return self._stored["slurm"] if list(keys) == ["slurm"] else self._anew.resolved(keys)


class _RememberingComposer:
    """Stands in for the project's `Composer`, which it makes only for what isn't remembered."""

    def __init__(self, project: DoraProject, grid: "RememberedGrid") -> None:
        self.location, self._grid = project, grid
        self._composer: Composer | None = None
        self._steady: ExitStack | None = None

    @property
    def _real(self) -> "Composer":
        self._grid.run_for_real()  # The grid's file may register resolvers and configs.
        if self._composer is None:
            with self.location.memory.watching(is_composing=True):
                self._composer = composer = self.location.own_composer()
                if self._steady:
                    self._steady.enter_context(composer.steady())
            exclude = getattr(composer, "exclude", self.location.dora_main.dora.exclude)
            self._grid.note(groups=sorted(composer.groups), exclude=list(exclude))
        return self._composer

    def __getattr__(self, name: str) -> Any:
        """Watch the rest too: the composer keeps what it reads, and won't read it again."""
        composer, watching = self._real, self.location.memory.watching
        with watching(is_composing=True):
            value = getattr(composer, name)
        return watching(is_composing=True)(value) if inspect.ismethod(value) else value

    @cached_property
    def groups(self) -> frozenset[str]:
        groups = self._grid.answers.get("groups")
        return self._real.groups if groups is None else frozenset(groups)

    def excludes(self, key: str) -> bool:
        if self._composer or "exclude" not in self._grid.answers:
            return self._real.excludes(key)
        return is_excluded(key, self._grid.answers["exclude"])

    def files(self) -> list[str]:
        files = {*self._grid.answers["files"], *(self._composer.files() if self._composer else ())}
        self._grid.note(files=sorted(files))
        return sorted(files)

    @contextmanager
    def steady(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._steady is None:
                self._steady = stack
                stack.callback(setattr, self, "_steady", None)
                if self._composer:
                    with self.location.memory.watching(is_composing=True):
                        stack.enter_context(self._composer.steady())
            yield

    def compose_anew(self, overrides: Sequence[str]) -> Composed:
        composer, memory = self._real, self.location.memory
        if not memory.is_on:
            return composer.compose(overrides)
        with memory.watching(is_composing=self.location.composes_as_hydra):
            composed = composer.compose(overrides)
            with suppress(UsageError):  # The caller meets it again.
                self._grid.answers["composed"][tuple(overrides)] = _stored_form(composed)
        if _may_time_its_job(composed.config):
            memory.give_up("its slurm settings may hold the time")
        self._grid.has_news = True
        return composed

    def compose(self, overrides: Sequence[str]) -> Composed:
        stored = self._grid.answers["composed"].get(tuple(overrides))
        if stored is None or self._composer:
            try:
                return self.compose_anew(overrides)
            except UsageError as error:  # As for the overrides of an old XP.
                self._grid.answers["composed"][tuple(overrides)] = str(error)
                self._grid.has_news = True
                raise
        if isinstance(stored, str):
            raise UsageError(stored)
        return _Remembered(stored, self)


class RememberedGrid(Explorer, Recollection):
    """Stands in for a grid file's explorer, which it loads only for what isn't remembered."""

    def __init__(self, project: DoraProject, file: Path) -> None:
        self._project, self._file, self._memory = project, file, project.memory
        self._subject = ("grid", str(file), str(project.store.folder), _STORED)
        recalled = self._memory.recall(self._subject, builds_on_it=True)
        self.answers: dict[str, Any] = recalled or {"composed": {}, "files": [], "table": None}
        self.has_news = False
        self._is_unchecked = recalled is not None
        self._explorer: Explorer | None = None
        self._declared: list[Declared] = []
        self._wanted: Sequence[WantedXP] = ()
        self._jobs_digest = ""
        self._composer = _RememberingComposer(project, self)
        project.use_composer(self._composer)
        if recalled:
            project.value_files.update(map(Path, recalled["value_files"]))
            project.slurm_defaults = recalled["slurm_defaults"]
        else:
            self._load()

    def note(self, **answers: Any) -> None:
        self.has_news |= any(self.answers.get(name) != value for name, value in answers.items())
        self.answers.update(answers)

    def _load(self) -> Explorer:
        self._project.import_modules()
        with self._memory.watching():
            self._explorer = load_explorer(self._project, self._file)
        return self._explorer

    def __call__(self, launcher: Launcher) -> None:
        if self._explorer is None:
            launcher.declared.extend(Declared(*fields) for fields in self.answers["declared"])
            return
        with self._memory.watching():
            self._explorer(launcher)
            self.note(columns=list(map(dataclasses.astuple, columns_of(self._explorer))))
            try:
                self.note(slurm_defaults=self._project.slurm_defaults)
            except UsageError as error:  # It is for `expand` to raise.
                self._memory.give_up(str(error))
        if launcher.deciders:
            self._memory.give_up("the grid leaves something to decide")
            return
        if len(launcher.declared) > MAX_XPS:
            self._memory.give_up(f"the grid has more than {MAX_XPS} XPs")
            return
        self.note(
            declared=list(map(dataclasses.astuple, launcher.declared)),
            value_files=sorted(map(str, self._project.value_files)),
            is_default=self._has_default_table(),
        )

    def run_for_real(self) -> None:
        if self._explorer is not None:
            return
        explorer, launcher = self._load(), Launcher(project=self._project)
        with grid_code(self._file), self._memory.watching():
            explorer(launcher)
        explorer.note_xps(self._project, self._wanted)
        self._declared = launcher.declared

    def require_current(self) -> None:
        if not self._is_unchecked:
            return
        self._is_unchecked = False
        self.run_for_real()
        then = _in_any_order(Declared(*fields) for fields in self.answers["declared"])
        now = _in_any_order(self._declared)
        configs = [xp.composed for xp in self._wanted if isinstance(xp.composed, _Remembered)]
        if then != now or not all(config.is_current() for config in configs):
            self._memory.forget(self._subject)
            raise OrchError(
                f"{self._file} no longer gives the XPs that it gave a moment ago, "
                "so nothing was submitted. Run the command again."
            )

    def keep(self) -> None:
        if self.has_news:
            self.has_news = False
            self._memory.keep(self._subject, self.answers)

    # The table.

    def note_xps(self, project: Project, wanted: Sequence[WantedXP]) -> None:
        self._wanted = wanted
        if self._explorer:
            self._explorer.note_xps(project, wanted)

    def get_grid_metrics(self) -> Sequence[Any]:
        return [Column(*fields) for fields in self.answers["columns"]]

    def _has_default_table(self) -> bool:
        if isinstance(self._explorer, DoraExplorer):
            return self._explorer.has_default_table(self._project)
        kind = type(self._explorer)
        return all(
            getattr(kind, name) is getattr(Explorer, name)
            for name in ("process_xp", "process_history")
        )

    def note_table(self, statuses: Sequence[Status]) -> None:
        """Drop the remembered rows unless all are unchanged: one may depend on those before."""
        if not self._memory.is_on or self.answers["is_default"]:
            return
        histories = digest(ascii([(status.key, status.history) for status in statuses]))
        jobs = [(status.state, status.job_id, len(status.attempts)) for status in statuses]
        self._jobs_digest = digest(ascii((jobs, [status.live for status in statuses])))
        table = self.answers["table"]
        is_same = (
            table and table["histories"] == histories and table["jobs"] in (None, self._jobs_digest)
        )
        if not is_same or self._explorer:
            self.answers["table"] = {"histories": histories, "jobs": None, "rows": {}}

    def process_xp(self, xp: Status, history: History) -> dict[str, Any]:
        if self._explorer is None and self.answers["is_default"]:
            return self.process_history(history)
        table = self.answers["table"] if self._memory.is_on else None
        row = (xp.key, digest(ascii(history))) if table else None
        if table and self._explorer is None and row in table["rows"]:
            return table["rows"][row]
        self.run_for_real()
        assert self._explorer
        if not table:
            return self._explorer.process_xp(xp, history)
        values = self._process_watched(self._explorer, xp, history)
        if isinstance(self._explorer, DoraExplorer):
            if self._explorer.has_read_jobs:
                table["jobs"] = self._jobs_digest
        elif type(self._explorer).process_xp is not Explorer.process_xp:
            return values  # It may have read anything of the status.
        if is_plain(plain := _without_numpy(values)):
            table["rows"][row] = plain
            self.has_news = True
        return values

    def _process_watched(self, explorer: Explorer, xp: Status, history: History) -> dict[str, Any]:
        with self._memory.watching():
            try:
                return dict(explorer.process_xp(xp, history))
            except Exception:
                if history:
                    raise
                return {}  # The table makes the same of an XP that has no epoch yet.
