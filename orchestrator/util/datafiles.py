"""Records from the data files that users bring: JSONL, JSON, CSV, Parquet and text."""

import codecs
import csv
import glob
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..errors import UsageError, did_you_mean
from ..text import count, shorten, some
from .extras import need

MAX_RECORD_CHARS = 16 << 20
MAX_JSON_CHARS = 512 << 20
MAX_DEPTH = 32
MAX_PROBLEMS = 10

_UNDECODED = re.compile("[\ud800-\udfff]")
_BLANKS = re.compile(r"[\s\ufeff]*")


class Record(NamedTuple):
    file: Path
    place: str
    """Such as "line 3", or in Parquet "row 3"."""
    value: Any
    """A line of a text file, a row as a dict, or any JSON value."""

    @property
    def where(self) -> str:
        return f"{self.file}, {self.place}"


class CsvRow(dict[str, str]):
    """A row of a CSV file, in which a list or a mapping can only be text."""


class Struct(dict[str, Any]):
    """A mapping inside a Parquet row. It has a null for each key that only other rows have."""


class Problems:
    """Collects the first few bad records, so that one reading reports them together."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def add(self, where: str, what: str) -> None:
        self.found.append(f"{where}: {what}")
        if len(self.found) >= MAX_PROBLEMS:
            self.check("Reading stopped there. ")

    def check(self, remark: str = "") -> None:
        if len(self.found) == 1:
            raise UsageError(self.found[0])
        if self.found:
            listed = "".join(f"\n  - {problem}" for problem in self.found)
            raise UsageError(f"{len(self.found)} bad records. {remark}Mend or remove them:{listed}")


def _open(path: Path) -> IO[str]:
    """Bytes that aren't UTF-8 are kept, so that they can be reported with their line."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file:
        head = file.read(64)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in head[:2]:
        raise UsageError(f"{path} is not UTF-8 text: it is UTF-16 or binary. Save it as UTF-8.")
    if head.startswith(b"version https://git-lfs"):
        raise UsageError(
            f"{path} is a pointer of Git LFS, not the data. Fetch it with `git lfs pull`."
        )
    return opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape")


def _lines(path: Path) -> Iterator[str]:
    with _open(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1):
            if len(line) > MAX_RECORD_CHARS:
                raise UsageError(
                    f"{path}, line {number}: it is longer than the limit of {MAX_RECORD_CHARS:,} characters. Split it."
                )
            yield line


