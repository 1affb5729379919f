"""Small, versioned JSON files that stay whole on NFS: written beside their target, synced, then renamed or linked.

Nothing here creates folders, so a worker whose XP was cleared can't bring it back. And nothing here believes that a
file is missing or cut short until it has looked past this host's cache, unless the caller says `trust_cache`.
"""

import dataclasses
import errno
import functools
import json
import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints, is_typeddict

from ..errors import NewerFormat, RecordError

FORMAT = 1
"""The version of a record whose class has no `FORMAT` of its own. A class gets the next when its fields change."""

T = TypeVar("T")
_decode = json.JSONDecoder().raw_decode


def look_again(path: Path | str) -> None:
    """Make this host forget what it has cached of a name: that it was missing, or which file it was and how long.

    A network file system remembers that for about a minute, whatever other hosts do meanwhile.
    """
    folder = os.path.dirname(path) or "."
    if not _open_folder(folder) and folder != os.fspath(path):
        look_again(folder)
        if not _open_folder(folder):
            return
    # FUSE looks a name up anew only to create it. No system links a folder into itself, so this changes nothing.
    with suppress(OSError):
        os.link(
            f"{folder}/.", path
        )  # Without the dot, a symbolic link to the folder would itself be linked.


def _open_folder(folder: str) -> bool:
    """NFS then asks its server whether the folder has changed, and if so forgets its names. False if it is missing."""
    try:
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    except OSError as error:
        return error.errno not in (errno.ENOENT, errno.ESTALE)
    return True


def current_stat(path: Path | str) -> os.stat_result | None:
    """The file's status as the server has it, or None if there is no such file. NFS asks only when a file is opened."""
    look_again(path)
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except PermissionError:
        return os.stat(path)
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def exists(path: Path | str) -> bool:
    if os.path.exists(path):
        return True
    look_again(path)
    return os.path.exists(path)


def _discard(draft: str) -> None:
    with suppress(
        OSError
    ):  # It must not hide the error that came first. `orch gc` finds what is left.
        os.unlink(draft)


def _draft(path: Path, text: str) -> str:
    """A synced file beside `path`. A large submission writes thousands, so this does without `open` and pathlib."""
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".{name}.{os.urandom(6).hex()}.tmp")
    rest = memoryview(text.encode(errors="surrogateescape"))
    try:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        try:
            while rest:
                rest = rest[os.write(descriptor, rest) :]
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except BaseException as error:
        if isinstance(error, OSError):
            error.filename = os.fspath(
                path
            )  # A failed write names no file, and the draft's name is no help.
        _discard(draft)
        raise
    return draft


def write_text(path: Path, text: str) -> None:
    draft = _draft(path, text)
    try:
        os.replace(draft, path)
    except BaseException:
        _discard(draft)
        raise


def create_text(path: Path, text: str) -> bool:
    """Write `path` only if it doesn't exist. Of several callers, on any hosts, exactly one gets True."""
    draft = _draft(path, text)
    try:
        os.link(draft, path)
    except FileExistsError:
        # NFS repeats a request whose answer was lost, and the repeat then fails on our own link.
        return (found := current_stat(draft)) is not None and found.st_nlink == 2
    finally:
        _discard(draft)
    return True


