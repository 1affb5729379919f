"""How Hydra reads config files while orch composes. The one place that touches Hydra's private names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource

from .config import read_checked


def file_source() -> Any:
    """The class that reads config files. Hydra's plugin scan runs its module anew, so an import may get a dead copy."""
    Plugins.instance()
    return SourcesRegistry.instance().resolve("file")


@contextmanager
def careful_reading() -> Iterator[None]:
    """Check each file that Hydra loads, and set aside any Hydra that the caller has initialised."""
    reader = file_source()
    load_config = reader.load_config

    def load_checked(source: ConfigSource, config_path: str) -> ConfigResult:
        path = Path(source.path, source._normalize_file_name(config_path))
        text = read_checked(path) if path.is_file() else ""
        result = load_config(source, config_path)
        # Behind a byte order mark, Hydra misses the `# @package` line and puts the keys in the wrong place.
        result.header = ConfigSource._get_header_dict(text[:512])
        return result

    theirs = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    reader.load_config = load_checked
    try:
        yield
    finally:
        reader.load_config = load_config
        GlobalHydra.instance().hydra = theirs


def config_groups() -> list[str]:
    """What Hydra's `list_all_config_groups` gives, without its deep copy of every source for each group."""
    hydra: Any = GlobalHydra.instance().hydra
    options = hydra.config_loader.repository.get_group_options
    folders = [""]
    for parent in folders:
        folders += [f"{parent}/{name}".lstrip("/") for name in options(parent, ObjectType.GROUP)]
    return [folder for folder in folders[1:] if options(folder, ObjectType.CONFIG)]
