"""Preference pairs whose two sides are whole transcripts: where the shared start ends and the answers begin."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from .fields import BadRecord
from .messages import Message

_SPEAKER = re.compile(r"((?:\A\s*|\n\n)Human:|\n\nAssistant:)")


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items two sequences have in common at their start."""
    low, high = 0, min(len(first), len(second))
    while low < high:  # Comparing slices is far faster than comparing items.
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def shared_turns(chosen: list[Message], rejected: list[Message]) -> int:
    """How many messages come before the answers. Each side keeps at least its last."""
    shared = shared_length(chosen[:-1], rejected[:-1])
    roles = {chosen[shared]["role"], rejected[shared]["role"]} - {"assistant"}
    if roles:
        raise BadRecord(
            f"its 'chosen' and 'rejected' part at message {shared + 1}, which is the {min(roles)}'s, so they aren't "
            "two answers to one prompt. Give both the same start, and then an answer of the assistant."
        )
    return shared


def shared_words(chosen: str, rejected: str) -> str:
    """The start that two texts share, without the word in which they part or the blank before it."""
    shared = chosen[: shared_length(chosen[:-1], rejected[:-1])]
    last_word = "".join(itertools.takewhile(lambda char: not char.isspace(), reversed(shared)))
    if last_word == shared[::-1] and not shared.isascii():  # A script that has no blanks.
        return shared
    return shared[: len(shared) - len(last_word)].rstrip()


def is_prose(text: str) -> bool:
    """Whether a text could be a prompt, unlike an id or the name of a source."""
    return len(text.split()) > 1 or "?" in text or not text.isascii()


def is_dialogue(text: str) -> bool:
    """Whether a text is a transcript as in Anthropic's HH data, with `Human:` and `Assistant:` before the turns."""
    return text.lstrip().startswith("Human:") and "\n\nAssistant:" in text


def dialogue_turns(text: str) -> list[tuple[str, str]]:
    """Each speaker's label and what follows it, which together give the text back."""
    parts = _SPEAKER.split(text)[1:]
    return list(zip(parts[::2], parts[1::2], strict=True))


def dialogue_messages(text: str) -> list[Message]:
    return [
        {
            "role": "user" if label.endswith("Human:") else "assistant",
            "content": said.removeprefix(" "),
        }
        for label, said in dialogue_turns(text)
    ]
