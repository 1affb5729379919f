"""The sbatch options that refer to secrets as `${oc.env:NAME}`, and so can't be in the script."""

import re

from ...secrets.secrecy import revealed
from ...text import printable

_OPTION = "# On sbatch's command line: "


def option_line(name: str, value: str) -> str:
    """An #SBATCH line can't name a variable."""
    return f"{_OPTION}--{name}={printable(value)}"


def command_line_options(script: str) -> list[str]:
    return revealed(re.findall(rf"^{re.escape(_OPTION)}(.*)", script, re.MULTILINE))
