"""Applying overrides to a DictConfig as Hydra does, and also some that Hydra refuses."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.types import Override, OverrideType
from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict

from ..experiment.expansion import ExpandedSize
from .nodes import child_node
from .overrides import without_stand_ins


def apply_overrides(overrides: list[Override], cfg: DictConfig, checks_size: bool = False) -> None:
    """Change `cfg` in place. Overrides that Hydra refuses are applied if their meaning is clear.

    With `checks_size`, it is held to the limits on expansion before each override, which may
    resolve the value that it replaces.
    """
    forms_of_key = Counter(override.key_or_group for override in overrides)
    added = {
        override.key_or_group
        for override in overrides
        if override.is_add() or override.is_force_add()
    }
    for index, override in enumerate(overrides):
        if checks_size and index:
            ExpandedSize(OmegaConf.to_container(cfg))
        name, value = override.key_or_group, override.value()
        if not isinstance(value, str):
            value = without_stand_ins(value)
        restored = replace(override, key_or_group=without_stand_ins(name), _value=value)
        if override.is_delete():
            _delete(restored, cfg, may_be_absent=name in added)
        else:
            _set(restored, cfg, has_other_forms=forms_of_key[name] > 1)


def _parent_and_key(cfg: DictConfig, dotted: str) -> tuple[Any, Any]:
    """The node that holds a dotted key, or None, and the key's last part."""
    *path, last = dotted.split(".")
    parent = cfg
    for name in path:
        parent = child_node(parent, name)
    is_index = isinstance(parent, ListConfig) and last.isdecimal()
    return parent, int(last) if is_index else last


def _delete(override: Override, cfg: DictConfig, may_be_absent: bool) -> None:
    """Remove a key. It `may_be_absent` if the override that added it was dropped."""
    parent, key = _parent_and_key(cfg, override.key_or_group)
    is_plain = override.package is None and override.value() is None
    if is_plain and child_node(parent, key) is not None:
        with open_dict(parent):  # To Hydra, a key that holds null or `???` doesn't exist.
            del parent[key]
    elif not (may_be_absent and OmegaConf.select(cfg, override.key_or_group) is None):
        ConfigLoaderImpl._apply_overrides_to_config([override], cfg)


def _set(override: Override, cfg: DictConfig, has_other_forms: bool) -> None:
    """Change or add a key. `has_other_forms` says that other overrides name it too."""
    parent, key = _parent_and_key(cfg, override.key_or_group)
    changes_nothing = override.type == OverrideType.CHANGE and child_node(parent, key) is None
    # Only the last override in each form is left, so `+a=1 a=2 +a=3` comes here as `a=2 +a=3`.
    if has_other_forms and (override.is_add() or changes_nothing):
        override = replace(override, type=OverrideType.FORCE_ADD)
    with ExitStack() as opened:
        if override.type.name != "EXTEND_LIST":
            _make_room(parent, key, override.value(), opened)
        ConfigLoaderImpl._apply_overrides_to_config([override], cfg)


def _make_room(parent: Any, key: Any, value: Any, opened: ExitStack) -> None:
    """Let a list replace a mapping and the reverse, and let an empty mapping take any key."""
    node = child_node(parent, key)
    if not OmegaConf.is_config(node) or not isinstance(value, dict | list):
        return
    if isinstance(node, DictConfig) != isinstance(value, dict):
        parent[key] = value
    elif isinstance(value, dict):
        if OmegaConf.get_type(node) is dict and not node.keys():
            opened.enter_context(open_dict(node))
        for name, item in value.items():
            _make_room(node, name, item, opened)
