"""Reading records from users' data files: JSONL, JSON, CSV, Parquet and text."""

import csv
import glob
import gzip
import itertools
import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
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
_TOO_DEEP = f"it nests more than {MAX_DEPTH} levels deep. Flatten it."
_BLANKS = re.compile(r"[\s\ufeff]*")


class Record(NamedTuple):
    """One value from a data file, and where it is."""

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
        self.messages: list[str] = []

    def add(self, where: str, what: str) -> None:
        """Note a bad record, and stop the reading at `MAX_PROBLEMS` of them."""
        self.messages.append(f"{where}: {what}")
        if len(self.messages) >= MAX_PROBLEMS:
            self.check("Reading stopped there. ")

    def check(self, remark: str = "") -> None:
        """Raise one error for all the bad records so far, if there are any."""
        if len(self.messages) == 1:
            raise UsageError(self.messages[0])
        if self.messages:
            listed = "".join(f"\n  - {problem}" for problem in self.messages)
            raise UsageError(
                f"{len(self.messages)} bad records. {remark}Mend or remove them:{listed}"
            )


def _open(path: Path) -> IO[str]:
    """Open a file as UTF-8. Other bytes become surrogates, which `_flaw` reports with the line."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape")


def _require_data(path: Path, start: str) -> None:
    """Refuse a file whose `start` shows that it holds no text data, though it might parse."""
    if "\0" in start[:4]:
        raise UsageError(f"{path} is not UTF-8 text: it is UTF-16 or binary. Save it as UTF-8.")
    if start.startswith("version https://git-lfs"):
        raise UsageError(
            f"{path} is a pointer of Git LFS, not the data. Fetch it with `git lfs pull`."
        )


def _lines(path: Path) -> Iterator[str]:
    with _open(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1):
            if number == 1:
                _require_data(path, line)
            if len(line) > MAX_RECORD_CHARS:
                raise UsageError(
                    f"{path}, line {number}: it is longer than the limit of "
                    f"{MAX_RECORD_CHARS:,} characters. Split it."
                )
            yield line


def _flaw(value: Any, depth: int = 0) -> str | None:
    """Return what is wrong with a parsed value: text that isn't UTF-8, or too deep a nesting."""
    if isinstance(value, str) and not value.isascii() and _UNDECODED.search(value):
        return "it is not valid UTF-8. Save it as UTF-8."
    if not isinstance(value, dict | list):
        return None
    if depth >= MAX_DEPTH:
        return _TOO_DEEP
    parts = itertools.chain(value, value.values()) if isinstance(value, dict) else value
    return next(filter(None, (_flaw(part, depth + 1) for part in parts)), None)


def _first_repeat(names: Iterable[str]) -> str | None:
    return next((name for name, times in Counter(names).items() if times > 1), None)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, and refuse a repeated key, of which `json` would keep the last."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        repeated = _first_repeat(name for name, _ in pairs)
        raise ValueError(f"it has {shorten(str(repeated))!r} twice")
    return mapping


_decoder = json.JSONDecoder(object_pairs_hook=_object, strict=False)


def _not_json(error: Exception) -> str:
    """Word an error of the JSON decoder as a record's problem."""
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    if isinstance(error, json.JSONDecodeError):
        return f"it is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
    return f"{shorten(str(error), 200)}."


def parse_json(text: str) -> Any:
    """Parse JSON text inside a record, under a file's rules. A ValueError says what is wrong."""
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
        text = line.lstrip("\ufeff").rstrip()  # Files that were joined keep their byte order marks.
        if not text:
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
    """Yield the members of a list, or else one value after another: JSONL is often named .json.

    Each is decoded by itself, so that it has a line number.
    """
    with _open(path) as file:
        text = file.read(MAX_JSON_CHARS + 1)
    _require_data(path, text)
    if len(text) > MAX_JSON_CHARS:
        raise UsageError(
            f"{path} is over the limit of {MAX_JSON_CHARS:,} characters for JSON. Save it as JSONL."
        )

    def skip(at: int) -> int:
        return _BLANKS.match(text, at).end()  # type: ignore[union-attr]

    def is_end(at: int) -> bool:
        return text.startswith("]", at) if in_list else at == len(text)

    at = skip(0)
    in_list = text.startswith("[", at)
    if in_list:
        at = skip(at + 1)
    line, counted_to = 1, 0
    try:
        while not is_end(at):
            line += text.count("\n", counted_to, at)
            counted_to = at
            value, at = _decoder.raw_decode(text, at)
            yield Record(path, f"line {line}", value)
            at = skip(at)
            if in_list and text.startswith(",", at):
                at = skip(at + 1)
            elif in_list and not is_end(at):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
        if in_list and skip(at + 1) < len(text):
            raise json.JSONDecodeError("More follows the list", text, skip(at + 1))
    except (ValueError, RecursionError) as error:
        problems.add(f"{path}, line {getattr(error, 'lineno', line)}", _not_json(error))


