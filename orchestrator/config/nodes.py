"""What orch reads from OmegaConf's private state: nodes, their types and flags, and resolvers."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import omegaconf
from omegaconf import AnyNode, DictConfig, ListConfig, OmegaConf, ValueNode
from omegaconf.basecontainer import BaseContainer

from ..experiment.expansion import Place

REGISTERING_METHODS = ["register_new_resolver"]
"""The methods of `OmegaConf` that register a resolver and can replace one, the preferred first."""
if not omegaconf.__version__.startswith("2.3."):
    REGISTERING_METHODS.insert(0, "register_resolver")


def child_node(parent: Any, key: Any) -> Any:
    """The node under a key, with no interpolation followed. None if there is no such key."""
    # Without keys(), a key that holds `???` counts as absent.
    if isinstance(parent, DictConfig) and key in set(parent.keys()):
        return parent._get_node(key)
    if isinstance(parent, ListConfig) and str(key).isdecimal() and int(key) < len(parent):
        return parent._get_node(int(key))
    return None


@dataclass(slots=True)
class Constraint:
    """What a structured config, or a flag, asks of one node."""

    convert: Callable[[Any], Any] | None = None
    """Checks a new scalar, and gives it the node's type."""
    convert_list: Callable[[list[Any]], Any] | None = None
    """The same for a new list of scalars."""
    takes_keys: bool = False
    """Whether any key can be added to it."""
    locked: bool = False
    """Whether it has a flag of its own, such as `readonly`."""


def constraints_of(node: Any, place: Place = ()) -> dict[Place, Constraint]:
    """The constraint of each node, at or below this one, that is more than plain data."""
    metadata = node._metadata
    flags = {flag: value for flag, value in metadata.flags.items() if value is not None}
    locked = bool(flags) and (bool(place) or flags != {"struct": True})
    if not isinstance(node, BaseContainer):
        if type(node) is AnyNode:
            is_plain = not locked and not isinstance(node._value(), Enum)
            return {} if is_plain else {place: Constraint(locked=locked)}
        convert = node.validate_and_convert if isinstance(node, ValueNode) else None
        return {place: Constraint(convert, locked=locked)}
    constraints, content = {}, node._value()
    has_any_keys = isinstance(node, ListConfig) or metadata.key_type in (Any, str)
    takes_keys = has_any_keys and getattr(metadata, "element_type", None) is Any
    is_typed = metadata.ref_type is not Any or metadata.object_type not in (dict, list)
    if locked or is_typed or not takes_keys:
        constraints[place] = Constraint(takes_keys=takes_keys, locked=locked)
        if isinstance(node, ListConfig) and metadata.element_type in (Any, int, float, str, bool):
            constraints[place].convert_list = functools.partial(_merged_list, node)
    if isinstance(content, dict | list):
        for key, child in content.items() if isinstance(content, dict) else enumerate(content):
            constraints |= constraints_of(child, (*place, key))
    return constraints


def _merged_list(node: ListConfig, items: list[Any]) -> Any:
    node = copy.deepcopy(node)
    node.merge_with(items)
    return OmegaConf.to_container(node)


class Resolver(NamedTuple):
    """A resolver as it was registered."""

    function: Callable[..., Any]
    is_cached: bool
    needs_omegaconf: bool
    """Whether it is given the config's nodes, or OmegaConf 2.4 enforces its annotations."""


def resolver_named(name: str) -> Resolver | None:
    """The registered resolver. None if it is unknown, or of the kind before OmegaConf 2.1."""
    wrapper = BaseContainer._resolvers.get(name)
    return _unwrapped(wrapper) if wrapper else None


_wraps: list[Callable[[str, Any], Any]] = []


def as_called(name: str, function: Any) -> Any:
    """A resolver's function, as `wrapping_resolvers` has it called."""
    if _wraps and function and not name.startswith("oc."):
        return _wraps[-1](name, function)
    return function


@contextmanager
def wrapping_resolvers(wrap: Callable[[str, Any], Any]) -> Iterator[None]:
    """In the block, call each resolver but OmegaConf's own as `wrap` gives it."""
    lookup = vars(OmegaConf)["_get_resolver"]
    wrapping = staticmethod(lambda name: as_called(name, lookup.__func__(name)))
    OmegaConf._get_resolver = wrapping  # type: ignore[method-assign]
    _wraps.append(wrap)
    try:
        yield
    finally:
        _wraps.pop()
        OmegaConf._get_resolver = lookup  # type: ignore[method-assign]


@functools.lru_cache(maxsize=256)
def _unwrapped(wrapper: Callable[..., Any]) -> Resolver | None:
    """What OmegaConf was given, from the closure of the function that it made of it."""
    closure = inspect.getclosurevars(wrapper).nonlocals
    if "use_cache" not in closure:
        return None
    takes_nodes = closure["pass_parent"] or closure["pass_node"] or closure["pass_root"]
    is_strict = False
    if "validate_return" in closure:
        on_mismatch = inspect.getclosurevars(closure["validate_return"]).nonlocals[
            "handle_mismatch"
        ]
        is_strict = "error" in inspect.getclosurevars(on_mismatch).nonlocals.values()
    return Resolver(closure["resolver"], closure["use_cache"], takes_nodes or is_strict)
