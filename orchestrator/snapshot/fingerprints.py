"""Short digests of code, defaults, variables and checkpoints, to tell whether one has changed."""

import ast
import functools
import hashlib
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from threading import current_thread, main_thread
from typing import Any

from ..config.builtin import builtin_root
from ..config.overrides import key_of
from ..config.programs import program_in
from ..errors import RecordError
from ..experiment import checkpoints
from ..experiment.attempt import Variable
from ..experiment.config import leaves
from ..experiment.xp import XP
from ..project.project import Project
from ..secrets import envfile, is_credential, without_url_passwords
from ..util import records

_VARIABLE = re.compile(r"(?<!\\)\$\{ *oc\.env: *([\w.-]+) *(?:, *(\$\{|[^}]*))?")
_REACHES_OUT = re.compile(
    rb"searchpath|^defaults:.*\$\{oc\.env|^ *- [\w/@. ]+: .*\$\{oc\.env", re.MULTILINE
)


def digest(content: bytes | str) -> str:
    """Return 16 hexadecimal digits of the content's SHA-256."""
    return hashlib.sha256(os.fsencode(content)).hexdigest()[:16]


def meaning(fingerprint: str) -> str:
    """Return the part of a fingerprint of code or data that decides whether two are the same."""
    return fingerprint.partition(" ")[2]


def parse_quietly(source: bytes) -> ast.Module:
    """Parse a module without the warnings that importing it gives."""
    is_main = current_thread() is main_thread()  # Others mustn't touch the filters: all share them.
    with warnings.catch_warnings(action="ignore") if is_main else nullcontext():
        return ast.parse(source)


def _is_docstring(node: Any) -> bool:
    match node:
        case ast.Expr(value=ast.Constant(value=str())):
            return True
    return False


def _syntax_words(node: Any) -> Iterator[str]:
    """Spell a syntax tree without docstrings. Unlike `ast.dump`, it is the same in every Python."""
    if isinstance(node, ast.Constant):
        yield ascii(node.value)
    elif isinstance(node, ast.AST):
        yield f"({type(node).__name__}"
        for name, value in sorted(ast.iter_fields(node)):
            if value is not None and value != []:
                yield name
                yield from _syntax_words(value)
        yield ")"
    elif isinstance(node, list):
        for item in node:
            if not _is_docstring(item):
                yield from _syntax_words(item)
    else:
        yield ascii(node)


@functools.lru_cache(maxsize=1000)  # A pack's slot fills it for its forks.
def of_code(source: bytes) -> str:
    """Return two digests of a module: of its bytes, which is quick to check, and of its syntax.

    Comments, docstrings and layout leave the second alone.
    """
    try:
        syntax = digest(" ".join(_syntax_words(parse_quietly(source))))
    except (SyntaxError, ValueError, RecursionError):  # Such as a compiled extension.
        syntax = digest(source)
    return f"{digest(source)} {syntax}"


def config_files_of(project: Project, folder: str) -> list[str] | None:
    """Return a config folder and a digest of its YAML files, for `Inputs.config_files`.

    While the digest stays the same, so do the defaults. orch's own files count too, since it lends
    its recipes. None if the files reach other folders, or let a variable choose a group's option.
    """
    parts = []
    for top in (project.root / folder, builtin_root() / "config"):
        for path in _yaml_files(top, project.store.folder):
            with suppress(OSError):
                text = records.read_bytes(path)
                if _REACHES_OUT.search(text):
                    return None
                parts += [*os.path.split(path.removeprefix(str(top))), digest(text)]
    return [folder, digest("\0".join(parts))]


def _yaml_files(top: Path, store: Path) -> Iterator[str]:
    for folder, subfolders, names in os.walk(top, followlinks=True):
        visible = [name for name in subfolders if not name.startswith(".")]
        subfolders[:] = sorted(name for name in visible if Path(folder, name) != store)
        yield from (f"{folder}/{name}" for name in sorted(names) if name.endswith(".yaml"))


def defaults_digest(
    xp: XP, choices: dict[str, Any], hydra_settings: dict[str, str] | None = None
) -> str:
    """Return a digest of an XP's frozen config without what its overrides set.

    It is equal for XPs to which any edit of the config files does the same, as in one sweep.
    """
    overridden = {*map(key_of, xp.identity.overrides), *(key for key, _ in xp.identity.delta)}
    frozen = leaves(xp.frozen_config() or {})
    values = sorted((key, "set" if key in overridden else repr(value)) for key, value in frozen)
    groups = sorted((group, str(option), group in overridden) for group, option in choices.items())
    deleted = sorted(key for key in overridden if key.startswith("~"))
    values += sorted((hydra_settings or {}).items())
    program = program_in(xp.identity.overrides)
    return digest(ascii((values, groups, deleted)) + (program.main if program else ""))


def _value_of(variable: str) -> str | None:
    """Return a variable's value. Of a URL, the host and the path matter, and the password not."""
    return without_url_passwords(os.environ[variable]) if variable in os.environ else None


def is_input(variable: str) -> bool:
    """Whether a variable's value is an input. A credential isn't, nor is what describes a job."""
    is_secret = is_credential(variable, _value_of(variable) or "")
    return not (is_secret or envfile.describes_a_job(variable))


def of_variable(variable: str) -> str | None:
    """Return the digest of a variable's value, or None if it is not set."""
    value = _value_of(variable)
    return None if value is None else digest(value)


def of_variables(config_text: str) -> dict[str, Variable]:
    """Return the digests of each variable that a config reads."""
    variables = {}
    for match in _VARIABLE.finditer(config_text):
        name, default = match.groups()
        if is_input(name):
            if_unset = None if default is None else digest(default.strip().strip("'\""))
            variables[name] = Variable(value=of_variable(name) or if_unset, default=if_unset)
    return variables


def of_checkpoint(source: Path) -> str | None:
    """Return which training a checkpoint, or an XP's newest, is from, and its step."""
    with suppress(RecordError):
        if newest_first := checkpoints.checkpoints_at(source):
            manifest = checkpoints.read_manifest(newest_first[0])
            return f"{manifest.lineage} {manifest.step}"
    return None


def training_of(xp_folder: Path) -> str:
    """Return which training an XP's newest checkpoint is from. Empty if it has none."""
    return (of_checkpoint(xp_folder) or "").partition(" ")[0]
