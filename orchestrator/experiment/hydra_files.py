"""How Hydra and OmegaConf work while orch composes. The one place that touches their private names."""

import copy
import functools
import inspect
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import hydra
import hydra.errors
import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.version import _UNSPECIFIED_
from omegaconf import AnyNode, DictConfig, ListConfig, OmegaConf, ValueNode, open_dict
from omegaconf._utils import get_yaml_loader
from omegaconf.basecontainer import BaseContainer

from .config import Loader
from .interpolations import Place, Unsure
from .overrides import literal, without_stand_ins
from .readings import Readings

UNSPECIFIED = _UNSPECIFIED_
"""The `version_base` of a project that gives none."""


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def file_source() -> Any:
    """The class that reads config files. Hydra's plugin scan runs its module anew, so an import may get a dead copy."""
    Plugins.instance()
    return SourcesRegistry.instance().resolve("file")


@functools.cache
def _quick_loader() -> Any:
    """OmegaConf's reading of YAML, on libyaml's parser."""
    theirs = get_yaml_loader()
    tables = {name: getattr(theirs, name) for name in ("yaml_implicit_resolvers", "yaml_constructors")}

    def construct_mapping(loader: Any, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        if len(set(keys)) < len(keys):
            raise Unsure
        return yaml.constructor.SafeConstructor.construct_mapping(loader, node, deep)

    return type("QuickLoader", (Loader,), {**tables, "construct_mapping": construct_mapping})


def _parse(text: str) -> Any:
    """What the file holds, or None to have OmegaConf read it. The two parsers differ on tabs, tags and the like."""
    if re.search(r"[^ -~\n]|(^|[\s,\[{])[!?%](?!\?\?)|[\[{].*[^\s?]\?", re.sub(r"(?m)^ *#.*", "", text)):
        return None
    try:
        return yaml.load(text, Loader=_quick_loader())
    except Exception:
        return None


@contextmanager
def careful_reading(readings: Readings | None = None) -> Iterator[None]:
    """Check each file that Hydra loads, once, and set aside any Hydra that the caller has initialised."""
    reader, seen = file_source(), readings or Readings()
    load_config, list_folder = reader.load_config, reader.list

    def file_of(source: ConfigSource, config_path: str) -> str:
        return os.path.join(source.path, source._normalize_file_name(config_path))

    def load_checked(source: ConfigSource, config_path: str) -> ConfigResult:
        path = file_of(source, config_path)
        text = seen.text(path) if seen.ask(os.path.isfile, path) else ""
        if text not in seen.parsed:
            seen.parsed[text] = _parse(text)
        if isinstance(data := seen.parsed[text], dict):
            result = ConfigResult(source.provider, f"{source.scheme()}://{source.path}", OmegaConf.create(data), {})
        else:
            result = load_config(source, config_path)
        # Behind a byte order mark, Hydra misses the `# @package` line and puts the keys in the wrong place.
        result.header = ConfigSource._get_header_dict(text[:512])
        return result

    def watched(method: Any, question: Any, path_of: Any) -> Any:
        def answer(source: ConfigSource, config_path: str) -> bool:
            found = seen.ask(question, path_of(source, config_path))
            return method(source, config_path) if ".." in config_path else found

        return answer

    def folder_of(source: ConfigSource, config_path: str) -> str:
        return os.path.join(source.path, config_path)

    def list_watched(source: ConfigSource, config_path: str, results_filter: Any) -> list[str]:
        seen.watch_folder(folder_of(source, config_path))
        return list_folder(source, config_path, results_filter)

    theirs = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with (
            _replaced(reader, "load_config", load_checked),
            _replaced(reader, "list", list_watched),
            _replaced(reader, "is_config", watched(reader.is_config, os.path.isfile, file_of)),
            _replaced(reader, "is_group", watched(reader.is_group, os.path.isdir, folder_of)),
        ):
            yield
    finally:
        GlobalHydra.instance().hydra = theirs


@contextmanager
def initialized(folder: str, readings: Readings, version_base: Any, job_name: str) -> Iterator[None]:
    """Hydra, ready to compose from the folder, with nothing to say about migrating to its next version."""
    get_resolver = OmegaConf._get_resolver

    def noted_resolver(name: str) -> Any:
        readings.used_resolvers = True
        return get_resolver(name)

    with careful_reading(readings), warnings.catch_warnings():
        warnings.simplefilter("ignore", getattr(hydra.errors, "Hydra14MigrationWarning", FutureWarning))
        if version_base is UNSPECIFIED or version_base == "1.1":
            warnings.filterwarnings("ignore", r"(?s).*(hydra\.cc/docs/\S*upgrades|version_base)")
        with (
            hydra.initialize_config_dir(folder, job_name=job_name, version_base=version_base),
            _replaced(OmegaConf, "_get_resolver", staticmethod(noted_resolver)),
        ):
            yield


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

    with _replaced(ConfigLoaderImpl, "_apply_overrides_to_config", staticmethod(apply_each)):
        yield


def apply_overrides(cfg: DictConfig, overrides: list[str]) -> None:
    """Hydra's last step of composing."""
    with careful_overriding():
        ConfigLoaderImpl._apply_overrides_to_config(OverridesParser.create().parse_overrides(overrides), cfg)


def parsed_value(text: str) -> Any:
    """The value of an override, by Hydra's parser. Functions are left out: `shuffle(...)` has no one value."""
    if "(" in text and re.match(r"""[^"']*\(|[\[{]""", text):
        raise Unsure
    override = OverridesParser.create().parse_override(f"key={text}")
    if override.is_sweep_override():
        raise Unsure
    return override.value()


def group_test(config_name: str) -> Callable[[str], bool]:
    """Whether Hydra takes a key for a group. That covers empty folders, and those on `hydra.searchpath`."""
    running: Any = GlobalHydra.instance().hydra
    _, repository = running.config_loader._parse_overrides_and_create_caching_repo(config_name, [])
    return repository.group_exists


def config_groups() -> list[str]:
    """What Hydra's `list_all_config_groups` gives, without its deep copy of every source for each group."""
    running: Any = GlobalHydra.instance().hydra
    options = running.config_loader.repository.get_group_options
    folders = [""]
    for parent in folders:
        folders += [f"{parent}/{name}".lstrip("/") for name in options(parent, ObjectType.GROUP)]
    return [folder for folder in folders[1:] if options(folder, ObjectType.CONFIG)]


@dataclass(slots=True)
class Rule:
    """What a structured config, or a flag, asks of one node."""

    convert: Callable[[Any], Any] | None = None
    convert_list: Callable[[list[Any]], Any] | None = None
    takes_keys: bool = False
    locked: bool = False


def _merged_list(node: Any, items: list[Any]) -> Any:
    node = copy.deepcopy(node)
    node.merge_with(items)
    return OmegaConf.to_container(node)


def rules_of(node: Any, place: Place = ()) -> dict[Place, Rule]:
    """The nodes that are more than plain data."""
    about, rules = node._metadata, {}
    locked = any(on is not None and (place or (flag, on) != ("struct", True)) for flag, on in about.flags.items())
    if not isinstance(node, BaseContainer):
        if locked or type(node) is not AnyNode or isinstance(node._value(), Enum):
            is_typed = isinstance(node, ValueNode) and type(node) is not AnyNode
            rules[place] = Rule(node.validate_and_convert if is_typed else None, locked=locked)
        return rules
    is_open = about.element_type is Any and (isinstance(node, ListConfig) or about.key_type in (Any, str))
    content = node._value()
    if locked or not is_open or about.ref_type is not Any or about.object_type not in (dict, list):
        is_flat = isinstance(content, list) and about.element_type in (Any, int, float, str, bool)
        rules[place] = Rule(None, functools.partial(_merged_list, node) if is_flat else None, is_open, locked)
    if isinstance(content, dict | list):
        for key, child in content.items() if isinstance(content, dict) else enumerate(content):
            rules.update(rules_of(child, (*place, key)))
    return rules


@functools.lru_cache(maxsize=256)
def _unwrapped(wrapper: Any) -> tuple[Any, bool, bool]:
    inside = inspect.getclosurevars(wrapper).nonlocals
    return inside["resolver"], inside["use_cache"], inside["pass_parent"] or inside["pass_node"] or inside["pass_root"]


def resolver_named(name: str) -> tuple[Any, bool, bool]:
    """The function that was registered, whether OmegaConf caches its answers, and whether it is given the config."""
    try:
        return _unwrapped(BaseContainer._resolvers[name])
    except KeyError:  # It is unknown, or of the kind before OmegaConf 2.1.
        raise Unsure from None
