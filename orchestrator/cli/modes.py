"""What `orch eval`, `predict` and `export` share."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any, TextIO

from typer import Argument, Exit, Option

from ..errors import UsageError, nearest
from ..text import printable
from . import options as o

if TYPE_CHECKING:
    from ..modes.api import Result

Sig = Annotated[
    str,
    Argument(metavar="SIG|CHECKPOINT", help="A signature, its start, or a checkpoint's folder."),
]
Overrides = Annotated[
    list[str] | None,
    Argument(help="Changes to the stored config, such as device=cpu.", show_default=False),
]
Weights = Annotated[
    str | None,
    Option(metavar="best|ema|last", help="Which weights. By default, the first that exist."),
]
Code = Annotated[
    str | None,
    Option(metavar="own|today", help="Which code. By default, the one that trained the XP."),
]
Force = Annotated[bool, Option("--force", help="Replace an earlier output.")]
Submit = Annotated[
    bool,
    Option("--submit", help="Run it as a job. So do --backend, --gpus and the other job options."),
]
NoWait = Annotated[
    bool, Option("--no-tail", "--no-monitoring", help="Submit it, and return without waiting.")
]

_WITH_SEVERAL = {"eval": ("--data",), "predict": ("--input", "-i")}
_FLAGS = (
    *(
        "--data",
        "--name",
        "--input",
        "--text",
        "--batch-size",
        "--output",
        "--format",
        "--adapter",
        "--force",
    ),
    *(
        "--weights",
        "--submit",
        "--backend",
        "--gpus",
        "--partition",
        "--comment",
        "--constraint",
        "--no-tail",
    ),
    "--json",
    "--code",
)
_SHORT_FLAGS = ("-o", "-g", "-p", "-d")
_OPTION = re.compile(r"--|-[A-Za-z]\w*|--[A-Za-z][\w.-]*(=.*)?", re.DOTALL)
_OVERRIDE = re.compile(r"[+~]*[A-Za-z_]\w*(=[^\s=]\S*|(\.\w+)+=.*)", re.DOTALL)


def spread(arguments: list[str]) -> list[str]:
    """`--input a b` as `--input a --input b`, since typer's options take a fixed number of values."""
    start = 0
    while arguments[start : start + 1] and arguments[start].startswith("-"):
        start += 1 + (arguments[start].replace("_", "-") in ("-P", "--package", "--main-module"))
    if not (flags := _WITH_SEVERAL.get("".join(arguments[start : start + 1]))):
        return arguments
    words, rest, flag = [], iter(arguments), None
    for word in rest:
        is_override = (
            _OVERRIDE.fullmatch(word) and "--text" not in arguments and not os.path.exists(word)
        )
        if word in flags or word.partition("=")[0] in flags:
            flag = flags[0]
            values = [] if "=" in word else list(islice(rest, 1))
            if values and values[0].partition("=")[0].replace("_", "-") in (
                *_FLAGS,
                *_SHORT_FLAGS,
            ):  # An empty $VAR.
                raise UsageError(f"{word} has no value, since {values[0]} follows it. Give one.")
            words += [word, *values]
        elif flag and not (_OPTION.fullmatch(word) or is_override):
            words += [flag, word]
        else:
            words.append(word)
            flag = flag if is_override else None
    return words


def shared(
    words: list[str] | None,
    weights: str | None,
    code: str | None,
    submit: bool,
    no_wait: bool,
    backend: str | None,
    **slurm: Any,
) -> Any:
    """The keyword arguments that all three functions take."""
    from ..grid.torchrun_options import dashed_overrides, no_such_option

    for word in words or []:
        flag = word.partition("=")[0]
        if (
            flag.startswith("--") and "." not in flag and nearest(flag, _FLAGS, 0.8)
        ):  # Or it would be taken for a key.
            raise no_such_option(flag, [other for other in _FLAGS if other != flag])
    job = {
        "submit": submit,
        "wait": not no_wait,
        "backend": backend,
        "slurm": o.slurm_flags(**slurm),
    }
    return {
        "overrides": dashed_overrides(words or [], _FLAGS),
        "weights": weights,
        "code": code,
        **job,
    }


@contextmanager
def results_only() -> Iterator[TextIO]:
    """Gives the standard output, and sends whatever else is printed to the standard error."""
    results: TextIO = sys.stdout
    if (
        sys.stdout is sys.__stdout__
    ):  # For good, since C libraries, child processes and exit handlers print too.
        results.flush()
        results = open(os.dup(1), "w", encoding="utf-8", errors="backslashreplace")  # noqa: SIM115
        os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield results
        results.flush()
    except KeyboardInterrupt:
        raise Exit(o.INTERRUPTED) from None
    finally:
        if results is not sys.stdout:
            with suppress(OSError):
                results.close()


def print_result(result: "Result", text: str | None, as_json: bool, results: TextIO) -> None:
    with redirect_stdout(results):
        if as_json:
            o.print_json(result.record())
        elif text:
            print(printable(text))
