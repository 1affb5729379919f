"""What `orch gc` found, as data and as text."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..text import count, printable, shorten, some
from ..util.tables import align
from .disk import size_text

TITLES = {
    "xps": "XPs",
    "replaced": "Replaced results",
    "checkpoints": "Old checkpoints",
    "snapshots": "Unused snapshots",
    "leftovers": "Leftovers",
}
KINDS = tuple(TITLES)
"""In the order of deletion: an XP that goes can leave a snapshot unused."""
SECONDS_IN = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}


@dataclass
class GarbageItem:
    """A file or folder that `gc` can delete."""

    kind: str
    path: Path
    bytes: int
    changed: float
    note: str = ""
    sig: str | None = None
    """The XP that it is, or is part of."""
    deleted: bool = False
    reason: str | None = None
    """Why it is still there although its deletion was confirmed."""
    failed: bool = False

    def record(self) -> dict[str, Any]:
        keys = ("kind", "path", "sig", "bytes", "changed", "note", "deleted", "reason")
        return {key: getattr(self, key) for key in keys} | {"path": str(self.path)}


@dataclass
class KeptItem:
    """Something that `gc` holds back, and why."""

    kind: str
    path: Path
    reason: str


def total_bytes(items: Iterable[GarbageItem]) -> int:
    """The size of the items. A checkpoint that is listed together with its XP counts once."""
    sizes = {item.path: item.bytes for item in items}
    return sum(size for path, size in sizes.items() if sizes.keys().isdisjoint(path.parents))


@dataclass
class Garbage:
    """What `gc` found, and what became of it."""

    folder: Path
    items: list[GarbageItem] = field(default_factory=list)
    kept: list[KeptItem] = field(default_factory=list)
    """What would be listed if it weren't in use, or in doubt."""
    notes: list[str] = field(default_factory=list)

    def of_kind(self, kind: str) -> list[GarbageItem]:
        return [item for item in self.items if item.kind == kind]

    @property
    def freed(self) -> int:
        """The bytes that were deleted."""
        return total_bytes(item for item in self.items if item.deleted)

    def record(self) -> dict[str, Any]:
        return {
            "folder": str(self.folder),
            "items": [item.record() for item in self.items],
            "kept": [vars(kept) | {"path": str(kept.path)} for kept in self.kept],
            "notes": self.notes,
            "bytes": total_bytes(self.items),
            "freed": self.freed,
        }


def _age_text(changed: float) -> str:
    age = max(0.0, time.time() - changed)
    unit = next((unit for unit in "dhm" if age >= SECONDS_IN[unit]), "s")
    return f"{age // SECONDS_IN[unit]:.0f}{unit}"


def amount(items: Sequence[GarbageItem]) -> str:
    """How many items there are and how large, as in "3 items, 2.0 KiB"."""
    return f"{count(len(items), 'item')}, {size_text(total_bytes(items))}"


def _kept_lines(garbage: Garbage) -> list[str]:
    by_reason = defaultdict(list)
    for kept in garbage.kept:
        by_reason[kept.reason].append(str(kept.path.relative_to(garbage.folder)))
    return [f"  {some(paths, 3)}: {shorten(reason, 300)}" for reason, paths in by_reason.items()]


def listing_text(garbage: Garbage) -> str:
    """The listing that `orch gc` prints."""
    lines = []
    for kind, title in TITLES.items():
        items = garbage.of_kind(kind)
        if not items:
            continue
        lines.append(f"{title}: {amount(items)}")
        rows = [
            [
                size_text(item.bytes),
                _age_text(item.changed),
                str(item.path.relative_to(garbage.folder)),
                shorten(item.note, 100),
            ]
            for item in items
        ]
        lines += [f"  {line}" for line in align(rows, right=(0, 1))]
    if garbage.kept:
        lines += ["Kept:", *_kept_lines(garbage)]
    total = f"Total: {amount(garbage.items)}" if garbage.items else "Nothing to delete"
    return "\n".join(map(printable, [*lines, f"{total} in {garbage.folder}"]))
