"""Reading a Dora project's `main` from its source, since importing it costs seconds for torch.

The source is believed only if the decorator is Dora's own, its paths are literals, and the module
does nothing to `main` that could move its XPs but assign a literal to `main.dora.dir`.
"""

import ast
from dataclasses import dataclass
from pathlib import Path

MAX_BYTES = 1 << 20
_POSITIONAL_PARAMETERS = {
    "hydra_main": ("config_name", "config_path"),
    "argparse_main": ("parser",),
}
_PLACE_SETTINGS = ("dir", "xps", "history")


@dataclass
class MainDeclaration:
    """How `main` is decorated."""

    takes_flags: bool
    config_name: str | None
    config_path: str | None
    dir: str | None
    """The XP folder, if the code sets it."""


class _MustBeRun(Exception):
    """Only importing the module can tell."""


def _literal_path(node: ast.expr) -> str:
    """The text of a string literal, or of `Path` of one."""
    match node:
        case ast.Call(func, [argument]) if ast.unparse(func) in ("Path", "pathlib.Path"):
            return _literal_path(argument)
        case ast.Constant(str(text)):
            return text
    raise _MustBeRun


def _is_imported_from_elsewhere(tree: ast.Module, name: str) -> bool:
    """Whether the name is imported from another package than Dora, as a wrapper would be."""
    return any(
        (alias.asname or alias.name) == name
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom)
        and (node.level or (node.module or "").partition(".")[0] != "dora")
        for alias in node.names
    )


def _decorator_of_main(tree: ast.Module) -> tuple[str, dict[str | None, ast.expr]]:
    """The name of Dora's decorator on `main`, and its arguments by name."""
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    match [function.decorator_list for function in functions if function.name == "main"]:
        case [[ast.Call(func, positional, keywords)]]:
            name = ast.unparse(func).removeprefix("dora.")
        case _:
            raise _MustBeRun
    if name not in _POSITIONAL_PARAMETERS or _is_imported_from_elsewhere(tree, name):
        raise _MustBeRun
    arguments: dict[str | None, ast.expr] = {keyword.arg: keyword.value for keyword in keywords}
    arguments.update(zip(_POSITIONAL_PARAMETERS[name], positional, strict=False))
    if arguments.keys() & {None, "xps", "history"}:  # None stands for **kwargs.
        raise _MustBeRun
    return name, arguments


def _assignments_of_dir(tree: ast.Module) -> list[ast.Assign]:
    return [
        statement
        for statement in tree.body
        if isinstance(statement, ast.Assign)
        and [ast.unparse(target) for target in statement.targets] == ["main.dora.dir"]
    ]


def _has_other_uses_of_main(tree: ast.Module) -> bool:
    """Whether the module uses `main` in a way that might change where its XPs go."""
    harmless: set[ast.AST] = set()
    for assignment in _assignments_of_dir(tree):
        harmless.update(ast.walk(assignment.targets[0]))
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            harmless.add(node.func)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "main.dora":
            if node.attr not in _PLACE_SETTINGS or isinstance(node.ctx, ast.Load):
                harmless.update(ast.walk(node))
        elif isinstance(node, ast.Attribute) and node.attr.startswith("get_"):
            harmless.add(node.value)
    uses = {node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == "main"}
    return not uses <= harmless


def _declaration_in(tree: ast.Module) -> MainDeclaration:
    decorator, arguments = _decorator_of_main(tree)
    if _has_other_uses_of_main(tree):
        raise _MustBeRun
    config_name, config_path, folder = (
        _literal_path(arguments[name]) if name in arguments else None
        for name in ("config_name", "config_path", "dir")
    )
    for assignment in _assignments_of_dir(tree):
        folder = _literal_path(assignment.value)
    return MainDeclaration(decorator == "argparse_main", config_name, config_path, folder)


def read_declaration(file: Path) -> MainDeclaration | None:
    """How the module in this file declares its `main`. None if only importing it can tell."""
    try:
        if file.stat().st_size > MAX_BYTES:
            return None
        return _declaration_in(ast.parse(file.read_bytes()))
    except (_MustBeRun, OSError, SyntaxError, ValueError, RecursionError):
        return None
