"""The token cache: data that is tokenized once for each content and tokenizer, and memory-mapped.

A folder holds `tokens`, all sequences end to end as int32; `ends`, their offsets as int64;
`origins`, each item's record number as int64; and `summary.json`.
"""

import hashlib
import itertools
import os
import shutil
import time
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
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
from .samples import ToSamples

VERSION = 3
"""Raise it when the files change, or how records become tokens. Each folder's name hashes it."""
_CHUNK_RECORDS = 512
_ABANDONED_SECONDS = 24 * 3600


@dataclass
class TokenSummary:
    """What tokenizing some records gave, as it is stored and logged."""

    sequences: int
    """How many are in one item: two for a preference pair."""
    records: int = 0
    items: int = 0
    tokens: int = 0
    counted: int = 0
    truncated: int = 0
    dropped: int = 0
    formats: dict[str, int] = field(default_factory=dict)

    def main_format(self) -> str | None:
        """Return the format of most items."""
        return max(self.formats, key=self.formats.__getitem__, default=None)

    def __str__(self) -> str:
        losses = {"truncated": self.truncated, "dropped": self.dropped}
        too_long = ", ".join(f"{number:,} {word}" for word, number in losses.items() if number)
        text = (
            f"{count(self.records, 'record')} ({', '.join(self.formats)}), "
            f"{count(self.tokens, 'token')}, {self.counted:,} of them in the loss"
        )
        return f"{text}; too long: {too_long}" if too_long else text


class Tokenized:
    """A dataset of the items in a cache folder, or of the `chosen` ones among them.

    An item is a list of token sequences. Loader workers map the same files.
    """

    deterministic = True

    def __init__(self, folder: Path, summary: TokenSummary, chosen: Any = None) -> None:
        self.folder = folder
        self.summary = summary
        self._chosen = chosen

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
        tokens, ends = self._arrays
        items = range(len(self)) if self._chosen is None else self._chosen
        first = int(items[index]) * self.summary.sequences
        offsets = ends[first : first + self.summary.sequences + 1]
        return [np.array(tokens[start:stop]) for start, stop in itertools.pairwise(offsets)]

    def split(self, share: float) -> tuple["Tokenized", "Tokenized"]:
        """Return the items to train on, and those of a held-out `share` of the records.

        The split doesn't depend on the seed, so that XPs can be compared.
        """
        origins = self._map("origins", "<i8")
        numbers = np.unique(origins)
        # Unlike a Generator's, a RandomState's numbers are the same in every release of NumPy.
        order = np.random.RandomState(0).permutation(numbers)
        is_held = np.isin(origins, order[: held_out_count(len(numbers), share)])
        train = Tokenized(self.folder, self.summary, np.flatnonzero(~is_held))
        valid = Tokenized(self.folder, self.summary, np.flatnonzero(is_held))
        return train, valid


def digest_of(files: Sequence[Path]) -> str:
    """Return a hash of the files' contents and kinds, but not of their paths."""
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
    """Turns records into items of `sequences` token sequences each, in memory or on disk."""

    encoder: Encoder
    to_samples: ToSamples
    sequences: int

    def _items(
        self,
        chunk: Iterable[Record],
        problems: Problems,
        summary: TokenSummary,
        tally: Counter[str],
    ) -> Iterable[tuple[int, list[Tokens]]]:
        """Yield the items of some records, each with the number of its record."""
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
                whole = sequences[start : start + self.sequences]
                try:
                    for item in self.encoder.fit(whole, format == "text", tally):
                        yield summary.records, item
                except BadRecord as error:
                    problems.add(record.where, str(error))

    def _counted(
        self, unread: Iterator[Record], problems: Problems, summary: TokenSummary
    ) -> Iterator[tuple[int, list[Tokens]]]:
        """Yield the items of all records, a chunk at a time, and count them in `summary`."""
        tally = Counter[str]()
        while chunk := list(itertools.islice(unread, _CHUNK_RECORDS)):
            for number, item in self._items(chunk, problems, summary, tally):
                summary.items += 1
                summary.tokens += sum(map(len, item))
                summary.counted += sum(token >= 0 for sequence in item for token in sequence[1:])
                yield number, item
        summary.truncated += tally["truncated"]
        summary.dropped += tally["dropped"]

    def in_memory(
        self, values: Iterable[Any], source: str
    ) -> tuple[list[list[Tokens]], TokenSummary]:
        """Tokenize records that aren't in a file. Errors call them `source`."""
        summary, problems = TokenSummary(self.sequences), Problems()
        numbered = (
            Record(Path(source), f"record {number}", value)
            for number, value in enumerate(values, 1)
        )
        items = [item for _, item in self._counted(numbered, problems, summary)]
        problems.check()
        return items, summary

    def _write(
        self, files: Sequence[Path], tokens: BinaryIO, ends: BinaryIO, origins: BinaryIO
    ) -> TokenSummary:
        summary, problems = TokenSummary(self.sequences), Problems()
        end = 0
        ends.write(array("q", [0]))
        with progress_bar("Tokenizing", len(files)) as advance:
            for path in files:
                for number, item in self._counted(read_records(path, problems), problems, summary):
                    origins.write(array("q", [number]))
                    for sequence in item:
                        tokens.write(array("i", sequence))
                        end += len(sequence)
                        ends.write(array("q", [end]))
                advance()
        problems.check()
        return summary

    def build(self, files: Sequence[Path], folder: Path, key: str, audience: Audience) -> None:
        """Tokenize files into `folder`, which appears whole or not at all.

        Of several jobs that build it at once, the first to finish wins. Errors name the config
        `key`, and only the `audience` may read the folder.
        """
        draft = folder.with_name(f".{folder.name}.{os.urandom(6).hex()}.tmp")
        try:
            draft.mkdir(parents=True)
            audience.limit_for_good(draft)
            _remove_abandoned(folder.parent)
            with (
                open(draft / "tokens", "wb") as tokens,
                open(draft / "ends", "wb") as ends,
                open(draft / "origins", "wb") as origins,
            ):
                summary = self._write(files, tokens, ends, origins)
                for file in (tokens, ends, origins):
                    file.flush()
                    os.fsync(file.fileno())
            if not summary.items:
                why = "it has no records"
                if summary.dropped:
                    limit = self.encoder.max_length
                    why = f"all its records are over {limit:,} tokens. Raise solver.max_length"
                raise UsageError(f"{key} gives nothing to use: {why}.")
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
    """Delete the drafts that killed jobs have left."""
    for draft in parent.glob(".*.tmp"):
        with suppress(OSError):
            last_written = max(path.stat().st_mtime for path in (draft, *draft.iterdir()))
            if time.time() - last_written > _ABANDONED_SECONDS:
                shutil.rmtree(draft)


def open_cached(folder: Path) -> Tokenized | None:
    """Return the dataset in a cache folder, or None if that is missing or damaged."""
    with suppress(RecordError, OSError):
        if summary := records.read(folder / "summary.json", TokenSummary):
            sizes = [(folder / name).stat().st_size for name in ("tokens", "ends", "origins")]
            offsets = summary.items * summary.sequences + 1
            if sizes == [4 * summary.tokens, 8 * offsets, 8 * summary.items]:
                return Tokenized(folder, summary)
    return None
