"""Writing settings into a job's script, without the secrets that they name as `${oc.env:NAME}`."""

import shlex
import sys
from pathlib import Path
from typing import Any

from ..config.resources import Resources
from ..secrets import REFERENCE, envfile, masks

_PRELUDE = "orchestrator.worker.prelude"


def has_reference(value: Any) -> bool:
    """Whether a setting has an `${oc.env:NAME}` anywhere in it."""
    return bool(REFERENCE.search(str(value)))


def has_secrets(project: Path) -> bool:
    """Whether a job may have secrets: from this process, or from `.env` as it is at the start."""
    return bool(masks() or envfile.identity(project / envfile.NAME))


def shell_word(text: str) -> str:
    """The text as one quoted word, in which each reference is a variable that must be set."""
    words = []
    for position, part in enumerate(REFERENCE.split(text)):
        is_name = position % 2 == 1
        if part:
            words.append(f'"${{{part}?}}"' if is_name else shlex.quote(part))
    return "".join(words) or "''"


def shell_line(line: str) -> str:
    """A set-up line, which runs as if its references had their values written in."""
    return f"eval {shell_word(line)}" if has_reference(line) else line


def python_word(resources: Resources) -> str:
    """The job's Python. `slurm.python` isn't quoted, since it may be a command with arguments."""
    if resources.python:
        return REFERENCE.sub(r"${\1?}", resources.python)
    return shlex.quote(sys.executable)


def prelude(project: Path) -> list[str]:
    """Lines that start the script again with `.env` loaded and its output masked.

    Where orch can't run before the set-up lines, they close the log to other users instead.
    """
    python = shlex.join([sys.executable, "-P"])
    restart = f'exec {python} -m {_PRELUDE} {shlex.quote(str(project))} "$BASH" "$0"'
    warning = "warning: orch can't run here before the set-up lines, so their output is not masked."
    return [
        'if [ -z "${ORCH_JOB_PRELUDE-}" ]; then',
        f"    {python} -c 'import {_PRELUDE}' 2>/dev/null &&",
        f"        ORCH_JOB_PRELUDE=1 {restart}",
        f'    echo "{warning}" >&2',
        "    [ ! -f /dev/stdout ] || chmod go-rwx /dev/stdout || true",
        "fi",
    ]
