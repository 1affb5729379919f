"""Two trees of files as a list of changes and a unified diff, within limits."""

import difflib
import re
from dataclasses import dataclass

from ...states.staleness.trees import Entry, Tree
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
    return re.findall(r"[^\n]*\n|[^\n]+", data.decode(errors="backslashreplace"))


def _header(name: str, old: Entry | None, new: Entry | None) -> list[str]:
    lines = [f"diff --git a/{name} b/{name}"]
    if old and new:
        return lines + [f"old mode {old.mode}", f"new mode {new.mode}"] * (old.mode != new.mode)
    return lines + (
        [f"new file mode {new.mode}"] if new else [f"deleted file mode {old.mode}"] if old else []
    )


def _body(change: FileChange, old: bytes | None, new: bytes | None, full: bool) -> list[str]:
    """The file's part of the patch. Fills in the change's counts, or why it has none."""
    if old is None or new is None:
        change.why_not_shown = "its stored copy is damaged"
    elif b"\0" in old[:8000] or b"\0" in new[:8000]:
        change.why_not_shown = "binary"
    elif not full and max(old.count(b"\n"), new.count(b"\n")) > MAX_FILE_LINES:
        change.why_not_shown = "large"
    else:
        before = "/dev/null" if change.change == "added" else f"a/{change.name}"
        after = "/dev/null" if change.change == "removed" else f"b/{change.name}"
        lines = list(difflib.unified_diff(_lines(old), _lines(new), before, after))
        change.added, change.removed = (sum(line[0] == sign for line in lines[2:]) for sign in "+-")
        return [
            part
            for line in lines
            for part in (
                [line[:-1]] if line[-1] == "\n" else [line, r"\ No newline at end of file"]
            )
        ]
    return []


def make_patch(
    a: Tree, b: Tree, names: list[str], full: bool
) -> tuple[list[FileChange], str, bool]:
    """The change to each of these files, their patch, and whether the limits left anything out of it."""
    is_small = {
        n: all(n not in t.files or t.files[n].size <= MAX_FILE_BYTES for t in (a, b)) for n in names
    }
    wanted = dict.fromkeys(
        names if full else [name for name in names if is_small[name]][:MAX_FILES]
    )
    old, new = (
        {name: b"" for name in wanted if name not in tree.files}
        | tree.read([n for n in wanted if n in tree.files])
        for tree in (a, b)
    )
    changes, lines = [], []
    for name in names:
        kind = "added" if name not in a.files else "removed" if name not in b.files else "changed"
        changes.append(change := FileChange(printable(name), kind))
        if name not in wanted:
            change.why_not_shown = "not read" if is_small[name] else "large"
            continue
        body = _body(change, old.get(name), new.get(name), full)
        if not change.why_not_shown:
            lines += [*_header(change.name, a.files.get(name), b.files.get(name)), *body]
    shown = lines if full else [shorten(line, MAX_LINE_LENGTH) for line in lines[:MAX_PATCH_LINES]]
    is_cut = shown != lines or any(
        change.why_not_shown in ("large", "not read") for change in changes
    )
    return changes, "".join(f"{line}\n" for line in shown), is_cut
