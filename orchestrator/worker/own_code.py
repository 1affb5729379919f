"""Importing an XP's own code from its snapshot, in a process that has imported today's project."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType

from . import patches
from .redirect import Redirect, active
from .switch import VARIABLES, use_snapshot, use_workspace
from .workspaces import temporary_workspace

_NEVER_REPLACED = ("orchestrator", "__main__")


def _forget_modules(redirect: Redirect) -> dict[str, ModuleType]:
    """Take the modules of the project and of the snapshot out of `sys.modules`, and return them."""
    forgotten = {}
    for name, _, its_globals in patches.loaded_modules():
        if name.partition(".")[0] in _NEVER_REPLACED:
            continue
        is_namespace = type(its_globals.get("__path__")).__name__ == "_NamespacePath"
        places = its_globals["__path__"]._path if is_namespace else [its_globals.get("__file__")]
        paths = [place for place in places if isinstance(place, str) and os.path.isabs(place)]
        if any(redirect.original_of(path) or redirect.copy_of(path) for path in paths):
            forgotten[name] = sys.modules.pop(name)
    return forgotten


def allow_registering_resolvers_again(stack: ExitStack) -> None:
    """Let code register the resolvers that another copy of it has, until the stack closes."""
    from omegaconf import OmegaConf
    from omegaconf.basecontainer import BaseContainer

    from ..config.nodes import REGISTERING_METHODS

    patches.replace(stack, BaseContainer, "_resolvers", dict(BaseContainer._resolvers))
    for name in REGISTERING_METHODS:
        patches.replace(stack, OmegaConf, name, partial(getattr(OmegaConf, name), replace=True))


def _restore_variables(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = value


@contextmanager
def importing_from(
    snapshot: Path | None,
    root: Path,
    modules: dict[str, ModuleType] | None = None,
    for_attempt: bool = False,
) -> Iterator[None]:
    """Import the project's modules from a snapshot during the block.

    Args:
        snapshot: The snapshot's folder. With None, nothing changes.
        root: The project's folder.
        modules: Keeps what the block imports, for a later block to use again.
        for_attempt: The block runs an attempt, which has a workspace of its own.
    """
    current = active()
    if snapshot is None or (current and current.orch_snapshot == str(snapshot)):
        yield
        return
    redirect = Redirect(str(root), str(snapshot))
    kept = {} if modules is None else modules
    with ExitStack() as stack:
        stack.callback(_restore_variables, {name: os.environ.get(name) for name in VARIABLES})
        stack.callback(sys.modules.update, _forget_modules(redirect))
        stack.callback(lambda: kept.update(_forget_modules(redirect)))
        stack.callback(sys.path_importer_cache.clear)
        allow_registering_resolvers_again(stack)
        use_snapshot(redirect)
        if not for_attempt and (workspace := temporary_workspace(root, snapshot)):
            use_workspace(redirect, workspace)
        stack.callback(sys.meta_path.remove, redirect)
        stack.callback(sys.path_hooks.remove, redirect)
        sys.modules.update(kept)
        yield
