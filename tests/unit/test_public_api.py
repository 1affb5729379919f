"""The names that `orchestrator` exports: they load lazily, and document their arguments."""

import inspect
import re
import subprocess
import sys

import pytest

import orchestrator


def arguments_of(public):
    """The names that a caller passes. A section "Keyword Args:" stands for `**keywords`."""
    function = public.__init__ if inspect.isclass(public) else public
    if not getattr(function, "__module__", "").startswith("orchestrator"):
        return list(getattr(public, "_fields", ()))  # A named tuple takes them in `__new__`.
    parameters = inspect.signature(function).parameters.values()
    if "Keyword Args:" in public.__doc__:
        parameters = [item for item in parameters if item.kind is not item.VAR_KEYWORD]
    return [parameter.name for parameter in parameters if parameter.name != "self"]


@pytest.mark.parametrize("name", orchestrator.__all__)
def test_a_public_name_has_a_docstring_that_describes_each_argument(name):
    public = getattr(orchestrator, name)
    docstring = public.__doc__ or ""
    assert docstring and not docstring.startswith(f"{name}("), "It has no docstring of its own."
    if inspect.isclass(public):
        docstring += f"\n{public.__init__.__doc__}"
    # In Google's style: `name: text`, or `first, second: text`, with stars where they apply.
    entries = re.findall(r"(?m)^\s+((?:\*{0,2}\w+,\s+)*\*{0,2}\w+): ", docstring)
    described = set(re.findall(r"\w+", " ".join(entries)))
    assert [argument for argument in arguments_of(public) if argument not in described] == []


def test_the_package_lists_its_names_with_the_standard_library_alone():
    code = (
        "import sys; before = set(sys.modules)\n"
        "import orchestrator; assert 'Solver' in dir(orchestrator)\n"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    )
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert set(imported) - sys.stdlib_module_names == {"orchestrator"}


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="has no attribute 'Solvr'"):
        _ = orchestrator.Solvr
