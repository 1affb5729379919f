"""How a job's script does without the secrets that its settings refer to as `${oc.env:NAME}`."""

import shlex
import sys
from pathlib import Path
from typing import Any

from ..config.resources import Resources
from ..secrets import envfile
from ..secrets.secrecy import REFERENCE, masks

_PRELUDE = "orchestrator.worker.prelude"


def has_reference(value: Any) -> bool:
    return bool(REFERENCE.search(str(value)))


def has_secrets(project: Path) -> bool:
    """Whether a job may have any: from this process's environment, or from `.env` as it is when the job starts."""
    return bool(masks() or envfile.identity(project / envfile.NAME))


def shell_word(text: str) -> str:
    parts = REFERENCE.split(text)
    return (
        "".join(
            f'"${{{part}?}}"' if at % 2 else shlex.quote(part)
            for at, part in enumerate(parts)
            if part
        )
        or "''"
    )


def shell_line(line: str) -> str:
    return f"eval {shell_word(line)}" if has_reference(line) else line


def python_word(resources: Resources) -> str:
    return (
        REFERENCE.sub(r"${\1?}", resources.python)
        if resources.python
        else shlex.quote(sys.executable)
    )


def prelude(project: Path) -> list[str]:
    """Lines that start the script again, with `.env` loaded and its output masked, or else close its log."""
    python = shlex.join([sys.executable, "-P"])
    return [
        'if [ -z "${ORCH_JOB_PRELUDE-}" ]; then',
        f"    {python} -c 'import {_PRELUDE}' 2>/dev/null &&",
        f'        ORCH_JOB_PRELUDE=1 exec {python} -m {_PRELUDE} {shlex.quote(str(project))} "$BASH" "$0"',
        """    echo "warning: orch can't run here before the set-up lines, so their output is not masked." >&2""",
        "    [ ! -f /dev/stdout ] || chmod go-rwx /dev/stdout || true",
        "fi",
    ]
