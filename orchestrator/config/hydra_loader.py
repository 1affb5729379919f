"""Composing with Hydra, through subclasses of its loader, its repository and its source of files.

They hold configs to orch's limits, note what was read, and offer the built-in recipes. Hydra's own
classes stay as they are, and so does any Hydra that the caller has initialised.
"""

import copy
import importlib.resources
import os
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import hydra._internal.hydra as hydra_main
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, flag_override

from ..errors import UsageError
from ..experiment.config import Config, from_dictconfig
from ..experiment.expansion import ExpandedSize
from .explanations import explain_missing_group
from .lending import Loan
from .location import PrimaryConfig
from .overrides import is_for_hydra
from .overriding import apply_overrides
from .watched_files import WatchedFiles

UNSPECIFIED = version._UNSPECIFIED_
"""The `version_base` of a project that gives none."""

_RESOLVER_CALL = re.compile(r"\$\{[^}]*(:|\$\{)")
_MIGRATION_WARNING = r"(?s).*(hydra\.cc/docs/\S*upgrades|version_base)"
_hydra_lock = threading.RLock()
"""Hydra keeps the version base and the job's name in singletons, so threads take turns."""


class _CheckedFiles(FileConfigSource):
    """A folder of config files, read through `WatchedFiles`."""

    def __init__(self, provider: str, path: str, files: WatchedFiles) -> None:
        super().__init__(provider, path)
        self._files = files

    def _on_disk(self, name: str) -> str:
        path = os.path.join(self.path, name)
        return os.path.realpath(path) if ".." in name else path

    def load_config(self, config_path: str) -> ConfigResult:
        text, data = self._files.load(self._on_disk(self._normalize_file_name(config_path)))
        # The text has no byte order mark, behind which Hydra would miss the `# @package` line.
        header = self._get_header_dict(text[:512])
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(data), header)

    def is_config(self, config_path: str) -> bool:
        return self._files.is_file(self._on_disk(self._normalize_file_name(config_path)))

    def is_group(self, config_path: str) -> bool:
        return self._files.is_folder(self._on_disk(config_path))

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        self._files.watch_folder(self._on_disk(config_path))
        return super().list(config_path, results_filter)


class _Repository(ConfigRepository):
    """Hydra's sources of configs, with checked files, and what a loan adds to them."""

    def __init__(self, search_path: Any, files: WatchedFiles, loan: Loan | None) -> None:
        self._files, self._loan = files, loan
        self._lent = _CheckedFiles("orch", str(loan.folder), files) if loan else None
        super().__init__(search_path)

    def __deepcopy__(self, memo: Any) -> "_Repository":
        # Hydra copies it to give the copy other sources. Both must note their files in one place.
        return copy.copy(self)

    def initialize_sources(self, config_search_path: Any) -> None:
        super().initialize_sources(config_search_path)
        for index, source in enumerate(self.sources):
            if source.scheme() == "file":
                self.sources[index] = _CheckedFiles(source.provider, source.path, self._files)

    def _find_object_source(self, config_path: str, object_type: ObjectType | None) -> Any:
        source = super()._find_object_source(config_path, object_type)
        if not (self._loan and self._lent and object_type == ObjectType.CONFIG):
            return source
        may_lend = self._loan.covers(config_path, project_has_it=source is not None)
        return self._lent if may_lend and self._lent.is_config(config_path) else source

    def get_group_options(
        self, group_name: str, results_filter: ObjectType | None = ObjectType.CONFIG
    ) -> list[str]:
        options = super().get_group_options(group_name, results_filter)
        if self._lent and group_name in Loan.GROUPS:
            return sorted({*options, *self._lent.list(group_name, results_filter)})
        return options

    def load_config(self, config_path: str) -> ConfigResult | None:
        result = super().load_config(config_path)
        if result is None or result.provider == "hydra":
            return result
        if result.path.startswith("pkg://"):  # A package on `hydra.searchpath`.
            package = result.path.removeprefix("pkg://").replace("/", ".")
            name = _CheckedFiles._normalize_file_name(config_path)
            self._files.watch_file(str(importlib.resources.files(package) / name))
        if self._loan and config_path == self._loan.primary and result.defaults_list:
            result.defaults_list = self._loan.arranged(result.defaults_list)
        return result


