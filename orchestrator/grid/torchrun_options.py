"""torchrun's options, known here so that they can be told from overrides without importing torch."""

import re
from collections.abc import Sequence

from ..backends import hardware
from ..errors import UsageError, did_you_mean
from ..text import shorten

FLAGS = ("--standalone", "--virtual-local-rank")
WITH_VALUE = (
    *(
        "--nnodes",
        "--nproc-per-node",
        "--node-rank",
        "--master-addr",
        "--master-port",
        "--local-addr",
    ),
    *(
        "--rdzv-backend",
        "--rdzv-endpoint",
        "--rdzv-id",
        "--rdzv-conf",
        "--max-restarts",
        "--monitor-interval",
    ),
    *(
        "--start-method",
        "--role",
        "--log-dir",
        "--redirects",
        "--tee",
        "--local-ranks-filter",
        "--logs-specs",
    ),
    *(
        "--event-log-handler",
        "--duplicate-stdout-filters",
        "--duplicate-stderr-filters",
        "--numa-binding",
    ),
    *("--signals-to-handle", "--shutdown-timeout", "--log-line-prefix-template"),
)
NAMES = (*FLAGS, *WITH_VALUE)
_ALIASES = {"--ddp-workers": "--nproc-per-node", "-r": "--redirects", "-t": "--tee"}
_NUMBERS = {
    **dict.fromkeys(
        ("--node-rank", "--master-port", "--max-restarts", "--shutdown-timeout"), r"[0-9]+"
    ),
    "--monitor-interval": r"[0-9]*\.?[0-9]+",
}
MAX_LOCAL_RANKS = 256

Options = dict[str, str | None]


def no_such_option(given: str, options: Sequence[str]) -> UsageError:
    hint = did_you_mean(given.replace("_", "-"), options, 0.75)
    return UsageError(
        f"There is no option {shorten(given)}.{hint} An override is KEY=VALUE, or --KEY VALUE."
    )


def dashed_overrides(arguments: Sequence[str], options: Sequence[str] = ()) -> list[str]:
    """With KEY=VALUE in place of `--KEY VALUE` and `--KEY=VALUE`. `options` are suggested for what is neither."""
    overrides, rest = [], iter(arguments)
    for argument in rest:
        if argument.startswith("-"):
            given, equals, value = argument.partition("=")
            following = value if equals else next(rest, "--")
            if not re.match(r"--\+{0,2}\w", given) or (not equals and following.startswith("--")):
                if "." in given and given.startswith("--"):
                    raise UsageError(
                        f"{shorten(given)} needs a value, as in {shorten(given)} true."
                    )
                raise no_such_option(given, options)
            argument = f"{given[2:]}={following}"
        overrides.append(argument)
    return overrides


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], Options]:
    """All other arguments, and torchrun's options."""
    overrides: list[str] = []
    options: Options = {}
    rest = iter(arguments)
    for argument in rest:
        if not argument.startswith("-"):
            overrides.append(argument)
            continue
        given, equals, value = argument.partition("=")
        name = _ALIASES.get(given.replace("_", "-"), given.replace("_", "-"))
        if name in FLAGS:
            options[name] = None
        elif name in WITH_VALUE:
            options[name] = value if equals else next(rest, None)
            if options[name] is None:
                raise UsageError(f"{given} needs a value.")
            if name in _NUMBERS and not re.fullmatch(_NUMBERS[name], options[name] or ""):
                raise UsageError(f"{given} is {options[name]!r}, but must be a number.")
        else:
            overrides.append(argument)
    return overrides, options


def _ranks_per_node(given: str | None) -> int:
    gpus = len(hardware.gpus())
    named = {None: gpus or 2, "gpu": gpus, "cpu": hardware.cpus(), "auto": gpus or hardware.cpus()}
    ranks = int(given) if given and given.isdecimal() else named.get(given)
    if not ranks or ranks > MAX_LOCAL_RANKS:
        raise UsageError(
            f"--nproc-per-node is {given!r}, but must be from 1 to {MAX_LOCAL_RANKS}, auto, cpu, or (with GPUs) gpu."
        )
    return ranks


def complete(options: Options) -> tuple[list[str], int, str | None]:
    """torchrun's arguments, the fewest ranks they give, and where the machines meet if there are several."""
    per_node = _ranks_per_node(options.get("--nproc-per-node"))
    nodes = re.fullmatch(r"([1-9][0-9]*)(?::([1-9][0-9]*))?", options.get("--nnodes") or "1")
    if not nodes or int(nodes[1]) > int(nodes[2] or nodes[1]):
        raise UsageError(
            f"--nnodes is {options['--nnodes']!r}, but must be a number of machines, or MIN:MAX."
        )
    options = options | {"--nproc-per-node": str(per_node)}
    if "--rdzv-endpoint" in options and "--node-rank" not in options:
        options.setdefault(
            "--rdzv-backend", "c10d"
        )  # With torchrun's default, every machine would be node 0.
    meeting = None
    if int(nodes[2] or nodes[1]) > 1:
        if "--rdzv-endpoint" not in options and "--master-addr" not in options:
            raise UsageError(
                f"--nnodes={nodes[0]} needs a place to meet: add --rdzv-endpoint HOST:PORT on each machine."
            )
        meeting = " ".join(
            options.get(name) or "" for name in ("--rdzv-endpoint", "--rdzv-id", "--master-addr")
        )
    arguments = [name if value is None else f"{name}={value}" for name, value in options.items()]
    return arguments, per_node * int(nodes[1]), meeting
