"""The environment of a job: the launcher's, over that of each node, with what the set-up lines change.

It travels in a file that only its user can read, and that the job deletes as it starts. Whatever is in a job's
`runtime_env` shows in the cluster's API and on its dashboard.
"""

import base64
import grp
import gzip
import os
import re
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path

from ...errors import UsageError
from ...secrets.audience import NOBODY, Audience
from ..environment import job_environment

_PACKED = "ORCH_JOB_PACKED"
"""In the `runtime_env` of a job that an earlier release submitted."""
_OF_THE_HEAD = "ORCH_JOB_HEAD"
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH")
_OF_A_MACHINE = re.compile(
    r"(RAY|KUBERAY|KUBERNETES|NVIDIA|SSH|DBUS|POD|ORCH_JOB)_.*|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|HOST(NAME)?|TMPDIR"
    r"|XDG_RUNTIME_DIR|DISPLAY|(OLD)?PWD|SHLVL|SHELLOPTS|BASH.*|E?UID|PPID|IFS|_"
)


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


def readers(group: str | None) -> Audience:
    """Who may read a job's environment. `group` is the cluster profile's `ray_group`."""
    if group is None:
        return NOBODY
    try:
        number = grp.getgrnam(group).gr_gid
    except (KeyError, ValueError):
        number = None
    if number is None or (os.getuid() and number not in (os.getgid(), *os.getgroups())):
        raise UsageError(
            f"The cluster profile's ray_group is {group!r}, which is none of your groups. See `id`."
        )
    return Audience(group=number)


def write(path: Path, variables: Mapping[str, str], audience: Audience) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        audience.limit(path, 0o644)
        file.write(
            os.fsencode("\n".join(_export(name, value) for name, value in variables.items()))
        )


def loading_lines(path: Path) -> list[str]:
    """Lines that load and delete such a file. They are for bash, since the set-up lines may be what brings Python."""
    file = shlex.quote(str(path))
    return [
        f'export {_OF_THE_HEAD}="$(env -0 -u {_JOB_CONFIG} | gzip | base64)"',
        f'eval "$(cat {file}; rm -f {file})"',
    ]


def take_for_ranks(of_launcher: Collection[str]) -> dict[str, str]:
    """In the driver: what the ranks get. The driver itself goes back to the head's home, which may hold Ray's token."""
    listed = os.fsdecode(gzip.decompress(base64.b64decode(os.environ.pop(_OF_THE_HEAD))))
    head = dict(entry.partition("=")[::2] for entry in listed.split("\0"))
    changes = {
        name: value
        for name, value in os.environ.items()
        if (head.get(name) != value or (name in of_launcher and name != "HOME"))
        and name != _JOB_CONFIG
    }
    if "HOME" in head:
        os.environ["HOME"] = head["HOME"]
    return changes


def on_this_node(changes: Mapping[str, str]) -> dict[str, str]:
    own = {name: value for name, value in os.environ.items() if name not in (_PACKED, _JOB_CONFIG)}
    joined = {
        name: ":".join(dict.fromkeys(f"{changes[name]}:{own[name]}".split(":")))
        for name in _SEARCH_PATHS
        if changes.get(name) and own.get(name)
    }
    return own | dict(changes) | joined
