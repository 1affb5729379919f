"""Changes to other packages that last as long as a run, which may be one of many in a notebook."""

import sys
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack
from functools import wraps
from types import ModuleType
from typing import Any

from .startup.orch_hooks import HookFinder


def loaded_modules(skip: Container[str] = ()) -> Iterator[tuple[str, ModuleType, dict[str, Any]]]:
    """Each imported module with its name and its globals, without making a lazy one load."""
    for name, module in sys.modules.copy().items():
        if name not in skip and issubclass(type(module), ModuleType):
            yield name, module, object.__getattribute__(module, "__dict__")


def replace(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute until the stack closes."""
    if name in vars(owner):
        stack.callback(setattr, owner, name, vars(owner)[name])
    else:
        stack.callback(delattr, owner, name)
    setattr(owner, name, value)


def wrap_method(stack: ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper` called in a method's place, with the method before its arguments."""
    original = getattr(owner, name)

    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    replace(stack, owner, name, method)


def wrap_everywhere(
    stack: ExitStack, module: ModuleType, name: str, wrap: Callable[[Any], Any]
) -> None:
    """Wrap a module's function, also where `from module import name` has already copied it."""
    original = getattr(module, name)
    wrapped = wrap(original)
    for _, importer, its_globals in loaded_modules():
        if its_globals.get(name) is original:
            replace(stack, importer, name, wrapped)


def when_imported(stack: ExitStack, module: str, action: Callable[[], object]) -> None:
    """Act once the module is imported, which may be at once, unless the stack closes first."""
    if sys.modules.get(module):
        action()
        return
    pending = [action]

    def act_once(_: str) -> None:
        if pending:
            pending.pop()()

    finder = HookFinder([module], act_once)
    sys.meta_path.insert(0, finder)
    stack.callback(sys.meta_path.remove, finder)
    stack.callback(pending.clear)  # A module that was found already may be loaded later.
