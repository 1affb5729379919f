"""How Hydra reads files and applies overrides while orch composes. The one place that touches its private names."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override, OverrideType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict

from .config import read_checked
from .overrides import literal, without_stand_ins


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


def _child(parent: Any, key: Any) -> Any:
    """The node under a key, with no interpolation followed. None if there is no such key."""
    if isinstance(parent, DictConfig) and key in parent.keys():  # noqa: SIM118  # Without keys(), `???` is absent.
        return parent._get_node(key)
    if isinstance(parent, ListConfig) and str(key).isdecimal() and int(key) < len(parent):
        return parent._get_node(int(key))
    return None


def _make_room(parent: Any, key: Any, value: Any, opened: ExitStack) -> None:
    """Let a list replace a mapping and the reverse, and let an empty mapping take any key: none can be a typo."""
    node = _child(parent, key)
    if not OmegaConf.is_config(node) or not isinstance(value, dict | list):
        return
    if isinstance(node, DictConfig) != isinstance(value, dict):
        parent[int(key) if isinstance(parent, ListConfig) else key] = value
    elif isinstance(value, dict):
        if OmegaConf.get_type(node) is dict and not node.keys():
            opened.enter_context(open_dict(node))
        for name, item in value.items():
            _make_room(node, name, item, opened)


@contextmanager
def careful_overriding() -> Iterator[None]:
    """Apply the overrides that Hydra refuses although their meaning is clear. The others keep Hydra's meaning."""
    apply = ConfigLoaderImpl._apply_overrides_to_config

    def apply_each(overrides: list[Override], cfg: DictConfig) -> None:
        forms = Counter(one.key_or_group for one in overrides)
        added = {one.key_or_group for one in overrides if one.is_add() or one.is_force_add()}
        for given in overrides:
            key, value, form = without_stand_ins(given.key_or_group), given.value(), given.type
            value = value if isinstance(value, str) else without_stand_ins(value)
            *path, last = key.split(".")
            parent = cfg
            for name in path:
                parent = _child(parent, name)
            exists = _child(parent, last) is not None
            # Only the last override in each form is left, so `+a=1 a=2 +a=3` comes here as `a=2 +a=3`.
            if forms[given.key_or_group] > 1 and (given.is_add() or (form == OverrideType.CHANGE and not exists)):
                form = OverrideType.FORCE_ADD
            if given.is_delete() and given.package is None and exists and value is None:
                with open_dict(parent):  # To Hydra, a key that holds null or `???` doesn't exist.
                    del parent[int(last) if isinstance(parent, ListConfig) else last]
            elif not (given.is_delete() and given.key_or_group in added and OmegaConf.select(cfg, key) is None):
                with ExitStack() as opened:
                    if not given.is_delete():
                        _make_room(parent, last, value, opened)
                    apply([replace(given, type=form, key_or_group=key, _value=value)], cfg)
            # Hydra goes on to note the line in its own config, where the quoting could break an interpolation.
            given.input_line = literal(given.input_line)

    loader: Any = ConfigLoaderImpl
    loader._apply_overrides_to_config = staticmethod(apply_each)
    try:
        yield
    finally:
        loader._apply_overrides_to_config = staticmethod(apply)


def config_groups() -> list[str]:
    """What Hydra's `list_all_config_groups` gives, without its deep copy of every source for each group."""
    hydra: Any = GlobalHydra.instance().hydra
    options = hydra.config_loader.repository.get_group_options
    folders = [""]
    for parent in folders:
        folders += [f"{parent}/{name}".lstrip("/") for name in options(parent, ObjectType.GROUP)]
    return [folder for folder in folders[1:] if options(folder, ObjectType.CONFIG)]
