"""How Hydra and OmegaConf work while orch composes. The one place that touches their private names."""

import copy
import functools
import inspect
import itertools
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import hydra
import hydra.errors
from hydra._internal import defaults_list
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.default_element import ConfigDefault, GroupDefault
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override, OverrideType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.version import _UNSPECIFIED_
from omegaconf import AnyNode, Container, DictConfig, ListConfig, Node, OmegaConf, ValueNode
from omegaconf._utils import get_yaml_loader
from omegaconf.basecontainer import BaseContainer

from ..errors import UsageError
from ..experiment.config import ABSENT, value_at
from ..experiment.expansion import Expansion
from .fast.interpolations import Place, Unsure, compiled
from .readings import Readings

UNSPECIFIED = _UNSPECIFIED_
"""The `version_base` of a project that gives none."""
_NEUTRAL_DEFAULTS = "orch_defaults"
"""The file of settings that `orch init` writes."""
_RECIPE_DEFAULTS = "recipe_defaults"
"""The built-in file of the settings that the recipes were tuned with."""
_MEASURE_EVERY = 200
_apply_overrides = ConfigLoaderImpl._apply_overrides_to_config
_yaml_loader = functools.cache(get_yaml_loader)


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


class _Refusal(BaseException):
    """Carries an error out through OmegaConf, which would swallow or reword an Exception."""


@contextmanager
def limited_expansion() -> Iterator[None]:
    """Refuse a config that expands past the limits, where it is resolved before orch gets to see it.

    Merging resolves each value that a later file or override replaces. Measuring takes time too, so a config is
    measured only when resolving goes on and on.
    """
    resolve, calls = Container.resolve_parse_tree, itertools.count(1)

    def resolve_counted(container: Container, *args: Any, **kwargs: Any) -> Any:
        if next(calls) % _MEASURE_EVERY == 0:
            try:
                Expansion(OmegaConf.to_container(container._get_root()) or {})
            except UsageError as error:
                raise _Refusal(error) from None
        return resolve(container, *args, **kwargs)

    try:
        with _replaced(Container, "resolve_parse_tree", resolve_counted):
            yield
    except _Refusal as refusal:
        raise refusal.args[0] from None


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
            limited_expansion(),
            _replaced(reader, "load_config", load_checked),
            _replaced(reader, "list", list_watched),
            _replaced(reader, "is_config", watched(reader.is_config, os.path.isfile, file_of)),
            _replaced(reader, "is_group", watched(reader.is_group, os.path.isdir, folder_of)),
        ):
            yield
    finally:
        GlobalHydra.instance().hydra = theirs


@contextmanager
def initialized(
    folder: str, readings: Readings, version_base: Any, job_name: str
) -> Iterator[None]:
    """Hydra, ready to compose from the folder, with nothing to say about migrating to its next version."""
    get_resolver = OmegaConf._get_resolver

    def noted_resolver(name: str) -> Any:
        readings.used_resolvers |= name not in ("now", "hydra", "python_version")
        return get_resolver(name)

    with careful_reading(readings), warnings.catch_warnings():
        warnings.simplefilter(
            "ignore", getattr(hydra.errors, "Hydra14MigrationWarning", FutureWarning)
        )
        if version_base is UNSPECIFIED or version_base == "1.1":
            warnings.filterwarnings("ignore", r"(?s).*(hydra\.cc/docs/\S*upgrades|version_base)")
        with (
            hydra.initialize_config_dir(folder, job_name=job_name, version_base=version_base),
            _replaced(OmegaConf, "_get_resolver", staticmethod(noted_resolver)),
        ):
            yield


def child(parent: Any, key: Any) -> Any:
    """The node under a key, with no interpolation followed. None if there is no such key."""
    if isinstance(parent, DictConfig) and key in parent.keys():  # noqa: SIM118  # Without keys(), `???` is absent.
        return parent._get_node(key)
    if isinstance(parent, ListConfig) and str(key).isdecimal() and int(key) < len(parent):
        return parent._get_node(int(key))
    return None


def apply_one(given: Override, form: OverrideType, key: str, value: Any, cfg: DictConfig) -> None:
    _apply_overrides([replace(given, type=form, key_or_group=key, _value=value)], cfg)


def overriding_with(
    apply: Callable[[list[Override], DictConfig], None],
) -> AbstractContextManager[None]:
    return _replaced(ConfigLoaderImpl, "_apply_overrides_to_config", staticmethod(apply))


