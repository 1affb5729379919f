"""Fingerprints of data: a file, a folder or a glob pattern.

Their cost is bounded however large the data is, and a copy has the same one.
"""

import glob
import hashlib
import os
import stat
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..experiment.files import BOOKKEEPING, EVALUATIONS
from .fingerprints import digest, meaning

MAX_NAMES = 50_000
"""No further subfolder is listed once so many files are known."""
MAX_SIZES = 10_000
"""Of more files than this, all count by name, and an even sample of so many by size."""
MAX_CONTENTS = 1000
"""And so many of those by content."""
MAX_BYTES = 64 << 20
"""Of more content than this at one path, evenly spaced blocks are read."""
MAX_BYTES_IN_ALL = 256 << 20
BLOCKS = 16
_NO_DATA = BOOKKEEPING | {EVALUATIONS}
"""What changes in a parent's folder while its result stays the same, as when it is tagged."""


def budget_for_each(paths: int) -> int:
    """Return the bytes to read of each path, so that a list of shards costs as its folder does."""
    return min(MAX_BYTES, MAX_BYTES_IN_ALL // paths)


def _even_sample(files: list[str], most: int) -> list[str]:
    if len(files) <= most:
        return files
    return [files[number * len(files) // most] for number in range(most)]


def _files_under(top: str, store: Path) -> list[str]:
    """List a folder breadth first, following links, without hidden files or the XP folder."""
    files: list[str] = []
    folders, seen = deque([top]), {str(store)}
    xps = os.path.realpath(store / "xps")
    while folders and len(files) + len(seen) < MAX_NAMES:
        folder = folders.popleft()
        real_path = os.path.realpath(folder)
        if real_path in seen:
            continue
        seen.add(real_path)
        is_xp = os.path.dirname(real_path) == xps
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                is_orchs = is_xp and entry.name in _NO_DATA
                if not (is_orchs or entry.name.startswith((".", "__pycache__"))):
                    (folders if entry.is_dir() else files).append(entry.path)
    return files


def _hash_content(path: str, size: int, allowance: int) -> str:
    """Hash a file, or evenly spaced blocks of it if it is larger than the allowance."""
    block, starts = size, [0]
    if size > allowance:
        block = allowance // BLOCKS
        starts = [(size - block) * number // (BLOCKS - 1) for number in range(BLOCKS)]
    content = hashlib.sha256()
    with open(path, "rb") as file:
        for start in starts:
            file.seek(start)
            content.update(file.read(block))
    return content.hexdigest()


@dataclass
class Data:
    """What lies at a path, as far as listing it tells."""

    names: list[str]
    """Relative, so that the data can move."""
    sample: dict[str, os.stat_result]

    @classmethod
    def at(cls, path: Path, store: Path) -> "Data | None":
        """List a file, a folder or a pattern. None if there is nothing."""
        if os.path.isdir(path):
            files, base = _files_under(str(path), store), str(path)
        elif os.path.exists(path):
            files, base = [str(path)], str(path)
        else:
            files = sorted(glob.glob(str(path), recursive=True))
            base = os.path.commonpath(files) if files else ""
        sample = {}
        for file in _even_sample(files, MAX_SIZES):
            with suppress(FileNotFoundError):
                status = os.stat(file)
                if stat.S_ISREG(status.st_mode):  # Reading a pipe would take from the job.
                    sample[file] = status
        return cls([file[len(base) :] for file in files], sample) if sample else None

    def stamp(self) -> str:
        """Return a digest of the files' sizes and times. While it holds, nothing needs reading."""
        dates = [
            (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            for status in self.sample.values()
        ]
        return digest(repr((self.names, dates)))

    def fingerprint(self, budget: int) -> str:
        """Return the stamp, the `budget` of bytes, and a digest of the names, sizes and content."""
        sizes = {file: status.st_size for file, status in self.sample.items()}
        smallest_first = sorted(_even_sample(list(sizes), MAX_CONTENTS), key=sizes.__getitem__)
        contents, bytes_left = {}, budget
        for done, file in enumerate(smallest_first):
            allowance = bytes_left // (len(smallest_first) - done)
            contents[file] = _hash_content(file, sizes[file], allowance)
            bytes_left -= min(sizes[file], allowance)
        files = [(size, contents.get(file)) for file, size in sizes.items()]
        return f"{self.stamp()} {budget}:{digest(repr((self.names, files)))}"

    def content(self, recorded: str) -> str:
        """Return the `meaning` to compare with a recorded fingerprint's, reading only if needed."""
        if recorded.startswith(self.stamp()):
            return meaning(recorded)
        budget = int(meaning(recorded).partition(":")[0])
        return meaning(self.fingerprint(budget))

    def is_untouched(self, since_ns: int) -> bool:
        """Whether those of its files that are older than a moment are still as they were listed."""
        return all(
            os.path.exists(file) and os.stat(file).st_mtime_ns == listed.st_mtime_ns
            for file, listed in self.sample.items()
            if listed.st_mtime_ns < since_ns
        )
