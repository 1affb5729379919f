"""Two trees of files as a list of changes and a unified diff, within limits."""

import difflib
import re
from dataclasses import dataclass

from ...snapshot.trees import Tree, TreeFile
from ...text import printable, shorten

MAX_FILES = 200
MAX_FILE_BYTES = 250_000
MAX_FILE_LINES = 5000
"""difflib's time can grow with the square of this."""
MAX_PATCH_LINES = 400
MAX_LINE_LENGTH = 400


@dataclass
class FileChange:
    name: str
    change: str
    """added, removed or changed."""
    added: int | None = None
    removed: int | None = None
    why_not_shown: str | None = None


def _lines(data: bytes) -> list[str]:
    """Split only at newlines, as git does, and keep them."""
    return re.findall(r"[^\n]*\n|[^\n]+", data.decode(errors="backslashreplace"))


def _header(name: str, old: TreeFile | None, new: TreeFile | None) -> list[str]:
    """Return the lines with which git starts a file's part of a patch."""
    lines = [f"diff --git a/{name} b/{name}"]
    if new and not old:
        lines.append(f"new file mode {new.mode}")
    elif old and not new:
        lines.append(f"deleted file mode {old.mode}")
    elif old and new and old.mode != new.mode:
        lines += [f"old mode {old.mode}", f"new mode {new.mode}"]
    return lines


def _hunks(change: FileChange, old: bytes | None, new: bytes | None, full: bool) -> list[str]:
    """Return a file's unified diff, and fill in the change's counts or why it has none."""
    if old is None or new is None:
        change.why_not_shown = "its stored copy is damaged"
        return []
    if b"\0" in old[:8000] or b"\0" in new[:8000]:
        change.why_not_shown = "binary"
        return []
    if not full and max(old.count(b"\n"), new.count(b"\n")) > MAX_FILE_LINES:
        change.why_not_shown = "large"
        return []
    old_name = "/dev/null" if change.change == "added" else f"a/{change.name}"
    new_name = "/dev/null" if change.change == "removed" else f"b/{change.name}"
    diff = list(difflib.unified_diff(_lines(old), _lines(new), old_name, new_name))
    change.added = sum(line.startswith("+") for line in diff[2:])
    change.removed = sum(line.startswith("-") for line in diff[2:])
    lines = []
    for line in diff:
        lines.append(line.removesuffix("\n"))
        if not line.endswith("\n"):
            lines.append(r"\ No newline at end of file")
    return lines


def _contents(tree: Tree, names: list[str]) -> dict[str, bytes]:
    """Read files. One that the tree lacks is empty, and one that is damaged is left out."""
    absent = {name: b"" for name in names if name not in tree.files}
    return absent | tree.read([name for name in names if name in tree.files])


def _kind_of_change(name: str, a: Tree, b: Tree) -> str:
    if name not in a.files:
        return "added"
    return "changed" if name in b.files else "removed"


def make_patch(
    a: Tree, b: Tree, names: list[str], full: bool
) -> tuple[list[FileChange], str, bool]:
    """Return the change to each of these files, their patch, and whether the limits cut it."""

    def is_small(name: str) -> bool:
        return all(tree.files[name].size <= MAX_FILE_BYTES for tree in (a, b) if name in tree.files)

    to_read = names if full else list(filter(is_small, names))[:MAX_FILES]
    old, new, were_read = _contents(a, to_read), _contents(b, to_read), set(to_read)
    changes, lines = [], []
    for name in names:
        change = FileChange(printable(name), _kind_of_change(name, a, b))
        changes.append(change)
        if name not in were_read:
            change.why_not_shown = "not read" if is_small(name) else "large"
            continue
        hunks = _hunks(change, old.get(name), new.get(name), full)
        if not change.why_not_shown:
            lines += _header(change.name, a.files.get(name), b.files.get(name)) + hunks
    shown = lines if full else [shorten(line, MAX_LINE_LENGTH) for line in lines[:MAX_PATCH_LINES]]
    has_skipped = any(change.why_not_shown in ("large", "not read") for change in changes)
    return changes, "".join(f"{line}\n" for line in shown), has_skipped or shown != lines