def _delimiter(path: Path, header: str) -> str:
    """Return a tab for TSV, and else the commonest of comma, semicolon and tab in the header."""
    if ".tsv" in map(str.lower, path.suffixes):
        return "\t"
    return max(",;\t", key=re.sub(r'"[^"]*"', "", header).count)


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield each CSV row that isn't empty, with the line that it starts on."""
    lines = _lines(path)
    skipped = 0
    while (first := next(lines, "")) and not first.strip(",;\t \n"):
        skipped += 1
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', first):  # As Excel writes it.
        delimiter = declared[1]
        skipped += 1
    else:
        delimiter = _delimiter(path, first)
        lines = itertools.chain([first], lines)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    # A blank before a completion is meant, unless the header has them too.
    is_spaced = not declared and 0 < first.count(delimiter) == first.count(f"{delimiter} ")
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    start = skipped + 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                yield start, row
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {start}: it is not valid CSV ({error}). "
            "Close its quotes, and double those inside them."
        ) from None


def _csv(path: Path, problems: Problems) -> Iterator[Record]:
    """Yield each row as a mapping from the header's names to its cells."""
    rows = _rows(path)
    start, header = next(rows, (0, []))
    names = [name.strip() for name in header]
    if repeated := _first_repeat(filter(None, names)):
        raise UsageError(
            f"{path}, line {start}: the header has {shorten(repeated)!r} twice. Rename one."
        )
    needed = max((index + 1 for index, name in enumerate(names) if name), default=0)
    for number, row in rows:
        if len(row) < needed or any(cell.strip() for cell in row[needed:]):
            problems.add(
                f"{path}, line {number}",
                f"it has {count(len(row), 'cell')}, and the header on line {start} has {needed}: "
                f"{shorten(some(filter(None, names)))}. "
                "The header must come first, and text with the delimiter needs quotes.",
            )
            continue
        is_header = [cell.strip() for cell in row[:needed]] == names[:needed]
        if not is_header:  # Files that were joined repeat it.
            cells = CsvRow((name, cell) for name, cell in zip(names, row, strict=False) if name)
            yield Record(path, f"line {number}", cells)


def _from_arrow(kind: Any, types: Any) -> Callable[[Any], Any] | None:
    """Return a converter from pyarrow's values of a type to JSON values, if they need one."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return parse_json  # So `datasets` stores values of mixed types.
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
    arrow = need("pyarrow", "hf", "Reading Parquet")
    parquet = need("pyarrow.parquet", "hf", "Reading Parquet")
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
    """Return the suffix that says how to read the file, before any `.gz`, or None if none does."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in _READERS else None


def read_records(path: Path, problems: Problems) -> Iterator[Record]:
    """Yield a file's good records. The bad ones go to `problems`, for the caller to check."""
    kind = kind_of(path)
    if kind is None:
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


def _is_hidden(path: Path, folder: Path) -> bool:
    return any(part.startswith(".") for part in path.relative_to(folder).parts)


def find_files(
    source: Path, key: str, wanted: Callable[[Path], object] = kind_of, noun: str = "data"
) -> list[Path]:
    """Return the files that a path means, sorted by name.

    Args:
        source: A file, a glob pattern, or a folder, whose hidden files are left out.
        key: The config key or the option that gave the path, for the error if there is no file.
        wanted: Chooses among a folder's files. By default, those that hold records.
        noun: What the error calls the files.
    """
    if source.is_dir():
        inside = source.rglob("*")
        paths = [path for path in inside if wanted(path) and not _is_hidden(path, source)]
    elif source.exists():
        paths = [source]
    else:
        paths = [Path(name) for name in glob.glob(str(source), recursive=True)]
    if files := sorted(path for path in paths if path.is_file()):
        return files
    siblings = [path.name for path in source.parent.glob("*") if path != source]
    hint = did_you_mean(source.name, siblings)
    raise UsageError(
        f"{key}: "
        f"there is no {noun} file at {source}.{hint} Give a file, a folder or a glob pattern."
    )
