"""What a Dora project's entry module shows without being imported, which would cost seconds for torch."""

import ast
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

DECORATORS = {"hydra_main": ("config_name", "config_path"), "argparse_main": ("parser",)}
MAX_BYTES = 1 << 20


@dataclass
class Declaration:
    """`main` as it is decorated, in a module that does nothing else to it that could move its XPs."""

    decorator: str
    arguments: dict[str, Any] = field(default_factory=dict)
    dir: str | None = None
    """As set in code."""


def _text(node: ast.expr) -> str:
    """A literal, or `Path` of one. Raises ValueError for anything that must be run to be known."""
    if (
        isinstance(node, ast.Call)
        and ast.unparse(node.func) in ("Path", "pathlib.Path")
        and len(node.args) == 1
    ):
        node = node.args[0]
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    raise ValueError


def _declaration(tree: ast.Module) -> Declaration:
    [function] = [
        node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "main"
    ]
    [call] = function.decorator_list
    if not isinstance(call, ast.Call) or any(keyword.arg is None for keyword in call.keywords):
        raise ValueError
    found = Declaration(ast.unparse(call.func).removeprefix("dora."))
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)):
        is_doras = (node.module or "").partition(".")[0] == "dora" and not node.level
        if not is_doras and any(
            (alias.asname or alias.name) == found.decorator for alias in node.names
        ):
            raise ValueError  # A wrapper of the project's own.
    given = dict(zip(DECORATORS[found.decorator], call.args, strict=False)) | {
        k.arg: k.value for k in call.keywords
    }
    if given.keys() & {"xps", "history"}:
        raise ValueError
    found.arguments = {
        key: _text(given[key]) for key in ("config_name", "config_path", "dir") if key in given
    }
    found.dir = found.arguments.get("dir")
    harmless = set()
    for statement in tree.body:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets) == "main.dora.dir":  # type: ignore[arg-type]
            found.dir = _text(statement.value)
            harmless |= {id(node) for node in ast.walk(statement.targets[0])}
    for part in ast.walk(tree):
        if isinstance(part, ast.Call):
            harmless.add(id(part.func))
        elif isinstance(part, ast.Attribute) and ast.unparse(part.value) == "main.dora":
            if part.attr not in ("dir", "xps", "history") or isinstance(part.ctx, ast.Load):
                harmless |= {id(node) for node in ast.walk(part)}
        elif isinstance(part, ast.Attribute) and part.attr.startswith("get_"):
            harmless.add(id(part.value))
    if any(
        isinstance(node, ast.Name) and node.id == "main" and id(node) not in harmless
        for node in ast.walk(tree)
    ):
        raise ValueError
    return found


def read_declaration(file: Path) -> Declaration | None:
    """None if only importing the module can tell."""
    try:
        return (
            _declaration(ast.parse(file.read_bytes())) if file.stat().st_size <= MAX_BYTES else None
        )
    except (OSError, SyntaxError, ValueError, KeyError, RecursionError):
        return None
