"""Asking the user before something is cancelled or deleted."""

import sys

from ..text import say


def has_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def ask(question: str) -> bool:
    """Ask on the terminal whether to go ahead. Without a terminal, the answer is no."""
    if not has_terminal():
        return False
    say(f"{question}\nGo ahead? [y/N]")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def ask_or_tell(question: str) -> bool:
    """Ask, or without a terminal say what happens and go ahead.

    This is for a command that names a single XP, which scripts may clear as they do with Dora.
    """
    if has_terminal():
        return ask(question)
    say(question)
    return True
