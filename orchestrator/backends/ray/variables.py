"""The environment of a job: the launcher's, over that of each node, with what the set-up lines change.

It travels in the job's `runtime_env`, packed into one variable. Ray would expand any `$` in a value, and apply it to
its own processes.
"""

import base64
import gzip
import os
import re
import shlex
from collections.abc import Collection, Mapping

from ...errors import UsageError
from ..base import job_environment

PACKED = "ORCH_JOB_PACKED"
MAX_PACKED_BYTES = 100_000
"""Ray hands the whole `runtime_env` on in one argument, and Linux takes none over 128 KiB."""

_OF_THE_HEAD = "ORCH_JOB_HEAD"
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH")
_OF_A_MACHINE = re.compile(
    r"(RAY|KUBERAY|KUBERNETES|NVIDIA|SSH|DBUS|POD|ORCH_JOB)_.*|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|HOST(NAME)?|TMPDIR"
    r"|XDG_RUNTIME_DIR|DISPLAY|(OLD)?PWD|SHLVL|SHELLOPTS|BASH.*|E?UID|PPID|IFS|_"
)

UNPACK = [
    f"packed=${PACKED}; unset {PACKED}",
    f'export {_OF_THE_HEAD}="$(env -0 -u {_JOB_CONFIG} | gzip | base64)"',
    'eval "$(printf %s "$packed" | base64 -d | gzip -d)"',
]
"""Lines for bash, since the set-up lines may be what brings Python."""


def launchers() -> dict[str, str]:
    return {
        name: value
        for name, value in job_environment().items()
        if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) and not _OF_A_MACHINE.fullmatch(name)
    }


def _export(name: str, value: str) -> str:
    line = f"export {name}={shlex.quote(value)}"
    if name in _SEARCH_PATHS:
        return f'{line}"${{{name}:+:${name}}}"'
    return f"[ ! -d {shlex.quote(value)} ] || {line}" if name == "HOME" else line


def pack(variables: Mapping[str, str]) -> str:
    lines = "\n".join(_export(name, value) for name, value in variables.items())
    packed = base64.b64encode(gzip.compress(os.fsencode(lines))).decode()
    if len(packed) > MAX_PACKED_BYTES:
        largest = max(variables, key=lambda name: len(variables[name]))
        raise UsageError(
            f"The environment takes {len(packed):,} bytes when packed, and a job on Ray can have {MAX_PACKED_BYTES:,}. "
            f"Unset the largest variable, {largest}."
        )
    return packed


def take_for_ranks(of_launcher: Collection[str]) -> dict[str, str]:
    """In the driver: what the ranks get. The driver itself goes back to the head's home, which may hold Ray's token."""
    listed = os.fsdecode(gzip.decompress(base64.b64decode(os.environ.pop(_OF_THE_HEAD))))
    head = dict(entry.partition("=")[::2] for entry in listed.split("\0"))
    changes = {
        name: value
        for name, value in os.environ.items()
        if (head.get(name) != value or (name in of_launcher and name != "HOME")) and name != _JOB_CONFIG
    }
    if "HOME" in head:
        os.environ["HOME"] = head["HOME"]
    return changes


def on_this_node(changes: Mapping[str, str]) -> dict[str, str]:
    own = {name: value for name, value in os.environ.items() if name not in (PACKED, _JOB_CONFIG)}
    joined = {
        name: ":".join(dict.fromkeys(f"{changes[name]}:{own[name]}".split(":")))
        for name in _SEARCH_PATHS
        if changes.get(name) and own.get(name)
    }
    return own | dict(changes) | joined
