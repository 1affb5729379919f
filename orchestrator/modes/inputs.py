"""What `orch predict` is given: texts, files, folders or the standard input."""

import codecs
import glob
import itertools
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import UsageError, did_you_mean
from ..text import shorten
from ..util.datafiles import MAX_RECORD_CHARS, Problems, find_files, kind_of, read_records
from .outputs import as_json

STDIN = "-"
MAX_INLINE_BYTES = 1 << 20
"""The limit for inputs that travel in a job's record."""
_MAX_TYPED = 100
"""More inputs than this come from a program, and would take long to compare with files' names."""


def _siblings(path: Path) -> list[str]:
    try:
        return os.listdir(path.parent)
    except (OSError, ValueError):
        return []


def _is_like_a_sibling(path: Path) -> bool:
    """Whether the name is close to that of a file, or is one without its suffix."""
    names = _siblings(path)
    stems = {name.partition(".")[0] for name in names}
    return path.name in stems or bool(did_you_mean(path.name, names, 0.8))


def _looks_like_a_path(word: str, was_typed: bool) -> bool:
    has_a_letter = re.search(r"[^\W\d]", word)
    if "\n" in word or "://" in word or len(word) > 1024 or not has_a_letter:
        return False
    path = Path(os.path.expanduser(word))
    if was_typed and _is_like_a_sibling(path):
        return True
    if re.search(r"\s", word):  # A sentence may well end in a file's name.
        is_in_a_folder = "/" in word and os.path.isdir(path.parent)
        return is_in_a_folder or bool(kind_of(path) and len(word.split()) < 4)
    has_a_suffix = re.search(r"[\w*?\]]\.[A-Za-z]\w{0,7}$", word)
    return "/" in word or bool(has_a_suffix)


def existing_path(given: str | os.PathLike[str], flag: str, advice: str = "") -> str:
    """The absolute path of a file, a folder or a glob pattern that matches. Raises otherwise."""
    text = os.fspath(given)
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if text and os.path.exists(path):
        if path.is_file() or path.is_dir():
            return str(path)
        raise UsageError(
            f"{flag}: {given} is a pipe or a device, which can't be read twice. Save it as a file."
        )
    if text and next(glob.iglob(str(path), recursive=True), None):
        return str(path)
    hint = did_you_mean(path.name, _siblings(path))
    message = f"{flag}: there is no file or folder {shorten(text, 300)!r}.{hint} {advice}"
    raise UsageError(message.strip())


def _is_path(value: Any, as_text: bool, was_typed: bool) -> bool:
    if as_text or not isinstance(value, str):
        return isinstance(value, os.PathLike)
    return os.path.exists(os.path.expanduser(value)) or _looks_like_a_path(value, was_typed)


def _paths_among(values: Sequence[Any], as_text: bool) -> list[str]:
    """All values as paths, or none. A word that may be a mistyped path is never taken as text."""
    are_paths = [_is_path(value, as_text, len(values) <= _MAX_TYPED) for value in values]
    paths = [
        existing_path(value, "--input", "If it is meant as text, add --text.")
        for value in itertools.compress(values, are_paths)
    ]
    if paths and not all(are_paths):
        path, other = values[are_paths.index(True)], values[are_paths.index(False)]
        raise UsageError(
            f"--input has the path {shorten(str(path))!r}, and {shorten(str(other))!r}, which is "
            "no file or folder. Give either paths or texts. If all are meant as text, add --text."
        )
    return paths


def _require_utf8(values: Sequence[Any]) -> None:
    for value in values:
        if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
            raise UsageError(
                f"The input {shorten(value)!r} is not valid UTF-8. Check the terminal's encoding."
            )


def files_of(paths: Sequence[str]) -> list[Path]:
    """The files that these files, folders and patterns stand for."""
    return [
        file for path in paths for file in find_files(Path(path), "--input", Path.is_file, "input")
    ]


