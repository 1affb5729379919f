"""Short digests of code, config files, variables and checkpoints, which tell whether one has changed."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from threading import current_thread, main_thread
from typing import Any

from ..errors import RecordError
from ..experiment import checkpoints
from ..experiment.attempt import Variable
from ..secrets import envfile, is_credential, without_url_passwords
from ..util import records

_VARIABLE = re.compile(r"(?<!\\)\$\{ *oc\.env: *([\w.-]+) *(?:, *(\$\{|[^}]*))?")
_REACHES_OUT = re.compile(
    rb"searchpath|^defaults:.*\$\{oc\.env|^ *- [\w/@. ]+: .*\$\{oc\.env", re.MULTILINE
)


def digest(content: bytes | str) -> str:
    return hashlib.sha256(os.fsencode(content)).hexdigest()[:16]


def _syntax(source: bytes) -> str:
    """A module without its comments, docstrings and layout. Unlike `ast.dump`, it is the same in every Python."""
    import ast
    import warnings

    def is_docstring(node: Any) -> bool:
        return (
            isinstance(node, ast.Expr)
            and isinstance(node.value, ast.Constant)
            and isinstance(node.value.value, str)
        )

    def words(node: Any) -> Iterator[str]:
        if isinstance(node, ast.Constant):
            yield ascii(node.value)
        elif isinstance(node, ast.AST):
            yield f"({type(node).__name__}"
            for name, value in sorted(ast.iter_fields(node)):
                if value is not None and value != []:
                    yield name
                    yield from words(value)
            yield ")"
        elif isinstance(node, list):
            for item in node:
                if not is_docstring(item):
                    yield from words(item)
        else:
            yield ascii(node)

    # Python has said what it thinks of the file, or will. Another thread mustn't touch the filters, which all share.
    with (
        warnings.catch_warnings(action="ignore")
        if current_thread() is main_thread()
        else nullcontext()
    ):
        return " ".join(words(ast.parse(source)))


def of_code(source: bytes) -> str:
    """Two digests: of the bytes, which is quick to check, and of what they mean."""
    try:
        return f"{digest(source)} {digest(_syntax(source))}"
    except (SyntaxError, ValueError, RecursionError):  # Such as a compiled extension.
        return f"{digest(source)} {digest(source)}"


def meaning(fingerprint: str) -> str:
    """Of a fingerprint of code or data, the digest that decides whether two are the same."""
    return fingerprint.partition(" ")[2]


def of_config_files(folders: Iterable[Path], store: Path) -> str | None:
    """Of every YAML file in these folders. While it stays the same, so do the defaults.

    None if that can't be said, since they reach other folders or let a variable choose a group's option.
    """
    parts = []
    for top in folders:
        for folder, inner, names in os.walk(top, followlinks=True):
            inner[:] = sorted(
                name for name in inner if name[0] != "." and Path(folder, name) != store
            )
            for name in sorted(name for name in names if name.endswith(".yaml")):
                with suppress(OSError):
                    text = records.read_bytes(f"{folder}/{name}")
                    if _REACHES_OUT.search(text):
                        return None
                    parts += [folder[len(str(top)) :], name, digest(text)]
    return digest("\0".join(parts))


def counts(name: str) -> bool:
    """Whether a variable's present value is an input. A credential isn't, nor is what describes a running job."""
    return not (envfile.describes_a_job(name) or is_credential(name, _value(name) or ""))


def _value(name: str) -> str | None:
    """Of a URL, the host and the path matter, and the password doesn't."""
    return without_url_passwords(os.environ[name]) if name in os.environ else None


def of_variable(name: str) -> str | None:
    value = _value(name)
    return None if value is None else digest(value)


def of_variables(config_text: str) -> dict[str, Variable]:
    """Of each that a config reads."""
    found = {}
    for name, default in ((match[1], match[2]) for match in _VARIABLE.finditer(config_text)):
        if counts(name):
            unset = None if default is None else digest(default.strip().strip("'\""))
            found[name] = Variable(value=of_variable(name) or unset, default=unset)
    return found


def of_checkpoint(source: Path) -> str | None:
    """Of a checkpoint or an XP's newest: which training it is from, and how far. None if there is none to read."""
    with suppress(RecordError):
        for checkpoint in checkpoints.checkpoints_at(source)[:1]:
            manifest = checkpoints.read_manifest(checkpoint)
            return f"{manifest.lineage} {manifest.step}"
    return None
