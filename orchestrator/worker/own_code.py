"""Importing a snapshot's code in a process that has the project's, for as long as an XP is used."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType

from . import patches
from .redirect import PROJECT_VARIABLE, SNAPSHOT_VARIABLE, Redirect, active
from .switch import use_snapshot

_STAYING = ("orchestrator", "__main__")


def _take_out(redirect: Redirect) -> dict[str, ModuleType]:
    """Forget the modules of the project and of the snapshot, and return them."""
    taken = {}
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name.partition(".")[0] not in _STAYING:
            facts = object.__getattribute__(module, "__dict__")
            is_namespace = type(facts.get("__path__")).__name__ == "_NamespacePath"
            places = list(facts["__path__"]._path) if is_namespace else [facts.get("__file__")]
            paths = [place for place in places if isinstance(place, str) and os.path.isabs(place)]
            if any(redirect.original_of(path) or redirect.copy_of(path) for path in paths):
                taken[name] = sys.modules.pop(name)
    return taken


def _allow_registering_again(stack: ExitStack) -> None:
    """The project's modules may have registered the resolvers that their older selves are about to."""
    from omegaconf import OmegaConf
    from omegaconf.basecontainer import BaseContainer

    patches.replace(stack, BaseContainer, "_resolvers", dict(BaseContainer._resolvers))
    patches.replace(
        stack,
        OmegaConf,
        "register_new_resolver",
        partial(OmegaConf.register_new_resolver, replace=True),
    )


def _restore_variables(before: dict[str, str | None]) -> None:
    for name, value in before.items():
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = value


@contextmanager
def importing_from(
    snapshot: Path | None, root: Path, modules: dict[str, ModuleType] | None = None
) -> Iterator[None]:
    """With None, nothing changes. `modules` keeps what was imported inside, for the next time."""
    current = active()
    if snapshot is None or (current and current.orch_snapshot == str(snapshot)):
        yield
        return
    redirect, modules = Redirect(str(root), str(snapshot)), {} if modules is None else modules
    with ExitStack() as stack:
        variables = (SNAPSHOT_VARIABLE, PROJECT_VARIABLE, "PYTHONPATH")
        stack.callback(_restore_variables, {name: os.environ.get(name) for name in variables})
        stack.callback(sys.modules.update, _take_out(redirect))
        stack.callback(lambda: modules.update(_take_out(redirect)))
        stack.callback(sys.path_importer_cache.clear)
        _allow_registering_again(stack)
        use_snapshot(redirect)
        stack.callback(sys.meta_path.remove, redirect)
        stack.callback(sys.path_hooks.remove, redirect)
        sys.modules.update(modules)
        yield
