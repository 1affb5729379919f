"""What `orch predict` is given: texts, files, folders or the standard input."""

import codecs
import glob
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import UsageError, did_you_mean
from ..text import shorten
from ..util.datafiles import MAX_RECORD_CHARS, Problems, find_files, kind_of, read_records

STDIN = "-"
_MAX_TYPED = 100
"""More inputs than this come from a program, and comparing each with the names of files would take long."""
_AS_TEXT = "If it is meant as text, add --text."


def _neighbours(path: Path) -> list[str]:
    try:
        return os.listdir(path.parent)
    except (OSError, ValueError):
        return []


def _looks_like_a_path(word: str, was_typed: bool) -> bool:
    path = Path(os.path.expanduser(word))
    if "\n" in word or "://" in word or len(word) > 1024 or not re.search(r"[^\W\d]", word):
        return False
    is_near = was_typed and _is_near_a_file(path)
    if re.search(r"\s", word):  # A sentence may well end in a file's name.
        is_in_a_folder = "/" in word and os.path.isdir(path.parent)
        return is_in_a_folder or bool(kind_of(path) and len(word.split()) < 4) or is_near
    return "/" in word or bool(re.search(r"[\w*?\]]\.[A-Za-z]\w{0,7}$", word)) or is_near


def _is_near_a_file(path: Path) -> bool:
    names = _neighbours(path)
    return bool(did_you_mean(path.name, names, 0.8)) or any(
        name.partition(".")[0] == path.name for name in names
    )


def existing_path(given: "str | os.PathLike[str]", flag: str, advice: str = "") -> str:
    """A file, a folder or a glob pattern that matches, from the current folder."""
    path = Path(os.path.abspath(os.path.expanduser(given)))
    if os.fspath(given) and (
        os.path.exists(path) or next(glob.iglob(str(path), recursive=True), None)
    ):
        if os.path.exists(path) and not (path.is_file() or path.is_dir()):
            raise UsageError(
                f"{flag}: {given} is a pipe or a device, which can't be read twice. Save it as a file."
            )
        return str(path)
    hint = did_you_mean(path.name, _neighbours(path))
    raise UsageError(
        f"{flag}: there is no file or folder {shorten(os.fspath(given), 300)!r}.{hint} {advice}".strip()
    )


def _is_path(one: Any, text: bool, was_typed: bool) -> bool:
    if text or not isinstance(one, str):
        return isinstance(one, os.PathLike)
    return bool(one) and (
        os.path.exists(os.path.expanduser(one)) or _looks_like_a_path(one, was_typed)
    )


def sort_inputs(inputs: Sequence[Any], text: bool) -> tuple[list[str], list[Any]]:
    """The paths, or else the values. A word that may be a mistyped path is never taken as text."""
    are_paths = [_is_path(one, text, len(inputs) <= _MAX_TYPED) for one in inputs]
    paths = [
        existing_path(one, "--input", _AS_TEXT)
        for one, is_path in zip(inputs, are_paths, strict=True)
        if is_path
    ]
    if paths and not all(are_paths):
        other, first = inputs[are_paths.index(False)], inputs[are_paths.index(True)]
        raise UsageError(
            f"--input has the path {shorten(str(first))!r}, and {shorten(str(other))!r}, which is no file or folder. "
            "Give either paths or texts. If all are meant as text, add --text."
        )
    for one in inputs if not paths else ():
        if isinstance(one, str) and re.search("[\ud800-\udfff]", one):
            raise UsageError(
                f"The input {shorten(one)!r} is not valid UTF-8. Check the terminal's encoding."
            )
    return paths, [] if paths else list(inputs)


def files_of(paths: Sequence[str]) -> list[Path]:
    return [
        file for path in paths for file in find_files(Path(path), "--input", Path.is_file, "input")
    ]


def read_files(files: Sequence[Path], strict: bool = True) -> Iterator[Any]:
    """Each record of a data file, and any other file as its path. Unless `strict`, bad records are told at the end."""
    problems = Problems()
    for file in files:
        for value in (
            (record.value for record in read_records(file, problems)) if kind_of(file) else [file]
        ):
            if strict:
                problems.check()
            yield value
    problems.check()


def _stdin_lines() -> Iterator[tuple[int, str]]:
    stream: Any = getattr(sys.stdin, "buffer", sys.stdin)
    number = 0
    while stream and (line := stream.readline(MAX_RECORD_CHARS + 1)):
        number += 1
        if len(line) > MAX_RECORD_CHARS:
            raise UsageError(
                f"Line {number} of the standard input is over the limit of {MAX_RECORD_CHARS:,} bytes."
            )
        try:
            text = line if isinstance(line, str) else line.removeprefix(codecs.BOM_UTF8).decode()
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            raise UsageError(
                f"Line {number} of the standard input is not UTF-8 text. Convert it, or give a file."
            )
        if text.strip():
            yield number, text.removesuffix("\n").removesuffix("\r")


def read_stdin(text: bool) -> Iterator[Any]:
    """An input on each line: all JSON if the first line starts like an object or a list, and otherwise all text."""
    is_json = None
    for number, line in _stdin_lines():
        if is_json is None:
            is_json = not text and line.lstrip().startswith(("{", "["))
        try:
            yield json.loads(line) if is_json else line
        except (ValueError, RecursionError) as error:
            why = getattr(error, "msg", "it is too large")
            raise UsageError(
                f"Line {number} of the standard input is not valid JSON: {why}. "
                "If the lines are meant as text, add --text."
            ) from None
