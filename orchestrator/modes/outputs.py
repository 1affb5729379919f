"""Predictions and exports, which appear whole or not at all."""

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
# JSON leaves these as they are, but a terminal acts on them, a reader may break lines there, or UTF-8 can't hold them.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass
class Exported:
    """Says where an exported folder is from, and marks it as one that --force may replace."""

    sig: str | None
    solver: str
    weights: str
    step: int
    best_epoch: int | None
    files: list[str]


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):  # Parquet has dates.
        return value.isoformat()
    raise TypeError(f"it holds a {type(value).__name__}")


def as_json(value: Any, lenient: bool = False) -> Any:
    """The value as strict JSON gives it back. Raises TypeError or ValueError if there is no such form."""

    def default(item: Any) -> Any:
        with suppress(*[TypeError] * lenient):
            return _plain(item)
        return str(item)

    return json.loads(json.dumps(value, default=default), parse_constant=lambda name: None)


def json_line(value: Any) -> str:
    return (
        _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(value, ensure_ascii=False))
        + "\n"
    )


def _require_replaceable(folder: Path) -> None:
    try:
        earlier = records.read(folder / EXPORT_RECORD, Exported)
    except RecordError:
        earlier = None
    if others := sorted(
        set(os.listdir(folder))
        - {*(earlier.files if earlier else ()), *[EXPORT_RECORD] * bool(earlier)}
    ):
        raise UsageError(
            f"{folder} holds {some(others, 3)}, which orch didn't export, so not even --force replaces it. "
            "Give a new folder."
        )


def check_output(path: Path, is_folder: bool, force: bool) -> None:
    """Raise unless the output may take this place."""
    if path.exists():
        if not (path.is_dir() if is_folder else path.is_file()):
            raise UsageError(
                f"{path} exists, and is not a {'folder' if is_folder else 'file'}. Give another path."
            )
        if is_folder:
            _require_replaceable(path)
        if not force and not (is_folder and not os.listdir(path)):
            raise UsageError(f"{path} exists. Give another path, or add --force to replace it.")
    parent = next(folder for folder in path.parents if folder.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
        raise UsageError(
            f"{path} can't be written, since {parent} is not a writable folder. Give another path."
        )


def remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)


def draft_of(path: Path, tag: str) -> Path:
    return path.with_name(f".{path.name[:40]}.{tag}.partial")


def _settle(draft: Path) -> None:
    """Some libraries write files that only their owner can read."""
    files = (
        [one for one in draft.rglob("*") if one.is_file() and not one.is_symlink()]
        if draft.is_dir()
        else [draft]
    )
    for file in files:
        if file != draft:
            with suppress(OSError):
                file.chmod(file.stat().st_mode | draft.stat().st_mode & 0o044)
        with open(file, "rb") as written:
            os.fsync(written.fileno())


def _publish(draft: Path, path: Path, force: bool) -> None:
    check_output(path, draft.is_dir(), force)  # Something else may have taken the place meanwhile.
    if not (draft.is_dir() and path.exists() and os.listdir(path)):
        return os.replace(draft, path)
    old = path.rename(draft.with_suffix(".old"))
    try:
        draft.rename(path)
    except BaseException:
        old.rename(path)
        raise
    remove(old)


@contextmanager
def appearing(path: Path, draft: Path, is_folder: bool, force: bool) -> Iterator[None]:
    """What the block writes to `draft` takes the place of `path` once it is whole."""
    check_output(path, is_folder, force)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.mkdir() if is_folder else draft.touch(exist_ok=False)
        yield
        _settle(draft)
        _publish(draft, path, force)
    except OSError as error:
        if error.filename and not str(error.filename).startswith(str(draft)):
            raise
        raise OrchError(
            f"{path} can't be written: {error.strerror or error}. Check the free space."
        ) from None
    finally:
        remove(draft)