def _as_dict(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


_as_json = json.JSONEncoder(default=_as_dict).encode


def _encode(record: Any) -> str:
    """A line for each field. With `indent`, json would do without its C encoder, and slow a large submission."""
    fields = {"format": getattr(record, "FORMAT", FORMAT), **_as_dict(record)}
    return (
        "{\n"
        + ",\n".join(f' "{name}": {_as_json(value)}' for name, value in fields.items())
        + "\n}\n"
    )


def as_stored(record: Any) -> dict[str, Any]:
    """A dataclass as it would be read back, to compare with one that was."""
    return json.loads(json.dumps(vars(record), default=str))


def write(path: Path, record: Any) -> None:
    write_text(path, _encode(record))


def create(path: Path, record: Any) -> bool:
    return create_text(path, _encode(record))


def read_bytes(path: Path | str) -> bytes:
    """Without `open`, which asks for the file's size, position and kind first, and takes three times as long."""
    descriptor, chunks = os.open(path, os.O_RDONLY), []
    try:
        while chunk := os.read(descriptor, 1 << 16):
            chunks.append(chunk)
    finally:
        os.close(descriptor)
    return b"".join(chunks)


def _parse(data: bytes) -> Any:
    """For a small file, `json.loads` spends as long on its encoding and its blanks as on its value."""
    try:
        value, end = _decode(text := data.decode())
        if text[end:] in ("", "\n"):
            return value
    except ValueError:
        pass
    return json.loads(data)


def _read_json(path: Path | str) -> Any:
    try:
        if (value := _parse(read_bytes(path))) is None:
            raise ValueError("it holds only null")
        return value
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise RecordError(f"{path} can't be read: {error}") from None


def read_json(path: Path | str, trust_cache: bool = False) -> Any:
    """The file's value, or None if there is no such file.

    `trust_cache` spares the second look for a file that most XPs lack, where missing it for a while does no harm.
    """
    try:
        if (value := _read_json(path)) is not None or trust_cache:
            return value
    except RecordError:
        pass  # Another host may have replaced it: in the middle of the reading, or by a longer one.
    look_again(path)
    return _read_json(path)


def skim(path: Path | str, skip_from: str, resume_at: str) -> Any:
    """A record's JSON, where the fields from one up to another may be left out. None if it can't be read so.

    Only a top-level key follows a line break and one blank. A file that is laid out otherwise is parsed whole.
    """
    try:
        data = read_bytes(path)
        start, end = (
            data.find(f'\n "{skip_from}": '.encode()),
            data.rfind(f'\n "{resume_at}": '.encode()),
        )
        return _parse(data[:start] + data[end:] if 0 < start < end else data)
    except (OSError, ValueError, RecursionError):
        return None


def _classes(hint: Any) -> tuple[type, ...] | None:
    """The classes of the JSON values that have this type. None if what they contain matters too."""
    origin, parts = get_origin(hint), [_classes(part) for part in get_args(hint)]
    if origin in (Union, UnionType):
        return None if None in parts else tuple(one for part in parts for one in part or ())
    if origin in (list, dict):
        return (origin,) if parts[-1] == (object,) else None
    if isinstance(hint, type) and issubclass(hint, str):
        return (str,)
    if hint in (int, float, type(None)):
        return (int, float) if hint is float else (hint,)
    return None if is_typeddict(hint) else (object,)


@functools.cache
def _checker(hint: Any) -> Callable[[Any], bool]:
    """Whether a JSON value has this type. A record that was edited by hand must fail here, not wherever it is used."""
    if classes := _classes(hint):
        return lambda value: isinstance(value, classes)
    origin, parts = get_origin(hint), [_checker(part) for part in get_args(hint)]
    if origin in (Union, UnionType):
        return lambda value: any(fits(value) for fits in parts)
    if origin is list:
        return lambda value: isinstance(value, list) and (not value or all(map(parts[0], value)))
    if origin is dict:
        return lambda value: (
            isinstance(value, dict) and (not value or all(map(parts[1], value.values())))
        )
    fields = [(name, _checker(part)) for name, part in get_type_hints(hint).items()]
    return lambda value: (
        isinstance(value, dict) and all(fits(value.get(name)) for name, fits in fields)
    )


@functools.cache
def _fields(kind: type) -> dict[str, tuple[tuple[type, ...], Callable[[Any], bool]]]:
    """For each field, classes that are sure to fit, which spares most values a call, and the whole check."""
    return {
        name: (_classes(hint) or (), _checker(hint)) for name, hint in get_type_hints(kind).items()
    }


def read(path: Path | str, kind: type[T], trust_cache: bool = False) -> T | None:
    """The dataclass stored at `path`, or None if there is no such file. Fields it doesn't know are skipped."""
    data = read_json(path, trust_cache)
    if data is None:
        return None
    if not isinstance(data, dict) or not isinstance(data.get("format"), int):
        raise RecordError(f"{path} can't be read: it is not a record of orch")
    if data["format"] > (newest := getattr(kind, "FORMAT", FORMAT)):
        raise NewerFormat(
            f"{path} has format {data['format']}, and this orch reads up to {newest}. Upgrade orch."
        )
    values = {}
    for key, (classes, fits) in _fields(kind).items():  # type: ignore[arg-type]
        if key in data:
            value = values[key] = data[key]
            if not (isinstance(value, classes) or fits(value)):
                raise RecordError(f"{path} can't be read: its {key!r} has the wrong type")
    try:
        return kind(**values)
    except (TypeError, ValueError) as error:
        raise RecordError(f"{path} can't be read: {error}") from None


def names_in(folder: Path | str, trust_cache: bool = False) -> list[str]:
    """The entries of a folder that may not exist, without drafts and other hidden files."""
    try:
        return [name for name in os.listdir(folder) if not name.startswith(".")]
    except (FileNotFoundError, NotADirectoryError):
        if trust_cache:
            return []
        look_again(folder)
        return names_in(folder, trust_cache=True)
    except OSError as error:
        raise RecordError(f"{folder} can't be listed: {error.strerror}") from None


def strict(value: Any) -> Any:
    """`value` with NaN and infinities as None, which strict JSON can hold."""
    if isinstance(value, str):
        return str(value)  # An enum's member becomes plain text.
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
