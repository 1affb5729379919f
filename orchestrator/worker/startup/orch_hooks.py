"""Calling orch's hooks as their libraries are imported.

Every Python of a command runs this, so it imports nothing that takes time, and nothing of orch
until a hook is due.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

_stacks: list = []
"""What would undo the hooks, which last as long as the process."""


def _call_hook(library: str, hook: str) -> None:
    from contextlib import ExitStack

    module, _, name = hook.partition(":")
    try:
        function = getattr(import_module(module), name)
    except (ImportError, SyntaxError) as error:  # The command may use a Python of its own.
        if not library.startswith("torch."):
            print(
                f"warning: orch can't record or resume what {library} trains, since "
                f"{sys.executable} can't import orch ({error}). Install orch there.",
                file=sys.stderr,
            )
        return
    _stacks.append(ExitStack())
    function(_stacks[-1])


class HookFinder:
    """Finds these modules as Python would, and calls `after` with the name of each that has run."""

    def __init__(self, modules: Iterable[str], after: Callable[[str], None]) -> None:
        self._modules = set(modules)
        self._after = after

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        self._modules.remove(name)  # So the search below passes this finder by.
        try:
            spec = find_spec(name)
        finally:
            self._modules.add(name)
        if spec is None or spec.loader is None:
            return spec
        original = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            original(module)
            if module.__name__ == name:
                self._after(name)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def install(hooks: dict[str, str]) -> None:
    """In a command's Python: call the hook of each library, a MODULE:FUNCTION, after its import."""
    sys.meta_path.insert(0, HookFinder(hooks, lambda library: _call_hook(library, hooks[library])))