def copy_of(node: Any, parent: Any) -> Any:
    """What `copy.deepcopy` gives for a node, in a tenth of the time."""
    twin, about = object.__new__(type(node)), object.__new__(type(node._metadata))
    vars(about).update(vars(node._metadata))
    about.flags = dict(about.flags)
    about.resolver_cache = (
        copy.deepcopy(about.resolver_cache) if about.resolver_cache else defaultdict(dict)
    )
    state = vars(twin)
    state.update(vars(node), _metadata=about, _parent=parent, _flags_cache=None)
    content = state.get("_content")
    if type(content) is dict:
        state["_content"] = {key: copy_of(item, twin) for key, item in content.items()}
    elif type(content) is list:
        state["_content"] = [copy_of(item, twin) for item in content]
    elif isinstance(content, Node):
        state["_content"] = copy_of(content, twin)
    return twin


_BLANKS: dict[type, Node] = {dict: DictConfig({}), list: ListConfig([])}
_BLANKS |= dict.fromkeys((str, int, float, bool, type(None)), AnyNode(None))


def _created(data: Any, key: Any = None, parent: Any = None) -> Any:
    """What `OmegaConf.create` gives for plain data."""
    node = copy_of(_BLANKS[type(data)], parent)
    node._metadata.key = key
    if type(data) is dict:
        if not all(type(name) is str for name in data):
            raise Unsure
        node._content.update({name: _created(item, name, node) for name, item in data.items()})
    elif type(data) is list:
        node._content.extend([_created(item, index, node) for index, item in enumerate(data)])
    else:
        if type(data) is str and "${" in data:
            compiled(data)
        node._val = data
    return node


@contextmanager
def shortcuts(readings: Readings) -> Iterator[None]:
    """Spare Hydra the work that it would repeat, or do for nothing. The result is the same."""
    load, create_map = OmegaConf.load, defaults_list._create_interpolation_map

    def load_once(file: Any) -> Any:
        if not hasattr(file, "seek"):
            return load(file)
        start = file.tell()
        with suppress(Exception):
            readings.watch_file(
                os.fspath(file.name)
            )  # It may come from a package on `hydra.searchpath`.
            if isinstance(data := readings.parsed(file.read(), _yaml_loader()), dict):
                return _created(data)
        file.seek(start)
        return load(file)

    def map_if_needed(overrides: Any, defaults: list[Any], self_added: bool) -> Any:
        return (
            create_map(overrides, defaults, self_added)
            if "${" in repr((defaults, overrides.known_choices))
            else None
        )

    def deep_copy(node: Node, memo: Any) -> Any:
        return copy_of(node, node._parent)

    with ExitStack() as stack:
        stack.enter_context(_replaced(OmegaConf, "load", staticmethod(load_once)))
        stack.enter_context(_replaced(defaults_list, "_create_interpolation_map", map_if_needed))
        for kind in (DictConfig, ListConfig, AnyNode):
            stack.enter_context(_replaced(kind, "__deepcopy__", deep_copy))
        yield


def whole_repository(config_name: str) -> Any:
    """All that Hydra finds. That covers empty folders, structured configs, and what is on `hydra.searchpath`."""
    running: Any = GlobalHydra.instance().hydra
    return running.config_loader._parse_overrides_and_create_caching_repo(config_name, [])[1]


def _recipe_last(entries: list[Any], after_self: bool) -> list[Any]:
    """With `solver` after `model`, since Hydra lets an entry override only the groups before it."""
    is_group = {
        id(one): one.group
        for one in entries
        if isinstance(one, GroupDefault) and one.package is None
    }
    last = [one for one in entries if isinstance(one, GroupDefault) and one.override]
    plain = [one for one in entries if not (isinstance(one, GroupDefault) and one.override)]
    plain += [] if any(one.is_self() for one in plain) else [ConfigDefault(path="_self_")]
    moved = [
        one for group in ("model", "solver") for one in plain if is_group.get(id(one)) == group
    ]
    cut = max(
        index for index, one in enumerate(plain) if (one.is_self() and after_self) or one in moved
    )
    return [
        *(one for one in plain[: cut + 1] if one not in moved),
        *moved,
        *plain[cut + 1 :],
        *last,
    ]


def _with_recipe_defaults(entries: list[Any], is_default: bool) -> list[Any]:
    """The entries, with the settings that the recipes were tuned with if the project's own are the neutral ones.

    They win over the primary config, unless the recipe is the project's default, for which that config was written.
    """
    names = [entry.group if isinstance(entry, GroupDefault) else entry.path for entry in entries]
    if _NEUTRAL_DEFAULTS not in names:
        return entries
    place = names.index(_NEUTRAL_DEFAULTS) + 1 if is_default else names.index("model")
    return [*entries[:place], ConfigDefault(path=_RECIPE_DEFAULTS), *entries[place:]]


