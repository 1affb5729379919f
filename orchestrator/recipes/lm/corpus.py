"""Text files as one sequence of bytes, read on demand, and the part that each split takes."""

import bisect
import codecs
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...config.settings import Dataset
from ...errors import OrchError, UsageError
from ...util.datafiles import find_files

_NOT_TEXT = {
    codecs.BOM_UTF16_LE: "is UTF-16",
    codecs.BOM_UTF16_BE: "is UTF-16",
    b"\x1f\x8b": "is compressed with gzip",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd",
    b"PK\x03\x04": "is a zip archive",
}


@dataclass
class _TextFile:
    """A file's bytes after any byte order mark. Slicing reads them from disk."""

    path: Path
    start: int
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, span: slice) -> bytes:
        wanted = min(span.stop, self.size) - span.start
        with open(self.path, "rb", buffering=0) as file:
            file.seek(self.start + span.start)
            content = file.read(wanted)
        if len(content) != wanted:
            raise OrchError(
                f"{self.path} has become shorter since training started. "
                "Put it back, then add --retry."
            )
        return content


def _open(path: Path, key: str) -> _TextFile:
    """Refuse a file that isn't plain text, whose bytes would be learned without any error."""
    try:
        with open(path, "rb") as file:
            head = file.read(1024)
    except OSError as error:
        raise UsageError(f"{key}: {path} can't be read: {error.strerror}.") from None
    kinds = [kind for signature, kind in _NOT_TEXT.items() if head.startswith(signature)]
    if kinds or b"\0" in head:
        raise UsageError(
            f"{key}: {path} {kinds[0] if kinds else 'is binary'}. "
            "The lm recipe reads plain text: save it as UTF-8, or leave it out."
        )
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    return _TextFile(path, start, path.stat().st_size - start)


class Corpus:
    """Several texts, end to end."""

    def __init__(self, parts: Sequence[_TextFile | bytes]) -> None:
        self.parts = parts
        self._starts = [0, *itertools.accumulate(map(len, parts))]

    @classmethod
    def of_files(cls, sources: Sequence[Path], key: str) -> "Corpus":
        """Join the given files, folders and glob patterns. Errors name the config `key`."""
        matches = (find_files(source, key, Path.is_file, "text") for source in sources)
        return cls([_open(path, key) for paths in matches for path in paths])

    @classmethod
    def python_reference(cls) -> "Corpus":
        """Return the default text: Python's language reference, without repeated paragraphs."""
        from pydoc_data.topics import topics

        paragraphs = (
            paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n")
        )
        return cls(["\n\n".join(dict.fromkeys(paragraphs)).encode()])

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, size: int) -> bytes:
        """Return `size` bytes from the offset `start`, across the ends of files."""
        content = b""
        while len(content) < size:
            position = start + len(content)
            index = bisect.bisect_right(self._starts, position) - 1
            offset = position - self._starts[index]
            content += self.parts[index][offset : offset + size - len(content)]
        return content


class TextSpan(NamedTuple):
    """The bytes of a corpus from `start` up to `stop`."""

    corpus: Corpus
    start: int
    stop: int


def window_starts(start: int, stop: int, context: int) -> range:
    """Return the offsets of windows of `context` + 1 bytes, which overlap by one byte."""
    return range(start, stop - context, context)


def spans_of(corpora: dict[str, Corpus], context: int, held_out: float) -> dict[str, TextSpan]:
    """Return each split's text. Without a `valid` one, the last `held_out` of `train` validates."""
    train = corpora["train"] if "train" in corpora else Corpus.python_reference()
    corpora = corpora | {"train": train}
    spans = {split: TextSpan(corpus, 0, len(corpus)) for split, corpus in corpora.items()}
    if "valid" not in corpora and held_out:
        valid_size = max(context + 1, int(len(train) * held_out))
        cut = max(0, len(train) - valid_size)
        spans |= {"train": TextSpan(train, 0, cut), "valid": TextSpan(train, cut, len(train))}
    return spans


def require_windows(split: str, span: TextSpan, context: int, dataset: Dataset) -> None:
    """Refuse a text that is too short: for a batch if it trains, and else for one window."""
    _, start, stop = span
    windows = len(window_starts(start, stop, context))
    needed = dataset.batch_size_of(split) if split == "train" else 1
    if windows < needed:
        raise UsageError(
            f"The {split} text gives {windows} windows of model.context={context} bytes, "
            f"and needs {needed}. Give more text, or lower model.context or dataset.batch_size."
        )