def read_files(files: Sequence[Path], strict: bool = True) -> Iterator[Any]:
    """Each record of a data file, and any other file as its path.

    A bad record raises at once if `strict`, and otherwise at the end, with all the others.
    """
    problems = Problems()
    for file in files:
        values: Iterable[Any] = [file]
        if kind_of(file):
            values = (record.value for record in read_records(file, problems))
        for value in values:
            if strict:
                problems.check()
            yield value
    problems.check()


def _stdin_lines() -> Iterator[tuple[int, str]]:
    """The lines of the standard input that aren't blank, with their numbers."""
    stream: Any = getattr(sys.stdin, "buffer", sys.stdin)
    number = 0
    while stream and (line := stream.readline(MAX_RECORD_CHARS + 1)):
        number += 1
        which = f"Line {number} of the standard input"
        if len(line) > MAX_RECORD_CHARS:
            raise UsageError(f"{which} is over the limit of {MAX_RECORD_CHARS:,} bytes.")
        try:
            text = line if isinstance(line, str) else line.removeprefix(codecs.BOM_UTF8).decode()
        except UnicodeDecodeError:
            text = None
        if text is None or "\0" in text:
            raise UsageError(f"{which} is not UTF-8 text. Convert it, or give a file.")
        if text.strip():
            yield number, text.removesuffix("\n").removesuffix("\r")


def _read_stdin(as_text: bool) -> Iterator[Any]:
    """An input for each line: JSON if the first starts like an object or a list, and else text."""
    is_json = None
    for number, line in _stdin_lines():
        if is_json is None:
            is_json = not as_text and line.lstrip().startswith(("{", "["))
        try:
            yield json.loads(line) if is_json else line
        except (ValueError, RecursionError) as error:
            why = getattr(error, "msg", "it is too large")
            raise UsageError(
                f"Line {number} of the standard input is not valid JSON: {why}. "
                "If the lines are meant as text, add --text."
            ) from None


def _checked_records(paths: list[str], output: str | None) -> Iterator[Any]:
    """The records of files, read through first to find a bad one before any work is done."""
    files = files_of(paths)
    if output and any(os.path.realpath(file) == output for file in files):
        raise UsageError(f"{output} is both an input and the output. Give another --output.")
    for _ in read_files(files, strict=False):
        pass
    return read_files(files)


def read_inputs(given: Any, as_text: bool, output: str | None) -> tuple[list[str], Iterator[Any]]:
    """The paths among the inputs of `predict`, and the values to predict for, at least one."""
    is_single = isinstance(given, str | os.PathLike | Mapping) or not isinstance(given, Iterable)
    listed = [given] if is_single else list(given)
    paths: list[str] = []
    if any(isinstance(value, str) and value == STDIN for value in listed):
        if len(listed) > 1:
            raise UsageError("--input has `-`, the standard input, among others. Give it alone.")
        values = _read_stdin(as_text)
    elif paths := _paths_among(listed, as_text):
        values = _checked_records(paths, output)
    else:
        _require_utf8(listed)
        values = iter(listed)
    first = list(itertools.islice(values, 1))
    if not first:
        where = f" in {shorten(', '.join(paths), 300)}" if paths else ""
        raise UsageError(
            f"There is nothing to predict for{where}. Give --input texts, files, folders or `-`."
        )
    return paths, itertools.chain(first, values)


def inline(values: Iterable[Any]) -> list[Any]:
    """The values as a job's record can hold them."""
    stored, size = [], 0
    for value in values:
        try:
            stored.append(as_json(value))
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"A job's inputs are stored as JSON, and one can't be: {error}. Give a file."
            ) from None
        size += len(json.dumps(stored[-1]))
        if size > MAX_INLINE_BYTES:
            raise UsageError(
                f"A job takes up to {MAX_INLINE_BYTES:,} bytes of inputs that aren't in a file. "
                "Save them."
            )
    return stored
