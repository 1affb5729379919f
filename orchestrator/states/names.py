"""Short names for XPs, as Dora writes them: `opt.lr=0.01 model=small`."""

import os
from collections.abc import Sequence
from typing import Any

from ..util.extensions import PROGRAM_KINDS

Delta = Sequence[Sequence[Any]]


def _part(key: str, value: Any) -> str:
    *parents, last = key.split(".")
    short = ".".join([*(parent[:3] for parent in parents), last])
    return short if value is True or key.startswith("~") else f"{short}={value}"


def _program(delta: Delta) -> str:
    """Return the XP's program on one line. Empty if it runs its project's own code."""
    return " ".join(str(delta[0][1]).split()) if delta and delta[0][0] in PROGRAM_KINDS else ""


def _values(delta: Delta) -> str:
    return " ".join(_part(key, value) for key, value in delta if key not in PROGRAM_KINDS)


def _labels(programs: set[str]) -> dict[str, str]:
    """Return each program's first two words, or as many as tell it from the others."""
    labels = {}
    for program in programs:
        words = program.split()
        others = [other.split() for other in programs - {program}]
        shared = [os.path.commonprefix([words, other]) for other in others]  # noqa: RUF071
        length = max([1, *map(len, shared)]) + 1
        labels[program] = " ".join(words[:length])
    return labels


def _joined(program: str, values: str) -> str:
    return f"{program}: {values}" if program and values else program or values


def name_of(delta: Delta) -> str:
    """Return an XP's name: the keys in which it differs from the defaults, or else its program."""
    return _values(delta) or _program(delta)


def factor_names(deltas: Sequence[Delta]) -> tuple[str, list[str]]:
    """Return the part of their names that all the XPs share, and the rest of each one's name."""
    if len(deltas) < 2:
        return "", [name_of(delta) for delta in deltas]
    # By their text, since 1, 1.0 and true are equal but give different XPs, and NaN equals nothing.
    common = set(map(repr, deltas[0])).intersection(*(map(repr, delta) for delta in deltas[1:]))
    shared = [entry for entry in deltas[0] if repr(entry) in common]
    rests = [[entry for entry in delta if repr(entry) not in common] for delta in deltas]
    labels = _labels(set(map(_program, rests)))
    names = [_joined(labels[_program(rest)], _values(rest)) for rest in rests]
    return _joined(_program(shared), _values(shared)), names
