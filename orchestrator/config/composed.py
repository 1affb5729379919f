"""An XP as the project's config files define it today."""

import hashlib
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar

from ..errors import UsageError
from ..experiment.config import Config, resolved, to_dictconfig
from ..experiment.entries import without_attempt_keys
from ..experiment.store import SIGNATURE_DIGITS
from ..experiment.xp import XP
from .drift import Drift, find_drift
from .hydra_section import CALL, UNNAMED_JOB, job_name_of, settings_of_result, with_hydra_section
from .location import ConfigLocation
from .settings import Settings, settings_from
from .trackers import check_trackers

if TYPE_CHECKING:  # A grid that is answered from memory imports no Hydra.
    from omegaconf import DictConfig

    from .fast.templates import Variant


class Composed:
    """A composed config with its signature's hash.

    Apart from `cfg`, all that it gives shares parts with other XPs, and must never be changed.
    """

    __slots__ = ("_cfg", "_location", "_variant", "delta", "digest", "overrides", "path", "slurm")
    follows_hydra: ClassVar[bool] = True
    """False if the project's own code made the config. It is in no file, and `${...}` is text."""

    def __init__(
        self,
        overrides: list[str],
        digest: str,
        delta: list[list[Any]],
        variant: "Variant",
        path: str,
        location: ConfigLocation,
    ) -> None:
        self._location = location
        self.overrides, self.digest = overrides, digest
        self.delta = delta
        """The keys that were changed, with their values as written."""
        self.path = path
        """`fast`; `omegaconf` if that resolved the values; `hydra` if that composed this XP."""
        self.slurm: Config | None = None
        """Its resolved `slurm` settings, if they are kept outside the config."""
        self._variant = variant
        self._cfg = variant.template.cfg if path == "hydra" else None

    @property
    def config(self) -> Config:
        """The whole config, unresolved."""
        return self._variant.config()

    @property
    def frozen(self) -> Config:
        """The part of the config that the signature covers."""
        return self._variant.frozen()

    @property
    def cfg(self) -> "DictConfig":
        """The config as Hydra gives it. It is this XP's own copy, and slow to make."""
        if self._cfg is None:
            self._cfg = self._variant.cfg()
        return self._cfg

    @property
    def choices(self) -> dict[str, Any]:
        """The option of each config group."""
        return self._variant.template.choices

    @property
    def needs_hydra(self) -> bool:
        """Whether its job has to compose too, for the config's types or for `hydra` settings."""
        template = self._variant.template
        return template.configures_hydra or bool(template.constraints)

    @property
    def hydra_settings(self) -> dict[str, str] | None:
        """A digest of each `hydra.*` value that a result depends on. None if they are unknown.

        The values themselves may be secret.
        """
        template = self._variant.template
        may_be_read = template.calls_hydra or CALL in "".join(self.overrides)
        settings = settings_of_result(template.hydra, self.frozen if may_be_read else {})
        return {
            key: hashlib.sha256(ascii(value).encode()).hexdigest()[:8]
            for key, value in settings.items()
        }

    @property
    def own_overrides(self) -> list[str]:
        """The overrides that the XP keeps, without those that are meant for one attempt."""
        return without_attempt_keys(self.overrides)

    def resolved(self, keys: Collection[str]) -> Config:
        """The plain, resolved values of those of the top-level keys that the config has."""
        if self.path != "hydra":
            with suppress(Exception):  # OmegaConf words the error.
                return self._variant.resolved(keys)
        from .fast.resolution import MISSING, Resolution

        if CALL in str(self.config):
            config = self._with_hydra_section()
            keys = [key for key in keys if key in self.config]
            with suppress(Exception):
                resolution = Resolution(config, {}, {})
                given = {key: None if config[key] == MISSING else config[key] for key in keys}
                return {key: resolution.plain((key,), value) for key, value in given.items()}
            cfg = to_dictconfig(config)
        else:
            cfg = self._variant.cfg() if self._cfg is None else self._cfg
        return {key: resolved(cfg, str(key)) for key in cfg if key in keys}

    def _with_hydra_section(self) -> Config:
        project, section = self._location, self._variant.template.hydra
        if section["job"]["name"] == UNNAMED_JOB:
            name = job_name_of(project.entry.main, self.config)
            section = section | {"job": section["job"] | {"name": name}}
        folder = project.store.xp(self.digest[:SIGNATURE_DIGITS]).folder
        return with_hydra_section(self.config, section, project.root, folder)

    @property
    def missing_group(self) -> str | None:
        """What to give, in words, if a mandatory group has no option."""
        return self._variant.template.missing_group

    def require_complete(self) -> None:
        """Raise UsageError if a mandatory group has no option."""
        if self.missing_group:
            raise UsageError(self.missing_group)

    def drift_of(self, xp: XP) -> Drift:
        """How the XP's frozen config differs from this one, in keys that no override changes."""
        frozen = self.frozen
        if xp.is_frozen_as(frozen):
            return {}
        changed = {key for key, _ in self.delta}
        drift = find_drift(xp.frozen_config() or {}, frozen)
        return {key: change for key, change in drift.items() if key not in changed}

    def settings(self, project: ConfigLocation) -> Settings | None:
        """The solver's settings, checked. None if the project's own `main` reads the config."""
        if not project.entry.runs_solver:
            check_trackers(self.config)
            return None
        solver = self.config.get("solver")
        if not isinstance(solver, dict) or not isinstance(solver.get("_target_"), str):
            raise UsageError(
                f"{project.config} names no solver. Set solver._target_ to a subclass of "
                "orchestrator.Solver, or set `main` under [tool.orch]."
            )
        return settings_from(self.resolved(Settings.__annotations__), shared=True)


class FixedComposed(Composed):
    """An XP whose config is given, as by its records, and not composed from the project's files."""

    def __init__(
        self, overrides: list[str], delta: list[list[Any]], config: Config, frozen: Config
    ) -> None:
        self.overrides = overrides
        self.delta = delta
        self.slurm = None
        self._config = config
        self._frozen = frozen

    config = property(lambda self: self._config)
    frozen = property(lambda self: self._frozen)
    choices = property(lambda self: {})
    missing_group = property(lambda self: None)
    needs_hydra = property(lambda self: False)
    hydra_settings = property(lambda self: None)

    def resolved(self, keys: Collection[str]) -> Config:
        cfg = to_dictconfig(self._config)
        return {key: resolved(cfg, key) for key in keys if key in cfg}