def _merged(base: Any, top: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(top, dict)):
        return top
    return base | {key: _merged(base.get(key), value) for key, value in top.items()}


class _CheckedLoader(ConfigLoaderImpl):
    """Hydra's loader, which refuses a config whose interpolations expand past orch's limits.

    A merge resolves each value that it replaces, so the config is measured before every merge.
    """

    def __init__(
        self, config_search_path: Any, files: WatchedFiles | None = None, loan: Loan | None = None
    ) -> None:
        super().__init__(config_search_path)
        self.repository = _Repository(config_search_path, files or WatchedFiles(), loan)
        self.parts: list[tuple[str, Config]] = []
        """The name and content of each config in the last composition."""
        self.has_resolver_in_defaults = False
        self._so_far: Config = {}

    def load_configuration(self, *args: Any, **kwargs: Any) -> DictConfig:
        self.parts, self._so_far = [], {}
        cfg = super().load_configuration(*args, **kwargs)
        ExpandedSize(OmegaConf.to_container(cfg))
        return cfg

    def _load_single_config(self, default: Any, repo: Any) -> ConfigResult:
        result = super()._load_single_config(default=default, repo=repo)
        content = OmegaConf.to_container(result.config)
        if result.provider != "hydra" and isinstance(content, dict):
            self.parts.append((default.config_path, content))
            self.has_resolver_in_defaults |= bool(_RESOLVER_CALL.search(repr(result.defaults_list)))
            self._so_far = _merged(self._so_far, content)
            ExpandedSize(self._so_far)
        return result


def new_hydra(
    primary: PrimaryConfig, loan: Loan | None = None, files: WatchedFiles | None = None
) -> Any:
    """A Hydra with orch's loader. Making it registers `${now:...}` and the job's name."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _MIGRATION_WARNING)
        version.setbase(primary.version_base)
    search_path = create_config_search_path(primary.folder)
    if primary.fallback:
        search_path.append("project", primary.fallback, anchor=SearchPathQuery(provider="main"))
    loader = _CheckedLoader(search_path, files, loan)
    return hydra_main.Hydra(primary.job_name, loader)


@dataclass
class Composition:
    """What Hydra composed, without its own `hydra` section."""

    cfg: DictConfig
    choices: dict[str, Any]
    """The option of each config group."""
    parts: list[tuple[str, Config]]
    """The name and content of each config that was merged."""
    has_aliases: bool
    """Whether `hydra.aliases`, of Hydra 1.4, gives some overrides another meaning."""
    configures_hydra: bool
    """Whether a config or an override changes Hydra's own settings."""
    hydra: Config
    """Those settings, unresolved."""
    missing_group: str | None
    """What to give, in words, if a mandatory group has no option and was skipped."""


def _hydra_section(cfg: DictConfig, version_base: Any) -> Config:
    section = from_dictconfig(cfg.hydra, enum_to_str=True)
    if section["job"]["chdir"] is None:  # Hydra 1.3 decides that only as the job starts.
        section["job"]["chdir"] = version_base in (UNSPECIFIED, "1.1")
    for name in section["job"]["env_copy"]:  # Hydra has put in their values, which may be secret.
        section["job"]["env_set"].pop(name, None)
    return section


def _configures_hydra(
    cfg: DictConfig, parts: list[tuple[str, Config]], overrides: Sequence[str]
) -> bool:
    if any(map(is_for_hydra, overrides)) or any("hydra" in content for _, content in parts):
        return True
    return cfg.hydra.runtime.choices.get("hydra/job_logging") != "default"


