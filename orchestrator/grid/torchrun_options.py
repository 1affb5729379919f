"""torchrun's options, listed here so that they can be told from overrides without torch."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..backends import hardware
from ..errors import UsageError, did_you_mean
from ..text import shorten

FLAGS = ("--standalone", "--virtual-local-rank")
WITH_VALUE = (
    "--nnodes",
    "--nproc-per-node",
    "--node-rank",
    "--master-addr",
    "--master-port",
    "--local-addr",
    "--rdzv-backend",
    "--rdzv-endpoint",
    "--rdzv-id",
    "--rdzv-conf",
    "--max-restarts",
    "--monitor-interval",
    "--start-method",
    "--role",
    "--log-dir",
    "--redirects",
    "--tee",
    "--local-ranks-filter",
    "--logs-specs",
    "--event-log-handler",
    "--duplicate-stdout-filters",
    "--duplicate-stderr-filters",
    "--numa-binding",
    "--signals-to-handle",
    "--shutdown-timeout",
    "--log-line-prefix-template",
)
NAMES = (*FLAGS, *WITH_VALUE)
MAX_LOCAL_RANKS = 256
_ALIASES = {"--ddp-workers": "--nproc-per-node", "-r": "--redirects", "-t": "--tee"}
_NUMBER_PATTERNS = {
    "--node-rank": r"[0-9]+",
    "--master-port": r"[0-9]+",
    "--max-restarts": r"[0-9]+",
    "--shutdown-timeout": r"[0-9]+",
    "--monitor-interval": r"[0-9]*\.?[0-9]+",
}

TorchrunOptions = dict[str, str | None]
"""Each option's value, or None for a flag."""


class RankPlan(NamedTuple):
    """How the ranks of a foreground run are started."""

    arguments: list[str] | None
    """torchrun's arguments. None if this process is a rank itself."""
    ranks: int
    """The fewest ranks that the run can have."""
    rendezvous: str | None
    """Where the commands meet, if there are several."""


def no_such_option(given: str, options: Sequence[str]) -> UsageError:
    """Return the error for an unknown option, with the nearest of `options` as a hint."""
    hint = did_you_mean(given.replace("_", "-"), options, 0.75)
    return UsageError(
        f"There is no option {shorten(given)}.{hint} An override is KEY=VALUE, or --KEY VALUE."
    )


def dashed_overrides(arguments: Sequence[str], options: Sequence[str] = ()) -> list[str]:
    """Turn `--KEY VALUE` and `--KEY=VALUE` into `KEY=VALUE`. Errors suggest one of `options`."""
    overrides, rest = [], iter(arguments)
    for argument in rest:
        if not argument.startswith("-"):
            overrides.append(argument)
            continue
        if argument in ("-m", "--multirun"):
            raise UsageError(
                f"This command has no {argument}. To run an XP for each value, use `orch sweep`."
            )
        given, equals, value = argument.partition("=")
        if not equals:
            value = next(rest, "--")
        has_value = equals or not value.startswith("--")
        if has_value and re.match(r"--\+{0,2}\w", given):
            overrides.append(f"{given[2:]}={value}")
        elif "." in given and given.startswith("--"):
            raise UsageError(f"{shorten(given)} needs a value, as in {shorten(given)} true.")
        else:
            raise no_such_option(given, options)
    return overrides


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], TorchrunOptions]:
    """Return the arguments that are not torchrun's, and the options that are."""
    others: list[str] = []
    options: TorchrunOptions = {}
    rest = iter(arguments)
    for argument in rest:
        given, equals, after_equals = argument.partition("=")
        name = given.replace("_", "-")
        name = _ALIASES.get(name, name)
        if not argument.startswith("-") or name not in NAMES:
            others.append(argument)
        elif name in FLAGS:
            options[name] = None
        else:
            value = options[name] = after_equals if equals else next(rest, None)
            if value is None:
                raise UsageError(f"{given} needs a value.")
            if name in _NUMBER_PATTERNS and not re.fullmatch(_NUMBER_PATTERNS[name], value):
                raise UsageError(f"{given} is {value!r}, but must be a number.")
    return others, options


def _ranks_per_node(given: str | None) -> int:
    gpus = len(hardware.gpus())
    named = {None: gpus or 2, "gpu": gpus, "cpu": hardware.cpus(), "auto": gpus or hardware.cpus()}
    ranks = int(given) if given and given.isdecimal() else named.get(given)
    if not ranks or ranks > MAX_LOCAL_RANKS:
        raise UsageError(
            f"--nproc-per-node is {given!r}, but must be from 1 to {MAX_LOCAL_RANKS}, auto, cpu, "
            "or (with GPUs) gpu."
        )
    return ranks


def _node_range(given: str) -> tuple[int, int]:
    """Return the fewest and the most machines that `--nnodes` allows."""
    if match := re.fullmatch(r"([1-9][0-9]*)(?::([1-9][0-9]*))?", given):
        fewest, most = int(match[1]), int(match[2] or match[1])
        if fewest <= most:
            return fewest, most
    raise UsageError(f"--nnodes is {given!r}, but must be a number of machines, or MIN:MAX.")


def complete(options: TorchrunOptions) -> RankPlan:
    """Check torchrun's options, and add those that orch chooses."""
    ranks_per_node = _ranks_per_node(options.get("--nproc-per-node"))
    fewest_nodes, most_nodes = _node_range(options.get("--nnodes") or "1")
    options = options | {"--nproc-per-node": str(ranks_per_node)}
    if "--rdzv-endpoint" in options and "--node-rank" not in options:
        # With torchrun's default, every machine would be node 0.
        options.setdefault("--rdzv-backend", "c10d")
    rendezvous = None
    if most_nodes > 1:
        if "--rdzv-endpoint" not in options and "--master-addr" not in options:
            raise UsageError(
                f"--nnodes={options['--nnodes']} needs a place to meet: "
                "add --rdzv-endpoint HOST:PORT on each machine."
            )
        names = ("--rdzv-endpoint", "--rdzv-id", "--master-addr")
        rendezvous = " ".join(options.get(name) or "" for name in names)
    arguments = [name if value is None else f"{name}={value}" for name, value in options.items()]
    return RankPlan(arguments, ranks_per_node * fewest_nodes, rendezvous)