def _flaw(value: Any, depth: int = 0) -> str | None:
    if isinstance(value, str):
        return (
            None
            if value.isascii() or not _UNDECODED.search(value)
            else "it is not valid UTF-8. Save it as UTF-8."
        )
    if not isinstance(value, dict | list):
        return None
    if depth >= MAX_DEPTH:
        return f"it nests more than {MAX_DEPTH} levels deep. Flatten it."
    parts = itertools.chain(value, value.values()) if isinstance(value, dict) else value
    return next(filter(None, (_flaw(part, depth + 1) for part in parts)), None)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(made := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(
            f"it has {shorten(next(n for i, n in enumerate(names) if n in names[:i]))!r} twice"
        )
    return made


_decoder = json.JSONDecoder(object_pairs_hook=_object, strict=False)


def _not_json(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return f"it nests more than {MAX_DEPTH} levels deep. Flatten it."
    if isinstance(error, json.JSONDecodeError):
        return f"it is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
    return f"{shorten(str(error), 200)}."


def parse_json(text: str) -> Any:
    """The value of JSON text inside a record, under a file's rules. A ValueError says what is wrong with it."""
    try:
        value = _decoder.decode(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(_not_json(error)) from None
    if flaw := _flaw(value):
        raise ValueError(flaw)
    return value


def _json_lines(path: Path, problems: Problems) -> Iterator[Record]:
    is_first = True
    for number, line in enumerate(_lines(path), 1):
        if not (
            text := line.lstrip("\ufeff").rstrip()
        ):  # Files that were joined keep their byte order marks.
            continue
        try:
            value = _decoder.decode(text)
        except (ValueError, RecursionError) as error:
            if is_first and text.strip() in ("[", "{"):
                raise UsageError(
                    f"{path} spreads its JSON over lines, so it is not JSONL. Name it .json."
                ) from None
            problems.add(f"{path}, line {number}", _not_json(error))
        else:
            yield Record(path, f"line {number}", value)
        is_first = False


def _json(path: Path, problems: Problems) -> Iterator[Record]:
    """The members of a list, or else one value after another, since JSONL is often named .json."""
    with _open(path) as file:
        text = file.read(MAX_JSON_CHARS + 1)
    if len(text) > MAX_JSON_CHARS:
        raise UsageError(
            f"{path} is over the limit of {MAX_JSON_CHARS:,} characters for JSON. Save it as JSONL."
        )

    def skip(at: int) -> int:
        return _BLANKS.match(text, at).end()  # type: ignore[union-attr]

    at, line, counted = skip(0), 1, 0
    try:
        if in_list := text.startswith("[", at):
            at = skip(at + 1)
        while not text.startswith("]", at) if in_list else at < len(text):
            line, counted = line + text.count("\n", counted, at), at
            value, at = _decoder.raw_decode(text, at)
            yield Record(path, f"line {line}", value)
            at = skip(at)
            if in_list and text.startswith(",", at):
                at = skip(at + 1)
            elif in_list and not text.startswith("]", at):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
        if in_list and (at := skip(at + 1)) < len(text):
            raise json.JSONDecodeError("More follows the list", text, at)
    except (ValueError, RecursionError) as error:
        problems.add(f"{path}, line {getattr(error, 'lineno', line)}", _not_json(error))


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each row that isn't empty, with the line that it starts on."""
    lines, skipped = _lines(path), 0
    while (first := next(lines, "")) and not first.strip(",;\t \n"):
        skipped += 1
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', first):  # As Excel writes it.
        delimiter, skipped = declared[1], skipped + 1
    else:
        delimiter, lines = (
            max(",;\t", key=re.sub(r'"[^"]*"', "", first).count),
            itertools.chain([first], lines),
        )
        delimiter = "\t" if ".tsv" in map(str.lower, path.suffixes) else delimiter
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    # A blank before a completion is meant, unless the header has them too.
    is_spaced = not declared and 0 < first.count(delimiter) == first.count(f"{delimiter} ")
    reader, start = (
        csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=is_spaced),
        skipped + 1,
    )
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                yield start, row
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {start}: it is not valid CSV ({error}). Close its quotes, and double those inside them."
        ) from None


def _csv(path: Path, problems: Problems) -> Iterator[Record]:
    rows = _rows(path)
    start, header = next(rows, (0, []))
    names = [name.strip() for name in header]
    if twice := [name for index, name in enumerate(names) if name and name in names[:index]]:
        raise UsageError(
            f"{path}, line {start}: the header has {shorten(twice[0])!r} twice. Rename one."
        )
    needed = max((index + 1 for index, name in enumerate(names) if name), default=0)
    for number, row in rows:
        if len(row) < needed or any(cell.strip() for cell in row[needed:]):
            problems.add(
                f"{path}, line {number}",
                f"it has {count(len(row), 'cell')}, and the header on line {start} has {needed}: "
                f"{shorten(some(filter(None, names)))}. The header must come first, and text with the delimiter "
                "needs quotes.",
            )
        elif [cell.strip() for cell in row[:needed]] != names[
            :needed
        ]:  # Files that were joined repeat the header.
            cells = CsvRow((name, cell) for name, cell in zip(names, row, strict=False) if name)
            yield Record(path, f"line {number}", cells)


def _from_arrow(kind: Any, types: Any) -> Callable[[Any], Any] | None:
    """What turns pyarrow's values of the type `kind` into the JSON values they stand for. None if they are that."""
    if (
        getattr(kind, "extension_name", None) == "arrow.json"
    ):  # As `datasets` stores values of mixed types.
        return parse_json
    if types.is_struct(kind):
        fields = {field.name: _from_arrow(field.type, types) for field in kind}
        return lambda struct: Struct(
            (name, _converted(value, fields[name])) for name, value in struct.items()
        )
    if types.is_map(kind):
        item = _from_arrow(kind.item_type, types)
        return lambda pairs: {key: _converted(value, item) for key, value in pairs}
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    member = _from_arrow(kind.value_type, types) if is_list else None
    return member and (lambda members: [_converted(value, member) for value in members])


def _converted(value: Any, convert: Callable[[Any], Any] | None) -> Any:
    return value if value is None or convert is None else convert(value)


def _parquet(path: Path, problems: Problems) -> Iterator[Record]:
    arrow, parquet = (
        need(name, "hf", "Reading Parquet") for name in ("pyarrow", "pyarrow.parquet")
    )
    try:
        with parquet.ParquetFile(path) as file:
            columns = {
                field.name: _from_arrow(field.type, arrow.types) for field in file.schema_arrow
            }
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                try:
                    values = {name: _converted(value, columns[name]) for name, value in row.items()}
                except ValueError as error:
                    problems.add(f"{path}, row {number}", str(error))
                else:
                    yield Record(path, f"row {number}", values)
    except (arrow.ArrowException, UnicodeDecodeError) as error:
        raise UsageError(f"{path} can't be read as Parquet: {shorten(str(error), 200)}") from None


def _text(path: Path, problems: Problems) -> Iterator[Record]:
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            yield Record(path, f"line {number}", line.removesuffix("\n"))


_READERS: dict[str, Callable[[Path, Problems], Iterator[Record]]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _csv,
    ".tsv": _csv,
    ".parquet": _parquet,
    ".txt": _text,
}


def kind_of(path: Path) -> str | None:
    """The suffix that says how to read the file, behind any `.gz`. None if it isn't a file of records."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in _READERS else None


def read_records(path: Path, problems: Problems) -> Iterator[Record]:
    """The file's good records. The bad ones go to `problems`, which the caller checks at the end."""
    if (kind := kind_of(path)) is None:
        raise UsageError(
            f"{path} is not a kind of data file that orch reads. Use one of: {', '.join(_READERS)}."
        )
    try:
        for record in _READERS[kind](path, problems):
            if flaw := _flaw(record.value):
                problems.add(record.where, flaw)
            else:
                yield record
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(
            f"{path} can't be read: {getattr(error, 'strerror', None) or error}."
        ) from None


def find_files(
    source: Path, key: str, wanted: Callable[[Path], object] = kind_of, noun: str = "data"
) -> list[Path]:
    """A file, the matches of a glob pattern, or the `wanted` files under a folder but for hidden ones, by name."""
    if source.is_dir():
        inside = (
            one
            for one in source.rglob("*")
            if not any(p.startswith(".") for p in one.relative_to(source).parts)
        )
        found = list(filter(wanted, inside))
    else:
        found = (
            [source]
            if source.exists()
            else [Path(name) for name in glob.glob(str(source), recursive=True)]
        )
    if files := sorted(path for path in found if path.is_file()):
        return files
    hint = did_you_mean(
        source.name, [path.name for path in source.parent.glob("*") if path != source]
    )
    raise UsageError(
        f"{key}: there is no {noun} file at {source}.{hint} Give a file, a folder or a glob pattern."
    )
