"""Text for people: messages on stderr, and users' text made harmless for a terminal."""

import re
import sys
from collections.abc import Callable, Iterable

_UNPRINTABLE = re.compile(
    "[\x00-\x1f\x7f-\x9f"  # Control characters.
    "\u2028\u2029"  # Line separators.
    "\u202a-\u202e\u2066-\u2069"  # Bidirectional overrides.
    "\ud800-\udfff]"  # Surrogates, which stand for bytes that couldn't be decoded.
)
_mask: Callable[[str], str] = str


def mask_with(mask: Callable[[str], str]) -> None:
    """Set the function that takes secrets out of messages, errors and tables."""
    global _mask
    _mask = mask


def masked(text: str) -> str:
    """Return the text without the secrets of the environment and of `.env`."""
    return _mask(text)


def printable(text: str, keep: str = "") -> str:
    """Mask secrets, and spell out whatever a terminal would act on but the characters in `keep`."""

    def spell(match: re.Match[str]) -> str:
        return match[0] if match[0] in keep else match[0].encode("unicode_escape").decode()

    return _UNPRINTABLE.sub(spell, _mask(text))


def without_colours(text: str) -> str:
    """Return the text without ANSI colour codes."""
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


def say(message: str) -> None:
    """Print a message to stderr. Results go to stdout."""
    print(printable(message, keep="\n\t"), file=sys.stderr, flush=True)


def shorten(text: str, width: int = 80) -> str:
    """Cut the text to `width` characters, ending it with an ellipsis."""
    if len(text) > width:
        text = masked(text)  # Half a secret would not be recognised later.
    return text if len(text) <= width else text[: width - 3] + "..."


def count(number: int, noun: str) -> str:
    """Return such as "1 XP" or "1,200 XPs"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(items: Iterable[str], most: int = 8) -> str:
    """Return the first few items with commas, and how many more there are."""
    listed = list(items)
    more = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more
