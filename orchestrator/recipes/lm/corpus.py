"""Text files end to end, read from disk as they are needed, and how they divide among the splits."""

import bisect
import codecs
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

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
class _File:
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
                f"{self.path} has become shorter since training started. Put it back, then add --retry."
            )
        return content


def _open(path: Path, key: str) -> _File:
    try:
        with open(path, "rb") as file:
            head = file.read(1024)
    except OSError as error:
        raise UsageError(f"{key}: {path} can't be read: {error.strerror}.") from None
    kind = next(
        (kind for mark, kind in _NOT_TEXT.items() if head.startswith(mark)),
        "is binary" * (b"\0" in head),
    )
    if kind:
        raise UsageError(
            f"{key}: {path} {kind}. The lm recipe reads plain text: save it as UTF-8, or leave it out."
        )
    start = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
    return _File(path, start, path.stat().st_size - start)


class Corpus:
    """Several texts, end to end."""

    def __init__(self, parts: Sequence[_File | bytes]) -> None:
        self.parts = parts
        self._starts = [0, *itertools.accumulate(map(len, parts))]

    @classmethod
    def of_files(cls, sources: Sequence[Path], key: str) -> "Corpus":
        found = (
            path for source in sources for path in find_files(source, key, Path.is_file, "text")
        )
        return cls([_open(path, key) for path in found])

    @classmethod
    def python_reference(cls) -> "Corpus":
        """The language reference that ships with Python. Some topics repeat others, and each paragraph is kept once."""
        from pydoc_data.topics import topics

        paragraphs = (
            paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n")
        )
        return cls(["\n\n".join(dict.fromkeys(paragraphs)).encode()])

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, size: int) -> bytes:
        content = b""
        while len(content) < size:
            at = start + len(content)
            number = bisect.bisect_right(self._starts, at) - 1
            within = at - self._starts[number]
            content += self.parts[number][within : within + size - len(content)]
        return content


Span = tuple[Corpus, int, int]


def window_starts(start: int, stop: int, context: int) -> range:
    return range(start, stop - context, context)


def spans_of(corpora: dict[str, Corpus], context: int, held_out: float) -> dict[str, Span]:
    """Each split's text, with where it starts and stops."""
    train = corpora["train"] if "train" in corpora else Corpus.python_reference()
    spans = {
        split: (corpus, 0, len(corpus)) for split, corpus in (corpora | {"train": train}).items()
    }
    if "valid" not in corpora and held_out:
        cut = max(0, len(train) - max(context + 1, int(len(train) * held_out)))
        spans |= {"train": (train, 0, cut), "valid": (train, cut, len(train))}
    return spans


def require_windows(split: str, span: Span, context: int, dataset: Dataset) -> None:
    found, needed = (
        len(window_starts(*span[1:], context)),
        dataset.batch_size_of(split) if split == "train" else 1,
    )
    if found < needed:
        raise UsageError(
            f"The {split} text gives {found} windows of model.context={context} bytes, "
            f"and needs {needed}. Give more text, or lower model.context or dataset.batch_size."
        )
