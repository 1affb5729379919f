"""A job's environment: the launcher's, over that of each node, with what set-up lines change.

It travels in a file that only its user can read, and that the job deletes as it starts. Whatever is
in a job's `runtime_env` would show in the cluster's API and on its dashboard.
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
"""The head node's own environment, from before the job's was loaded."""
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH")
_OF_A_MACHINE = re.compile(
    r"(RAY|KUBERAY|KUBERNETES|NVIDIA|SSH|DBUS|POD|ORCH_JOB)_.*|(CUDA|HIP|ROCR)_VISIBLE_DEVICES"
    r"|HOST(NAME)?|TMPDIR|XDG_RUNTIME_DIR|DISPLAY|(OLD)?PWD|SHLVL|SHELLOPTS|BASH.*|E?UID|PPID|IFS|_"
)


def of_launcher() -> dict[str, str]:
    """The variables of this process that make sense on another machine."""
    return {
        name: value
        for name, value in job_environment().items()
        if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) and not _OF_A_MACHINE.fullmatch(name)
    }


def readers(group: str | None) -> Audience:
    """Who may read a job's environment. `group` is the cluster profile's `ray_group`."""
    if group is None:
        return NOBODY
    try:
        gid = grp.getgrnam(group).gr_gid
    except (KeyError, ValueError):
        gid = None
    is_member = os.getuid() == 0 or gid in (os.getgid(), *os.getgroups())
    if gid is None or not is_member:
        raise UsageError(
            f"The cluster profile's ray_group is {group!r}, which is none of your groups. See `id`."
        )
    return Audience(group=gid)


def write(path: Path, variables: Mapping[str, str], audience: Audience) -> None:
    """Write variables as lines for bash, in a file that only `audience` can read."""
    lines = [_export_line(name, value) for name, value in variables.items()]
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        audience.limit(path, 0o644)
        file.write(os.fsencode("\n".join(lines)))


def _export_line(name: str, value: str) -> str:
    line = f"export {name}={shlex.quote(value)}"
    if name in _SEARCH_PATHS:  # The node's own follow.
        return f'{line}"${{{name}:+:${name}}}"'
    if name == "HOME":  # Only where the node has that folder.
        return f"[ ! -d {shlex.quote(value)} ] || {line}"
    return line


def loading_lines(path: Path) -> list[str]:
    """Lines that load and delete such a file. Bash does it, since set-up lines may bring Python."""
    file = shlex.quote(str(path))
    return [
        f'export {_OF_THE_HEAD}="$(env -0 -u {_JOB_CONFIG} | gzip | base64)"',
        f'eval "$(cat {file}; rm -f {file})"',
    ]


def take_for_ranks(launchers_names: Collection[str]) -> dict[str, str]:
    """In the driver: the variables that the launcher or the set-up lines gave, for the ranks.

    The driver itself goes back to the head's home, which may hold Ray's token.
    """
    listing = os.fsdecode(gzip.decompress(base64.b64decode(os.environ.pop(_OF_THE_HEAD))))
    of_head = dict(entry.partition("=")[::2] for entry in listing.split("\0"))
    always = set(launchers_names) - {"HOME"}
    changes = {
        name: value
        for name, value in os.environ.items()
        if (name in always or of_head.get(name) != value) and name != _JOB_CONFIG
    }
    if "HOME" in of_head:
        os.environ["HOME"] = of_head["HOME"]
    return changes


def on_this_node(changes: Mapping[str, str]) -> dict[str, str]:
    """In a worker: its own environment, with the changes that `take_for_ranks` found."""
    of_node = {name: os.environ[name] for name in os.environ if name not in (_PACKED, _JOB_CONFIG)}
    environment = of_node | dict(changes)
    for name in _SEARCH_PATHS:
        if changes.get(name) and of_node.get(name):
            folders = f"{changes[name]}:{of_node[name]}".split(":")
            environment[name] = ":".join(dict.fromkeys(folders))
    return environment
