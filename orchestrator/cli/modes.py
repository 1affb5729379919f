"""What `orch eval`, `orch predict` and `orch export` share."""

import os
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any, TextIO

from typer import Argument, Context, Option

from ..errors import UsageError, nearest
from . import options
from .overrides import OverridesParser, own_options

Trained = Annotated[
    str,
    Argument(
        metavar="SIG|CHECKPOINT",
        help="A signature, its start, or a checkpoint's folder.",
        autocompletion=options.SIGNATURES,
    ),
]
Changes = Annotated[
    list[str] | None,
    Argument(help="Changes to the stored config, such as device=cpu.", show_default=False),
]
Force = Annotated[bool, Option("--force", help="Replace an earlier output.")]

_OPTION = re.compile(r"--|-[A-Za-z]\w*|--[A-Za-z][\w.-]*(=.*)?", re.DOTALL)
_OVERRIDE = re.compile(r"[+~]*[A-Za-z_]\w*(=[^\s=]\S*|(\.\w+)+=.*)", re.DOTALL)


@dataclass
class ModeFlags(options.JobFlags):
    """Which weights and code a mode uses, and whether it runs here or as a job."""

    weights: Annotated[
        str | None,
        Option(metavar="best|ema|last", help="Which weights. By default, the first that exist."),
    ] = None
    code: Annotated[
        str | None,
        Option(metavar="own|today", help="Which code. By default, the one that trained the XP."),
    ] = None
    submit: Annotated[
        bool,
        Option(
            "--submit", help="Run it as a job. So do --backend, --gpus and the other job options."
        ),
    ] = False
    no_wait: Annotated[
        bool, Option("--no-tail", "--no-monitoring", help="Submit it, and return without waiting.")
    ] = False

    def keywords(self) -> dict[str, Any]:
        """Return the flags as keyword arguments of `evaluate`, `predict` and `export`."""
        return {
            "weights": self.weights,
            "code": self.code,
            "submit": self.submit,
            "wait": not self.no_wait,
            "backend": self.backend,
            "slurm": self.slurm(),
        }


class ModeParser(OverridesParser):
    """Also reads `--input a b` as `--input a --input b`, which typer can't do by itself."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = [flag for parameter in self.params for flag in parameter.opts if flag[0] == "-"]
        for parameter in self.params:
            if parameter.multiple:
                args = _with_flag_repeated(args, parameter.opts, flags)
        return super().parse_args(ctx, args)


def _with_flag_repeated(words: list[str], names: list[str], flags: Collection[str]) -> list[str]:
    """Put an option's flag before each further value, up to the next option.

    Args:
        words: The command's arguments.
        names: The spellings of the option.
        flags: Those of all the command's options.
    """
    repeated: list[str] = []
    remaining, is_open = iter(words), False
    for word in remaining:
        is_override = (
            _OVERRIDE.fullmatch(word) and "--text" not in words and not os.path.exists(word)
        )
        if word.partition("=")[0] in names:
            first = [] if "=" in word else list(islice(remaining, 1))
            if first and first[0].partition("=")[0].replace("_", "-") in flags:  # An empty $VAR.
                raise UsageError(f"{word} has no value, since {first[0]} follows it. Give one.")
            repeated += [word, *first]
            is_open = True
        elif _OPTION.fullmatch(word):
            repeated.append(word)
            is_open = False
        elif is_open and not is_override:
            repeated += [names[0], word]
        else:
            repeated.append(word)
    return repeated


def changes_as_overrides(context: Context, words: list[str] | None) -> list[str]:
    """Return the words with KEY=VALUE in place of `--KEY VALUE`, and refuse a mistyped option."""
    from ..grid.torchrun_options import dashed_overrides, no_such_option

    flags = own_options(context)
    for word in words or []:
        flag = word.partition("=")[0]
        if flag.startswith("--") and "." not in flag and nearest(flag, flags, 0.8):
            raise no_such_option(flag, flags)
    return dashed_overrides(words or [], flags)


@contextmanager
def results_only() -> Iterator[TextIO]:
    """Yield the standard output, and send whatever else is printed to the standard error."""
    results: TextIO = sys.stdout
    if sys.stdout is sys.__stdout__:
        # This is not undone, since C libraries, child processes and exit handlers print too.
        results.flush()
        results = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="backslashreplace")
        os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield results
        results.flush()
    finally:
        if results is not sys.stdout:
            with suppress(OSError):
                results.close()
