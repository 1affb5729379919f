"""Fingerprints of data: a file, a folder or a glob pattern. Their cost is bounded, and a copy has the same one."""

import glob
import hashlib
import os
import stat
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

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


def budget_for_each(paths: int) -> int:
    """A list of a hundred shards must not cost a hundred times what their folder would."""
    return min(MAX_BYTES, MAX_BYTES_IN_ALL // paths)


def _evenly(files: list[str], most: int) -> list[str]:
    return (
        files
        if len(files) <= most
        else [files[number * len(files) // most] for number in range(most)]
    )


def _files_under(top: str, store: Path) -> list[str]:
    files: list[str] = []
    folders, seen = deque([top]), {str(store)}
    while folders and len(files) + len(seen) < MAX_NAMES:
        folder = folders.popleft()
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if not entry.name.startswith((".", "__pycache__")):
                    (folders if entry.is_dir() else files).append(entry.path)
    return files


def _read(path: str, size: int, allowance: int) -> str:
    content = hashlib.sha256()
    block = size if size <= allowance else allowance // BLOCKS
    starts = (
        [0]
        if size <= allowance
        else [(size - block) * number // (BLOCKS - 1) for number in range(BLOCKS)]
    )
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
        """None if there is nothing."""
        if os.path.isdir(path):
            files, base = _files_under(str(path), store), str(path)
        elif os.path.exists(path):
            files, base = [str(path)], str(path)
        else:
            files = sorted(glob.glob(str(path), recursive=True))
            base = os.path.commonpath(files) if files else ""
        sample = {}
        for file in _evenly(files, MAX_SIZES):
            with suppress(FileNotFoundError):
                if stat.S_ISREG(
                    (status := os.stat(file)).st_mode
                ):  # Reading a pipe would take from the job.
                    sample[file] = status
        return cls([file[len(base) :] for file in files], sample) if sample else None

    def stamp(self) -> str:
        """While this is the same, nothing needs reading. A copy has another."""
        dates = [
            (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            for status in self.sample.values()
        ]
        return digest(repr((self.names, dates)))

    def fingerprint(self, budget: int) -> str:
        """The stamp, then the bytes that may be read and a digest of the names, sizes and content."""
        contents, left = {}, budget
        smallest_first = sorted(
            _evenly(list(self.sample), MAX_CONTENTS), key=lambda file: self.sample[file].st_size
        )
        for done, file in enumerate(smallest_first):
            size, allowance = self.sample[file].st_size, left // (len(smallest_first) - done)
            contents[file] = _read(file, size, allowance)
            left -= min(size, allowance)
        files = [(status.st_size, contents.get(file)) for file, status in self.sample.items()]
        return f"{self.stamp()} {budget}:{digest(repr((self.names, files)))}"

    def content(self, recorded: str) -> str:
        """The digest that decides, taken from the recorded fingerprint if no file has been touched since."""
        if recorded.startswith(self.stamp()):
            return meaning(recorded)
        return meaning(self.fingerprint(int(meaning(recorded).partition(":")[0])))

    def is_untouched(self, since_ns: int) -> bool:
        """Whether those of its files that are older than this moment are still as they were listed."""
        older = {
            file: status.st_mtime_ns
            for file, status in self.sample.items()
            if status.st_mtime_ns < since_ns
        }
        return all(
            os.path.exists(file) and os.stat(file).st_mtime_ns == then
            for file, then in older.items()
        )
