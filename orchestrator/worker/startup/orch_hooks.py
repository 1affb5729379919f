"""In a command's Python: calls orch's hooks as their libraries are imported.

Every Python of a command runs this, so it imports nothing that takes time, and nothing of orch
until a hook is due.
"""

import sys
from importlib import import_module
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
    """Finds the libraries in `hooks` as Python would, and has each one's hook called after it."""

    def __init__(self, hooks: dict) -> None:
        self._hooks = hooks

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        hook = self._hooks.pop(name, None)  # So the search below passes this finder by.
        if hook is None:
            return None
        try:
            spec = find_spec(name)
        finally:
            self._hooks[name] = hook
        if spec is None or spec.loader is None:
            return spec
        original = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            original(module)
            if module.__name__ == name:
                _call_hook(name, hook)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
