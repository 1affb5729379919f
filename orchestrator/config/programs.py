"""The reserved override by which an XP says that it runs other code than its project's own."""

from collections.abc import Iterable

from ..experiment.entries import Program
from ..util.extensions import PROGRAM_KINDS
from .overrides import as_text, key_of, quote


def program_in(overrides: Iterable[str]) -> Program | None:
    """The program that the overrides name, if any. Of several, the last counts."""
    program = None
    for override in overrides:
        if key_of(override) in PROGRAM_KINDS:
            program = Program(key_of(override), as_text(override.partition("=")[2]))
    return program


def without_program(overrides: Iterable[str]) -> list[str]:
    """The overrides that are meant for the program itself."""
    return [override for override in overrides if key_of(override) not in PROGRAM_KINDS]


def override_for(program: Program) -> str:
    """The override that names a program."""
    return f"{program.key}={quote(program.text)}"
