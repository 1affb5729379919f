"""Values from very many stored configs. They have most of their text in common, and each piece is parsed once."""

import re
import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import yaml

from ...experiment.config import from_yaml, leaves

ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "absent"})()
Blocks = tuple[str, ...]
"""A config's text, cut before each top-level key."""

MAX_KEPT = 50_000
_TOP_LEVEL = re.compile(r"\n(?=[^ \n-])")


def cut(text: str) -> Blocks:
    return tuple(map(sys.intern, _TOP_LEVEL.split(text.removesuffix("\n"))))


@lru_cache(maxsize=MAX_KEPT)
def _parsed(block: str) -> dict[str, Any] | None:
    """None if it doesn't stand alone, as when it uses an anchor of another block."""
    try:
        config = from_yaml(block + "\n")
    except (yaml.YAMLError, ValueError):
        return None
    return dict(leaves(config)) if isinstance(config, dict) else None


def _readable(blocks: Blocks) -> Blocks:
    if all(_parsed(block) is not None for block in blocks):
        return blocks
    return (whole,) if _parsed(whole := "\n".join(blocks)) is not None else ()


def is_damaged(blocks: Blocks) -> bool:
    return bool(blocks) and not _readable(blocks)


def flat(blocks: Blocks) -> dict[str, Any]:
    return {
        key: value for block in _readable(blocks) for key, value in (_parsed(block) or {}).items()
    }


@lru_cache(maxsize=256)
def _line_of(key: str) -> re.Pattern[str]:
    """Finds a nested key whose value is on its line, by passing over the lines of each level's other keys."""
    *parents, last = map(re.escape, key.split("."))
    path = "".join(
        rf"{parent}:\n(?:{' ' * 2 * depth}[^\n]*+\n|\n)*?{' ' * 2 * depth}"
        for depth, parent in enumerate(parents, 1)
    )
    return re.compile(
        rf"{path}{last}: ([^\n'\"*&|>\[{{][^\n]*+)(?!\n\n|\n{' ' * (2 * len(parents) + 1)})"
    )


def value_of(blocks: Blocks, key: str) -> Any:
    """The value of a dotted key, or ABSENT."""
    start = f"{key.partition('.')[0]}:"
    for block in blocks:
        if block.startswith(start):
            if (line := _line_of(key).match(block)) and (scalar := _parsed(f"value: {line[1]}")):
                return scalar["value"]
            if key in (parsed := _parsed(block) or {}):
                return parsed[key]
    found = (parsed[key] for block in _readable(blocks) if key in (parsed := _parsed(block) or {}))
    return next(found, ABSENT)


@lru_cache(maxsize=MAX_KEPT)
def _spelled(block: str) -> dict[tuple[str, str], None]:
    return dict.fromkeys((key, repr(value)) for key, value in (_parsed(block) or {}).items())


def spellings(configs: Iterable[Blocks]) -> dict[str, set[str]]:
    """The values that each key has in any of the configs, as text, since 1, 1.0 and true give different XPs."""
    distinct: dict[str, None] = {}
    every = list(configs)
    for blocks in every:
        distinct.update(dict.fromkeys(blocks))
    if broken := {block for block in distinct if _parsed(block) is None}:
        distinct = {
            part: None
            for one in every
            for part in (one if broken.isdisjoint(one) else _readable(one))
        }
    pairs: dict[tuple[str, str], None] = {}
    for block in distinct:
        pairs.update(_spelled(block))
    found: dict[str, set[str]] = {}
    for key, text in pairs:
        found.setdefault(key, set()).add(text)
    return found
