"""Text for people: messages on stderr, and users' text made harmless for a terminal."""

import re
import sys
from collections.abc import Callable, Iterable

# Control characters, line separators, bidirectional overrides, and the surrogates that stand for undecodable bytes.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_mask: Callable[[str], str] = str


def mask_with(mask: Callable[[str], str]) -> None:
    global _mask
    _mask = mask


def masked(text: str) -> str:
    """The text without the secrets of the environment and of `.env`."""
    return _mask(text)


def printable(text: str, keep: str = "") -> str:
    """Spell out whatever a terminal would act on, except the characters in `keep`. Secrets are masked."""
    return _UNPRINTABLE.sub(
        lambda m: m[0] if m[0] in keep else m[0].encode("unicode_escape").decode(), _mask(text)
    )


def without_colours(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


def say(message: str) -> None:
    print(printable(message, keep="\n\t"), file=sys.stderr, flush=True)


def shorten(text: str, width: int = 80) -> str:
    text = (
        text if len(text) <= width else masked(text)
    )  # Half a secret would no longer be recognised.
    return text if len(text) <= width else text[: width - 3] + "..."


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(items: Iterable[str], most: int = 8) -> str:
    """The first few items, and how many more there are."""
    listed = list(items)
    return ", ".join(listed[:most]) + (
        f" and {len(listed) - most:,} more" if len(listed) > most else ""
    )
