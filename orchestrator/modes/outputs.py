"""The files of predictions and exports, which appear whole or not at all."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import OrchError, RecordError, UsageError
from ..text import some
from ..util import records

EXPORT_RECORD = "export.json"
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
"""What JSON leaves as it is, but a terminal acts on, a reader breaks lines at, or UTF-8 lacks."""
_READ_BY_OTHERS = 0o044


@dataclass
class ExportRecord:
    """Says where an exported folder is from, and marks it as one that --force may replace."""

    sig: str | None
    solver: str
    weights: str
    step: int
    best_epoch: int | None
    files: list[str]


def as_json(value: Any, lenient: bool = False) -> Any:
    """The value as strict JSON gives it back. If `lenient`, unknown objects become their text.

    Raises:
        TypeError, ValueError: If it has no such form.
    """

    def plain(item: Any) -> Any:
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if hasattr(item, "tolist"):
            return item.tolist()
        if hasattr(item, "isoformat"):  # Parquet has dates.
            return item.isoformat()
        if lenient:
            return str(item)
        raise TypeError(f"it holds a {type(item).__name__}")

    return json.loads(json.dumps(value, default=plain), parse_constant=lambda name: None)


def json_line(value: Any) -> str:
    """A line of JSONL that is safe to print."""
    text = json.dumps(value, ensure_ascii=False)
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


def output_path(given: str | os.PathLike[str]) -> Path:
    """The absolute path of an output, without links."""
    if not os.fspath(given):
        raise UsageError("The output's path is empty. Give one.")
    return Path(os.path.realpath(os.path.expanduser(given)))


def _require_only_an_export(folder: Path) -> None:
    others = set(os.listdir(folder))
    with suppress(RecordError):
        if earlier := records.read(folder / EXPORT_RECORD, ExportRecord):
            others -= {*earlier.files, EXPORT_RECORD}
    if others:
        raise UsageError(
            f"{folder} holds {some(sorted(others), 3)}, which orch didn't export, so not even "
            "--force replaces it. Give a new folder."
        )


def check_output(path: Path, is_folder: bool, force: bool) -> None:
    """Raise unless the output may take this place."""
    if path.exists():
        if not (path.is_dir() if is_folder else path.is_file()):
            kind = "folder" if is_folder else "file"
            raise UsageError(f"{path} exists, and is not a {kind}. Give another path.")
        if is_folder:
            _require_only_an_export(path)
        is_empty_folder = is_folder and not os.listdir(path)
        if not (force or is_empty_folder):
            raise UsageError(f"{path} exists. Give another path, or add --force to replace it.")
    parent = next(folder for folder in path.parents if folder.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
        raise UsageError(
            f"{path} can't be written, since {parent} is not a writable folder. Give another path."
        )


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def draft_of(path: Path, tag: str) -> Path:
    """The hidden path at which an output is written."""
    return path.with_name(f".{path.name[:40]}.{tag}.partial")


def _sync(draft: Path) -> None:
    """Put a draft on the disk. A folder's files become as readable as the folder."""
    files = [draft]
    if draft.is_dir():
        files = [file for file in draft.rglob("*") if file.is_file() and not file.is_symlink()]
        for file in files:  # Some libraries write files that only their owner can read.
            with suppress(OSError):
                file.chmod(file.stat().st_mode | (draft.stat().st_mode & _READ_BY_OTHERS))
    for file in files:
        with open(file, "rb") as written:
            os.fsync(written.fileno())


def _publish(draft: Path, path: Path, force: bool) -> None:
    check_output(path, draft.is_dir(), force)  # Something else may have taken the place meanwhile.
    if not (draft.is_dir() and path.exists() and os.listdir(path)):
        os.replace(draft, path)
        return
    replaced = path.rename(draft.with_suffix(".old"))
    try:
        draft.rename(path)
    except BaseException:
        replaced.rename(path)
        raise
    remove(replaced)


@contextmanager
def publishing(path: Path, draft: Path, is_folder: bool, force: bool) -> Iterator[None]:
    """Create `draft` for the block to write, and then put it in the place of `path`."""
    check_output(path, is_folder, force)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if is_folder:
            draft.mkdir()
        else:
            draft.touch(exist_ok=False)
        yield
        _sync(draft)
        _publish(draft, path, force)
    except OSError as error:
        if error.filename and not str(error.filename).startswith(str(draft)):
            raise
        cause = error.strerror or error
        raise OrchError(f"{path} can't be written: {cause}. Check the free space.") from None
    finally:
        remove(draft)
