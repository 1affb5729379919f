"""Preference pairs of two whole transcripts: where the prompt ends and the answers begin."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from .fields import BadRecord
from .messages import Message

_SPEAKER = re.compile(r"((?:\A\s*|\n\n)Human:|\n\nAssistant:)")


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of the common prefix of two sequences."""
    low, high = 0, min(len(first), len(second))
    while low < high:  # Comparing slices is far faster than comparing items.
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def shared_turns(chosen: list[Message], rejected: list[Message]) -> int:
    """Return how many messages come before the answers. Each side keeps at least its last."""
    shared = shared_length(chosen[:-1], rejected[:-1])
    roles = {chosen[shared]["role"], rejected[shared]["role"]} - {"assistant"}
    if roles:
        raise BadRecord(
            f"its 'chosen' and 'rejected' part at message {shared + 1}, which is the "
            f"{min(roles)}'s, so they aren't two answers to one prompt. "
            "Give both the same start, and then an answer of the assistant."
        )
    return shared


def shared_words(chosen: str, rejected: str) -> str:
    """Return the start that two texts share, up to the last whole word before they part."""
    shared = chosen[: shared_length(chosen[:-1], rejected[:-1])]
    last_word = "".join(itertools.takewhile(lambda char: not char.isspace(), reversed(shared)))
    if last_word == shared[::-1] and not shared.isascii():  # A script that has no blanks.
        return shared
    return shared[: len(shared) - len(last_word)].rstrip()


def is_prose(text: str) -> bool:
    """Whether a text could be a prompt, unlike an id or the name of a source."""
    return len(text.split()) > 1 or "?" in text or not text.isascii()


def is_dialogue(text: str) -> bool:
    """Whether a text has `Human:` and `Assistant:` before its turns, as Anthropic's HH data."""
    return text.lstrip().startswith("Human:") and "\n\nAssistant:" in text


def dialogue_turns(text: str) -> list[tuple[str, str]]:
    """Return each speaker's label and what follows it, which together are the whole text."""
    parts = _SPEAKER.split(text)[1:]
    return list(zip(parts[::2], parts[1::2], strict=True))


def dialogue_messages(text: str) -> list[Message]:
    """Return the turns of an HH transcript as messages."""
    messages = []
    for label, words in dialogue_turns(text):
        role = "user" if label.endswith("Human:") else "assistant"
        messages.append({"role": role, "content": words.removeprefix(" ")})
    return messages
