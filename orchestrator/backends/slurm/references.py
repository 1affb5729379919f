"""How an sbatch script does without the secrets that its settings refer to as `${oc.env:NAME}`."""

import re
import shlex
import sys
from pathlib import Path
from typing import Any

from ...experiment.secrecy import REFERENCE, revealed
from ...text import printable

_OPTION = "# On sbatch's command line: "
_PRELUDE = "orchestrator.worker.prelude"


def has_reference(value: Any) -> bool:
    return bool(REFERENCE.search(str(value)))


def shell_word(text: str) -> str:
    parts = REFERENCE.split(text)
    return "".join(f'"${{{part}?}}"' if at % 2 else shlex.quote(part) for at, part in enumerate(parts) if part) or "''"


def shell_line(line: str) -> str:
    return f"eval {shell_word(line)}" if has_reference(line) else line


def option_line(name: str, value: str) -> str:
    """An #SBATCH line can't name a variable."""
    return f"{_OPTION}--{name}={printable(value)}"


def command_line_options(script: str) -> list[str]:
    return revealed(re.findall(rf"^{re.escape(_OPTION)}(.*)", script, re.MULTILINE))


def prelude(project: Path) -> list[str]:
    """Lines that start the script again, with `.env` loaded and its output masked."""
    python = shlex.join([sys.executable, "-P"])
    return [
        'if [ -z "${ORCH_JOB_PRELUDE-}" ]; then',
        f"    {python} -c 'import {_PRELUDE}' 2>/dev/null &&",
        f'        ORCH_JOB_PRELUDE=1 exec {python} -m {_PRELUDE} {shlex.quote(str(project))} "$BASH" "$0"',
        """    echo "warning: orch can't run here before the set-up lines, so their output is not masked." >&2""",
        "fi",
    ]