class HydraSession:
    """Hydra for one primary config, for as long as the files that it has read stay the same."""

    def __init__(self, primary: PrimaryConfig) -> None:
        self._primary = primary
        self.files = WatchedFiles()
        self.calls_resolvers = False
        """Whether any config calls a resolver, whose answer may depend on the environment."""
        with self._loader() as loader:
            self._own_sources = loader.repository
            self._all_sources = loader._parse_overrides_and_create_caching_repo(primary.name, [])[1]

    @contextmanager
    def _loader(self, loan: Loan | None = None) -> Iterator[_CheckedLoader]:
        with _hydra_lock, warnings.catch_warnings():
            warnings.filterwarnings("ignore", _MIGRATION_WARNING)
            yield new_hydra(self._primary, loan, self.files).config_loader

    def groups(self) -> list[str]:
        """The config groups as Dora lists them: with options, and without `hydra.searchpath`."""
        options = self._own_sources.get_group_options
        folders = [""]
        for parent in folders:
            names = options(parent, ObjectType.GROUP)
            folders += [f"{parent}/{name}".lstrip("/") for name in names]
        return [folder for folder in folders[1:] if options(folder, ObjectType.CONFIG)]

    def is_group(self, name: str) -> bool:
        """Whether Hydra takes the name for a group, be that empty or on `hydra.searchpath`."""
        return self._all_sources.group_exists(name)

    def options_of(self, group: str) -> list[str]:
        return self._all_sources.get_group_options(group)

    def compose(self, overrides: Sequence[str], loan: Loan | None = None) -> Composition:
        """Let Hydra merge the groups that the overrides choose, then apply the other overrides."""
        name = self._primary.name
        with self._loader(loan) as loader:
            parsed, sources = loader._parse_overrides_and_create_caching_repo(name, [*overrides])
            loader.validate_sweep_overrides_legal(parsed, RunMode.RUN, from_shell=False)
            choosing, setting = [], []
            for text, override in zip(overrides, parsed, strict=True):
                key = override.key_or_group
                is_choice = sources.group_exists(key) and not isinstance(override.value(), dict)
                if is_choice or key == "hydra.searchpath":
                    choosing.append(text)
                else:
                    setting.append(override)
            cfg, missing = self._merge(loader, choosing)
            try:
                apply_overrides(setting, cfg, checks_size=True)
            except HydraException:
                if missing:  # Its option may well have the key.
                    raise UsageError(missing) from None
                raise
        self.calls_resolvers |= loader.has_resolver_in_defaults
        self.calls_resolvers |= bool(_RESOLVER_CALL.search(repr((choosing, loader.parts))))
        choices = {
            str(group): option
            for group, option in cfg.hydra.runtime.choices.items_ex(resolve=False)
            if not str(group).startswith("hydra/")
        }
        has_aliases = bool(cfg.hydra.get("aliases"))
        configures_hydra = _configures_hydra(cfg, loader.parts, overrides)
        section = _hydra_section(cfg, self._primary.version_base)
        with flag_override(cfg, ["struct", "readonly"], False):
            del cfg["hydra"]
        return Composition(
            cfg, choices, loader.parts, has_aliases, configures_hydra, section, missing
        )

    def _merge(self, loader: _CheckedLoader, choices: list[str]) -> tuple[DictConfig, str | None]:
        """Merge the chosen configs. Also says what to give if a mandatory group was skipped."""
        name = self._primary.name
        try:
            return loader.load_configuration(name, choices, RunMode.RUN, from_shell=False), None
        except KeyError as error:  # Hydra words its other errors.
            raise UsageError(
                f"hydra.job.env_copy lists {error}, but that variable is not set. Set it."
            ) from None
        except HydraException as error:
            missing = explain_missing_group(error)
            if missing is None:
                raise
        with suppress(HydraException):  # Hydra skips such a group for the sake of a sweep.
            cfg = loader.load_configuration(name, choices, RunMode.MULTIRUN, from_shell=False)
            return cfg, missing
        # Other entries of the defaults list depend on the group, so only the file itself is left.
        cfg = loader.load_configuration(None, [], RunMode.RUN)
        with flag_override(cfg, "struct", False):
            primary: Any = loader.repository.load_config(str(name))
            own = primary.config
            cfg.merge_with(OmegaConf.masked_copy(own, [key for key in own if key != "hydra"]))
        return cfg, missing


@contextmanager
def checking_doras_configs() -> Iterator[None]:
    """Hold what Dora composes meanwhile to orch's limits, and set aside the caller's own Hydra.

    Dora initialises Hydra itself, and Hydra has no setting for the class of its loader. So this is
    the one place where a name of Hydra's is replaced.
    """
    with _hydra_lock:
        callers_hydra, usual_loader = GlobalHydra.instance().hydra, hydra_main.ConfigLoaderImpl
        GlobalHydra.instance().clear()
        vars(hydra_main)["ConfigLoaderImpl"] = _CheckedLoader
        try:
            yield
        finally:
            vars(hydra_main)["ConfigLoaderImpl"] = usual_loader
            GlobalHydra.instance().hydra = callers_hydra
