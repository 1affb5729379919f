"""Tokenized data on disk, made once for each content and tokenizer, and read as it is needed."""

import hashlib
import itertools
import os
import shutil
import time
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ...errors import OrchError, RecordError, UsageError
from ...secrets.audience import Audience
from ...text import count
from ...util import records
from ...util.datafiles import Problems, Record, kind_of, read_records
from ...util.progress import progress_bar
from .encoding import Encoder, Tokens
from .fields import BadRecord
from .options import held_out_count
from .samples import Layouts, Sample

VERSION = 3
"""Of the files, and of how records become tokens. It is part of each folder's name."""
_CHUNK_RECORDS = 512
_ABANDONED_SECONDS = 24 * 3600

ToSamples = Callable[[Layouts, Any], list[Sample]]


@dataclass
class Summary:
    sequences: int
    """In one item: two for a preference pair."""
    records: int = 0
    items: int = 0
    tokens: int = 0
    counted: int = 0
    truncated: int = 0
    dropped: int = 0
    formats: dict[str, int] = field(default_factory=dict)

    def main_format(self) -> str | None:
        return max(self.formats, key=self.formats.__getitem__, default=None)

    def __str__(self) -> str:
        losses = [
            f"{number:,} {word}"
            for word in ("truncated", "dropped")
            if (number := getattr(self, word))
        ]
        exit_record = f"; too long: {', '.join(losses)}" if losses else ""
        return (
            f"{count(self.records, 'record')} ({', '.join(self.formats)}), {count(self.tokens, 'token')}, "
            f"{self.counted:,} of them in the loss{exit_record}"
        )


class Tokenized:
    """A dataset whose items are lists of token sequences. Loader workers map the same files."""

    deterministic = True

    def __init__(self, folder: Path, summary: Summary, chosen: Any = None) -> None:
        self.folder, self.summary, self._chosen = folder, summary, chosen

    def _map(self, name: str, dtype: str) -> Any:
        return np.memmap(self.folder / name, dtype, "r")

    @cached_property
    def _arrays(self) -> tuple[Any, Any]:
        return self._map("tokens", "<i4"), self._map("ends", "<i8")

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_arrays"}

    def __len__(self) -> int:
        return self.summary.items if self._chosen is None else len(self._chosen)

    def __getitem__(self, index: int) -> list[Any]:
        (tokens, ends), each = self._arrays, self.summary.sequences
        first = each * (
            range(len(self))[index] if self._chosen is None else int(self._chosen[index])
        )
        return [
            np.array(tokens[start:stop])
            for start, stop in itertools.pairwise(ends[first : first + each + 1])
        ]

    def split(self, share: float) -> tuple["Tokenized", "Tokenized"]:
        """The items to train on, and those of a share of the records. No seed moves them, so XPs can be compared."""
        origins = self._map("origins", "<i8")
        numbers = np.unique(origins)
        order = np.random.RandomState(0).permutation(
            numbers
        )  # Unlike a Generator's, this stream is fixed for good.
        is_held = np.isin(origins, order[: held_out_count(len(numbers), share)])
        train, valid = (
            Tokenized(self.folder, self.summary, np.flatnonzero(mask))
            for mask in (~is_held, is_held)
        )
        return train, valid


def digest_of(files: Sequence[Path]) -> str:
    """Of the files' contents and kinds, and not of where they are."""
    digest = hashlib.sha256()
    for path in files:
        try:
            with open(path, "rb") as file:
                digest.update(
                    f"{kind_of(path)}".encode() + hashlib.file_digest(file, "sha256").digest()
                )
        except OSError as error:
            raise UsageError(f"{path} can't be read: {error.strerror}.") from None
    return digest.hexdigest()