@contextmanager
def lending(folder: str, primary: str, solver: str | None, lent: Collection[str]) -> Iterator[None]:
    """Let Hydra find in `folder` the options of `solver` and `model` that it finds nowhere else.

    A search path would come before the project's structured configs. If an override chooses a `solver` of `lent`,
    its defaults win over the primary config's, wherever that has `_self_`. `lm` also brings its own models.
    """
    source, find = file_source()("orch", f"file://{folder}"), ConfigRepository._find_object_source
    load, options = ConfigRepository.load_config, ConfigRepository.get_group_options

    def find_too(self: Any, config_path: str, object_type: Any) -> Any:
        found = find(self, config_path, object_type)
        if object_type != ObjectType.CONFIG or not config_path.startswith(
            ("solver/", "model/", _RECIPE_DEFAULTS)
        ):
            return found
        is_lms = solver == "lm" and solver in lent and config_path.startswith("model/")
        return source if (found is None or is_lms) and source.is_config(config_path) else found

    def options_too(
        self: Any, group_name: str, results_filter: Any = ObjectType.CONFIG
    ) -> list[str]:
        more = source.list(group_name, results_filter) if group_name in ("solver", "model") else []
        return sorted({*options(self, group_name, results_filter), *more})

    def load_in_order(self: Any, config_path: str) -> Any:
        nonlocal solver
        result = load(self, config_path)
        if result and result.defaults_list and config_path == primary:
            chosen = {
                one.group: one for one in result.defaults_list if isinstance(one, GroupDefault)
            }
            default = str(getattr(chosen.get("solver"), "value", None))
            if (solver := solver or default) in lent and {"solver", "model"} <= chosen.keys():
                entries = _recipe_last(result.defaults_list, after_self=solver != default)
                result.defaults_list = _with_recipe_defaults(entries, is_default=solver == default)
                if solver == "lm" != default:
                    chosen["model"].value = "tiny"
        return result

    with (
        _replaced(ConfigRepository, "_find_object_source", find_too),
        _replaced(ConfigRepository, "get_group_options", options_too),
        _replaced(ConfigRepository, "load_config", load_in_order),
    ):
        yield


@contextmanager
def noting_files_with(key: str) -> Iterator[set[str]]:
    """Collect the names of the configs that set a dotted key, among those that Hydra merges meanwhile."""
    load, names = ConfigLoaderImpl._load_single_config, set[str]()

    def load_noted(self: Any, default: Any, repo: Any) -> ConfigResult:
        result = load(self, default, repo)
        if value_at(OmegaConf.to_container(result.config), key) is not ABSENT:
            names.add(default.config_path)
        return result

    with _replaced(ConfigLoaderImpl, "_load_single_config", load_noted):
        yield names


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
    locked = any(
        on is not None and (place or (flag, on) != ("struct", True))
        for flag, on in about.flags.items()
    )
    if not isinstance(node, BaseContainer):
        if locked or type(node) is not AnyNode or isinstance(node._value(), Enum):
            is_typed = isinstance(node, ValueNode) and type(node) is not AnyNode
            rules[place] = Rule(node.validate_and_convert if is_typed else None, locked=locked)
        return rules
    is_open = about.element_type is Any and (
        isinstance(node, ListConfig) or about.key_type in (Any, str)
    )
    content = node._value()
    if locked or not is_open or about.ref_type is not Any or about.object_type not in (dict, list):
        is_flat = isinstance(content, list) and about.element_type in (Any, int, float, str, bool)
        rules[place] = Rule(
            None, functools.partial(_merged_list, node) if is_flat else None, is_open, locked
        )
    if isinstance(content, dict | list):
        for key, child in content.items() if isinstance(content, dict) else enumerate(content):
            rules.update(rules_of(child, (*place, key)))
    return rules


@functools.lru_cache(maxsize=256)
def _unwrapped(wrapper: Any) -> tuple[Any, bool, bool]:
    inside = inspect.getclosurevars(wrapper).nonlocals
    return (
        inside["resolver"],
        inside["use_cache"],
        inside["pass_parent"] or inside["pass_node"] or inside["pass_root"],
    )


def resolver_named(name: str) -> tuple[Any, bool, bool]:
    """The function that was registered, whether OmegaConf caches its answers, and whether it is given the config."""
    try:
        return _unwrapped(BaseContainer._resolvers[name])
    except KeyError:  # It is unknown, or of the kind before OmegaConf 2.1.
        raise Unsure from None


@contextmanager
def quick_dora_start() -> Iterator[None]:
    """Importing a `@hydra_main` module composes its defaults and lists its groups. This makes that quick."""
    theirs = Hydra.list_all_config_groups

    def listing(hydra: Hydra, parent: str = "") -> list[str]:
        return theirs(hydra, parent) if parent else config_groups()  # type: ignore[return-value]

    with careful_reading(), _replaced(Hydra, "list_all_config_groups", listing):
        yield
