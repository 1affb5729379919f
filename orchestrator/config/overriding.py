"""Applying overrides to Hydra's own config objects."""

from collections import Counter
from contextlib import ExitStack
from typing import Any

from hydra.core.override_parser.types import Override, OverrideType
from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict

from .hydra_files import apply_one, child
from .overrides import literal, without_stand_ins


def _make_room(parent: Any, key: Any, value: Any, opened: ExitStack) -> None:
    """Let a list replace a mapping and the reverse, and let an empty mapping take any key: none can be a typo."""
    node = child(parent, key)
    if not OmegaConf.is_config(node) or not isinstance(value, dict | list):
        return
    if isinstance(node, DictConfig) != isinstance(value, dict):
        parent[int(key) if isinstance(parent, ListConfig) else key] = value
    elif isinstance(value, dict):
        if OmegaConf.get_type(node) is dict and not node.keys():
            opened.enter_context(open_dict(node))
        for name, item in value.items():
            _make_room(node, name, item, opened)


def apply_carefully(overrides: list[Override], cfg: DictConfig) -> None:
    """Apply the overrides that Hydra refuses although their meaning is clear. The others keep Hydra's meaning."""
    forms = Counter(one.key_or_group for one in overrides)
    added = {one.key_or_group for one in overrides if one.is_add() or one.is_force_add()}
    for given in overrides:
        key, value, form = without_stand_ins(given.key_or_group), given.value(), given.type
        value = value if isinstance(value, str) else without_stand_ins(value)
        *path, last = key.split(".")
        parent = cfg
        for name in path:
            parent = child(parent, name)
        exists = child(parent, last) is not None
        # Only the last override in each form is left, so `+a=1 a=2 +a=3` comes here as `a=2 +a=3`.
        if forms[given.key_or_group] > 1 and (
            given.is_add() or (form == OverrideType.CHANGE and not exists)
        ):
            form = OverrideType.FORCE_ADD
        if given.is_delete() and given.package is None and exists and value is None:
            with open_dict(parent):  # To Hydra, a key that holds null or `???` doesn't exist.
                del parent[int(last) if isinstance(parent, ListConfig) else last]
        elif not (
            given.is_delete() and given.key_or_group in added and OmegaConf.select(cfg, key) is None
        ):
            with ExitStack() as opened:
                if not given.is_delete():
                    _make_room(parent, last, value, opened)
                apply_one(given, form, key, value, cfg)
        # Hydra goes on to note the line in its own config, where the quoting could break an interpolation.
        given.input_line = literal(given.input_line)