@dataclass
class Tokenizing:
    """One way to turn records into items of `sequences` token sequences each."""

    encoder: Encoder
    to_samples: ToSamples
    sequences: int

    def _items(
        self, chunk: Iterable[Record], problems: Problems, summary: Summary, tally: Counter[str]
    ) -> Iterable[tuple[int, list[Tokens]]]:
        """Each with the number of its record."""
        parsed = []
        for record in chunk:
            try:
                parsed.append((record, self.to_samples(self.encoder.layouts, record.value)))
            except BadRecord as error:
                problems.add(record.where, str(error))
            except Exception as error:  # Of an edited recipe's own code.
                error.add_note(f"The record is in {record.where}.")
                raise
        encoded = iter(self.encoder.encode([sample for _, samples in parsed for sample in samples]))
        for record, samples in parsed:
            summary.records += 1
            sequences = [next(encoded) for _ in samples]
            for start in range(0, len(samples), self.sequences):
                format = samples[start].format
                summary.formats[format] = summary.formats.get(format, 0) + 1
                try:
                    for item in self.encoder.fit(
                        sequences[start : start + self.sequences], format == "text", tally
                    ):
                        yield summary.records, item
                except BadRecord as error:
                    problems.add(record.where, str(error))

    def _counted(
        self, found: Iterator[Record], problems: Problems, summary: Summary
    ) -> Iterator[tuple[int, list[Tokens]]]:
        tally = Counter[str]()
        while chunk := list(itertools.islice(found, _CHUNK_RECORDS)):
            for number, item in self._items(chunk, problems, summary, tally):
                summary.items += 1
                summary.tokens += sum(map(len, item))
                summary.counted += sum(token >= 0 for sequence in item for token in sequence[1:])
                yield number, item
        summary.truncated += tally["truncated"]
        summary.dropped += tally["dropped"]

    def in_memory(self, values: Iterable[Any], source: str) -> tuple[list[list[Tokens]], Summary]:
        summary, problems = Summary(self.sequences), Problems()
        found = (
            Record(Path(source), f"record {number}", value)
            for number, value in enumerate(values, 1)
        )
        items = [item for _, item in self._counted(found, problems, summary)]
        problems.check()
        return items, summary

    def _write(
        self, files: Sequence[Path], tokens: BinaryIO, ends: BinaryIO, origins: BinaryIO
    ) -> Summary:
        summary, problems, end = Summary(self.sequences), Problems(), 0
        ends.write(array("q", [0]))
        with progress_bar("Tokenizing", len(files)) as advance:
            for path in files:
                for number, item in self._counted(read_records(path, problems), problems, summary):
                    origins.write(array("q", [number]))
                    for sequence in item:
                        tokens.write(array("i", sequence))
                        ends.write(array("q", [end := end + len(sequence)]))
                advance()
        problems.check()
        return summary

    def build(self, files: Sequence[Path], folder: Path, key: str, audience: Audience) -> None:
        """The folder appears whole. Of several jobs that build it at once, the first to finish wins."""
        draft = folder.with_name(f".{folder.name}.{os.urandom(6).hex()}.tmp")
        try:
            draft.mkdir(parents=True)
            audience.limit_for_good(draft)
            _remove_abandoned(folder.parent)
            with (
                open(draft / "tokens", "wb") as a,
                open(draft / "ends", "wb") as b,
                open(draft / "origins", "wb") as c,
            ):
                summary = self._write(files, a, b, c)
                for file in (a, b, c):
                    file.flush()
                    os.fsync(file.fileno())
            if not summary.items:
                why = f"all its records are over {self.encoder.max_length:,} tokens. Raise solver.max_length"
                raise UsageError(
                    f"{key} gives nothing to use: {why if summary.dropped else 'it has no records'}."
                )
            records.write(draft / "summary.json", summary)
            if open_cached(folder) is None:
                shutil.rmtree(folder, ignore_errors=True)
                draft.rename(folder)
        except OSError as error:
            if open_cached(folder) is None:
                raise OrchError(
                    f"The tokens of {key} can't be written in {folder.parent}: {error.strerror}."
                ) from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    for draft in parent.glob(".*.tmp"):
        with suppress(OSError):
            if (
                time.time() - max(path.stat().st_mtime for path in (draft, *draft.iterdir()))
                > _ABANDONED_SECONDS
            ):
                shutil.rmtree(draft)


def open_cached(folder: Path) -> Tokenized | None:
    """None if it is missing or damaged."""
    with suppress(RecordError, OSError):
        if summary := records.read(folder / "summary.json", Summary):
            sizes = [(folder / name).stat().st_size for name in ("tokens", "ends", "origins")]
            if sizes == [
                4 * summary.tokens,
                8 * (summary.items * summary.sequences + 1),
                8 * summary.items,
            ]:
                return Tokenized(folder, summary)
    return None
