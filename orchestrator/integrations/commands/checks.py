"""What can be told of a command before it is submitted: its syntax, its program and its script."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from ...config.resources import Resources
from ...errors import UsageError, did_you_mean
from ...experiment.edges import XP_PREFIX
from ...text import shorten
from .template import INTERPRETER, SHELL, Template, search_path
from .values import words_in

_KNOWN_ONLY_IN_THE_JOB = re.compile(rf"[$`*?\[{{~=]|{XP_PREFIX}")


def _bash(*arguments: str) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(
            ["bash", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=os.environ | {"PATH": search_path(), "BASH_ENV": ""},
        )
    except FileNotFoundError:
        raise UsageError("A command is run by bash, which is not on the PATH. Add it.") from None


class CommandChecks:
    """Checks the XPs of one template. Each program and each script is looked for once.

    Args:
        text: The template.
        root: The folder that the command runs in.
    """

    def __init__(self, text: str, root: Path) -> None:
        self._template = Template(text)
        self._root = root
        self._shown = repr(shorten(text, 200))
        self._first_words = [word for word in self._template.first_command() if word != "-u"][:2]
        self._checked: set[tuple[object, ...]] = set()
        syntax = _bash("-n", "-c", self._template.script)
        if syntax.returncode:
            cause = syntax.stderr.partition("\n")[0].rpartition(": ")[2]
            raise UsageError(f"bash can't read the command {self._shown}: {cause}. Correct it.")

    def require_runnable(self, overrides: Sequence[str], resources: Resources | None) -> None:
        """Raise UsageError if the first program, or the script that it is given, is missing.

        Args:
            overrides: The XP's.
            resources: What its job asks for. None if it runs in the foreground.
        """
        values = words_in(overrides)
        filled = (self._template.filled(word, values) for word in self._first_words)
        words = list(takewhile(lambda word: not _KNOWN_ONLY_IN_THE_JOB.search(word), filled))
        is_elsewhere = resources is not None and any(
            (resources.setup, resources.container, resources.python, resources.srun_args)
        )
        if not words or (is_elsewhere, *words) in self._checked:
            return
        program, *arguments = words
        name = os.path.basename(program)
        if name == "sbatch":
            raise UsageError(
                f"The command {self._shown} would only submit a job that orch knows nothing of. "
                "Write bash in place of sbatch, and give the resources of the #SBATCH lines to "
                "orch, as in --gpus 2 slurm.time=60."
            )
        # Such a job has other programs than this machine, but the same project.
        if "/" in program and not (is_elsewhere and os.path.isabs(program)):
            self._require_file(program, is_executed=True)
        elif not is_elsewhere:
            self._require_on_path(program)
        if INTERPRETER.fullmatch(name) and arguments and not arguments[0].startswith(("-", "+")):
            is_script = "." in arguments[0] or "/" in arguments[0]
            if is_script and not (is_elsewhere and os.path.isabs(arguments[0])):
                self._require_file(arguments[0], is_for_shell=bool(SHELL.fullmatch(name)))
        self._checked.add((is_elsewhere, *words))

    def _require_on_path(self, program: str) -> None:
        if shutil.which(program, path=search_path()):
            return
        if _bash("-c", 'type -t -- "$0"', program).returncode == 0:  # Such as `cd` or `for`.
            return
        advice = (
            "Correct it, or install it. If only the job has it, load it in slurm.setup, or put "
            "`env` before it."
        )
        if os.path.isfile(self._root / program):
            advice = f"For the file of that name, write ./{program}."
        raise UsageError(
            f"The command {self._shown} starts {shorten(program)!r}, which is not a program on the "
            f"PATH. {advice}"
        )

    def _require_file(
        self, name: str, is_executed: bool = False, is_for_shell: bool = False
    ) -> None:
        path = self._root / name
        runs = f"The command {self._shown} runs {shorten(name)}"
        if not os.path.exists(path):
            siblings = os.listdir(path.parent) if os.path.isdir(path.parent) else []
            raise UsageError(
                f"{runs}, but there is no {path}.{did_you_mean(path.name, siblings)} "
                f"Paths start from {self._root}."
            )
        if is_executed and not (path.is_file() and os.access(path, os.X_OK)):
            raise UsageError(
                f"{runs}, which is not executable. Run `chmod +x` on it, or put its interpreter "
                "before it."
            )
        if (is_executed or is_for_shell) and path.is_file() and os.access(path, os.R_OK):
            with open(path, "rb") as file:
                line = file.readline(1000)
            if line.startswith(b"\xef\xbb\xbf") or (line.endswith(b"\r\n") and b"\0" not in line):
                raise UsageError(
                    f"{runs}, which has Windows line ends or a byte order mark, so no shell can "
                    "run it. Save it without them, as `dos2unix` does."
                )
