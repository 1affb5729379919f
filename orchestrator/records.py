"""Small, versioned JSON files that stay whole on NFS: written beside their target, synced, then renamed or linked.

Nothing here creates folders, so a worker whose XP was cleared can't bring it back.
"""

import dataclasses
import functools
import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints, is_typeddict

from .errors import NewerFormat, RecordError

FORMAT = 1

T = TypeVar("T")


@contextmanager
def _draft(path: Path, text: str) -> Iterator[Path]:
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}.tmp")
    try:
        with open(draft, "w", encoding="utf-8", errors="surrogateescape") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with _draft(path, text) as draft:
        os.replace(draft, path)


def create_text(path: Path, text: str) -> bool:
    """Write `path` only if it doesn't exist. Of several callers, on any hosts, exactly one gets True."""
    with _draft(path, text) as draft:
        try:
            os.link(draft, path)
        except FileExistsError:
            # NFS repeats a request whose answer was lost, and the repeat then fails on our own link.
            return draft.stat().st_nlink == 2
        return True


def _encode(record: Any) -> str:
    return json.dumps({"format": FORMAT, **dataclasses.asdict(record)}, indent=1) + "\n"


def as_stored(record: Any) -> dict[str, Any]:
    """A dataclass as it would be read back, to compare with one that was."""
    return json.loads(json.dumps(vars(record), default=str))


def write(path: Path, record: Any) -> None:
    write_text(path, _encode(record))


def create(path: Path, record: Any) -> bool:
    return create_text(path, _encode(record))


def read_json(path: Path) -> Any:
    """The file's value, or None if there is no such file."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise RecordError(f"{path} can't be read: {error}") from None


@functools.cache
def _checker(hint: Any) -> Callable[[Any], bool]:
    """Whether a JSON value has this type. A record that was edited by hand must fail here, not wherever it is used."""
    origin, parts = get_origin(hint), [_checker(part) for part in get_args(hint)]
    if origin in (Union, UnionType):
        return lambda value: any(fits(value) for fits in parts)
    if origin is list:
        return lambda value: isinstance(value, list) and all(map(parts[0], value))
    if origin is dict:
        return lambda value: isinstance(value, dict) and all(map(parts[1], value.values()))
    if is_typeddict(hint):
        fields = _field_checkers(hint)
        return lambda value: isinstance(value, dict) and all(fits(value.get(key)) for key, fits in fields.items())
    if hint in (str, int, float, type(None)):
        accepted = (int, float) if hint is float else hint
        return lambda value: isinstance(value, accepted)
    return lambda value: True


@functools.cache
def _field_checkers(kind: type) -> dict[str, Callable[[Any], bool]]:
    return {name: _checker(hint) for name, hint in get_type_hints(kind).items()}


def read(path: Path, kind: type[T]) -> T | None:
    """The dataclass stored at `path`, or None if there is no such file. Fields it doesn't know are skipped."""
    data = read_json(path)
    if data is None:
        return None
    if not isinstance(data, dict) or not isinstance(data.get("format"), int):
        raise RecordError(f"{path} can't be read: it is not a record of orch")
    if data["format"] > FORMAT:
        raise NewerFormat(f"{path} has format {data['format']}, and this orch reads up to {FORMAT}. Upgrade orch.")
    known = _field_checkers(kind)  # type: ignore[arg-type]
    for key, fits in known.items():
        if key in data and not fits(data[key]):
            raise RecordError(f"{path} can't be read: its {key!r} has the wrong type")
    try:
        return kind(**{key: value for key, value in data.items() if key in known})
    except TypeError as error:
        raise RecordError(f"{path} can't be read: {error}") from None


def names_in(folder: Path) -> list[str]:
    """The entries of a folder that may not exist, without drafts and other hidden files."""
    try:
        return [name for name in os.listdir(folder) if not name.startswith(".")]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise RecordError(f"{folder} can't be listed: {error.strerror}") from None


def strict(value: Any) -> Any:
    """`value` with NaN and infinities as None, which strict JSON can hold."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
