"""Records: small, versioned JSON files that stay whole on a network file system.

A record is written beside its target, synced, and then renamed or linked into place. No function
here creates a folder, so a worker whose XP was cleared can't bring it back. A file counts as
missing or cut short only after a second look, past this host's cache.
"""

import dataclasses
import errno
import functools
import json
import math
import os
from collections.abc import Callable
from contextlib import suppress
from itertools import repeat
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints, is_typeddict

from ..errors import NewerFormat, RecordError

FORMAT = 1
"""The version of a record whose class has no `FORMAT`. A class gets the next when it changes."""

T = TypeVar("T")
TypeCheck = Callable[[Any], bool]
_FieldChecks = list[tuple[str, tuple[type, ...], TypeCheck]]
"""Each field's name, the classes that spare most values a call, and the test for the others."""
FileMaker = Callable[[Path], None]
"""Makes an empty file, with other permissions than the usual ones."""


def look_again(path: Path | str) -> None:
    """Make this host forget what it has cached of a name.

    A network file system remembers for about a minute that a name was missing, or which file it
    was and how long, whatever other hosts do meanwhile.
    """
    folder = os.path.dirname(path) or "."
    if not _open_folder(folder) and folder != os.fspath(path):
        look_again(folder)
        if not _open_folder(folder):
            return
    # FUSE looks a name up anew only to create it. No system links a folder into itself, so this
    # changes nothing. Without the dot, a symbolic link to the folder would itself be linked.
    with suppress(OSError):
        os.link(f"{folder}/.", path)


def _open_folder(folder: str) -> bool:
    """Open a folder, which makes NFS forget its names if it has changed. False if it is missing."""
    try:
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    except OSError as error:
        return error.errno not in (errno.ENOENT, errno.ESTALE)
    return True


def current_stat(path: Path | str) -> os.stat_result | None:
    """Return a file's status as the server has it, or None if there is no such file."""
    look_again(path)
    try:
        descriptor = os.open(path, os.O_RDONLY)  # NFS asks its server only when a file is opened.
    except (FileNotFoundError, NotADirectoryError):
        return None
    except PermissionError:
        return os.stat(path)
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def exists(path: Path | str) -> bool:
    """Whether a file exists, even if another host has only just made it."""
    if os.path.exists(path):
        return True
    look_again(path)
    return os.path.exists(path)


def names_in(folder: Path | str) -> list[str]:
    """List a folder that may not exist, without drafts and other hidden files."""
    for is_first_look in (True, False):
        try:
            return [name for name in os.listdir(folder) if not name.startswith(".")]
        except (FileNotFoundError, NotADirectoryError):
            if is_first_look:
                look_again(folder)
        except OSError as error:
            raise RecordError(f"{folder} can't be listed: {error.strerror}") from None
    return []


def _discard(draft: str) -> None:
    # A failure here must not hide the error that came first. `orch gc` finds what is left.
    with suppress(OSError):
        os.unlink(draft)


def _write_draft(path: Path, text: str, create: FileMaker | None = None) -> str:
    """Write and sync a hidden file beside `path`, and return its path."""
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".{name}.{os.urandom(6).hex()}.tmp")
    try:
        if create:
            create(Path(draft))
        with open(draft, "wb", buffering=0) as file:  # A buffer takes two more system calls.
            unwritten = text.encode(errors="surrogateescape")
            while unwritten:
                unwritten = unwritten[file.write(unwritten) :]
            os.fsync(file.fileno())
    except BaseException as error:
        if isinstance(error, OSError):
            error.filename = os.fspath(path)  # The draft's name would be no help.
        _discard(draft)
        raise
    return draft


def write_text(path: Path, text: str, create: FileMaker | None = None) -> None:
    """Write or replace a file, so that a reader sees all of the old text or all of the new."""
    draft = _write_draft(path, text, create)
    try:
        os.replace(draft, path)
    except BaseException:
        _discard(draft)
        raise


def create_text(path: Path, text: str) -> bool:
    """Write a file unless it exists. Of several callers, on any hosts, exactly one gets True."""
    draft = _write_draft(path, text)
    try:
        os.link(draft, path)
    except FileExistsError:
        # NFS repeats a request whose answer was lost, and the repeat then fails on our own link.
        status = current_stat(draft)
        return status is not None and status.st_nlink == 2
    finally:
        _discard(draft)
    return True


def _as_dict(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _as_plain(value: Any) -> Any:
    """What JSON lacks: a record within a record, or a path from a structured config."""
    return str(value) if isinstance(value, Path) else _as_dict(value)


def _to_json(record: Any) -> str:
    fields = {"format": getattr(record, "FORMAT", FORMAT), **_as_dict(record)}
    return json.dumps(fields, default=_as_plain) + "\n"


def write(path: Path, record: Any, create: FileMaker | None = None) -> None:
    """Store a dataclass, in place of any earlier one."""
    write_text(path, _to_json(record), create)


def create(path: Path, record: Any) -> bool:
    """Store a dataclass unless the file exists. Return whether this call made the file."""
    return create_text(path, _to_json(record))


def as_stored(record: Any) -> dict[str, Any]:
    """Return a dataclass's fields as they would be read back, to compare with a stored one."""
    return json.loads(json.dumps(vars(record), default=str))


def read_bytes(path: Path | str) -> bytes:
    """Return a file's content, with fewer system calls than `open` makes."""
    descriptor, chunks = os.open(path, os.O_RDONLY), []
    try:
        while chunk := os.read(descriptor, 1 << 16):
            chunks.append(chunk)
    finally:
        os.close(descriptor)
    return b"".join(chunks)


def _read_json_once(path: Path | str) -> Any:
    try:
        value = json.loads(read_bytes(path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise RecordError(f"{path} can't be read: {error}") from None
    if value is None:
        raise RecordError(f"{path} can't be read: it holds only null")
    return value


def read_json(path: Path | str, trust_cache: bool = False) -> Any:
    """Return a JSON file's value, or None if there is no such file.

    With `trust_cache`, a missing file gets no second look. `experiment.files` decides for which.
    """
    try:
        value = _read_json_once(path)
        if value is not None or trust_cache:
            return value
    except RecordError:
        pass  # Another host may have replaced it: in the middle of the reading, or by a longer one.
    look_again(path)
    return _read_json_once(path)


def _plain_classes(hint: Any) -> tuple[type, ...]:
    """Return the classes of which any JSON value has this type, whatever it holds."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return sum(map(_plain_classes, arguments), ())
    if origin in (list, dict) and arguments[-1] is Any:
        return (origin,)
    if origin in (list, dict) or is_typeddict(hint):
        return ()
    if isinstance(hint, type) and issubclass(hint, str):  # Enums too, which are stored as text.
        return (str,)
    return {int: (int,), float: (int, float), NoneType: (NoneType,)}.get(hint, (object,))


def _type_check(hint: Any) -> TypeCheck:
    """Return a test of whether a JSON value has this type."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return functools.reduce(_either, map(_type_check, arguments))
    if classes := _plain_classes(hint):
        return lambda value: isinstance(value, classes)
    if origin is list:
        all_fit = _items_check(arguments[0])
        return lambda value: isinstance(value, list) and all_fit(value)
    if origin is dict:
        all_fit = _items_check(arguments[1])
        return lambda value: isinstance(value, dict) and all_fit(value.values())
    return functools.partial(_has_fields, _field_checks(hint))


def _items_check(hint: Any) -> TypeCheck:
    """Return a test of whether all of some JSON values have this type."""
    classes, fits = _plain_classes(hint), _type_check(hint)
    return lambda items: all(map(isinstance, items, repeat(classes))) or all(map(fits, items))


def _either(first: TypeCheck, second: TypeCheck) -> TypeCheck:
    return lambda value: first(value) or second(value)


def _has_fields(checks: _FieldChecks, value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    for name, classes, fits in checks:
        if not (isinstance(value.get(name), classes) or fits(value.get(name))):
            return False
    return True


@functools.cache
def _field_checks(kind: type) -> _FieldChecks:
    hints = get_type_hints(kind).items()
    return [(name, _plain_classes(hint), _type_check(hint)) for name, hint in hints]


def read(path: Path | str, kind: type[T], trust_cache: bool = False) -> T | None:
    """Return the dataclass stored at `path`, or None if there is no such file.

    Unknown fields are skipped. The others are checked against their types, so that a record that
    was edited by hand fails here and not wherever it is used.

    Raises:
        RecordError: The file is damaged, or a later orch wrote it (`NewerFormat`).
    """
    data = read_json(path, trust_cache)
    if data is None:
        return None
    if not isinstance(data, dict) or not isinstance(data.get("format"), int):
        raise RecordError(f"{path} can't be read: it is not a record of orch")
    check_format(path, data["format"], getattr(kind, "FORMAT", FORMAT))
    values = {}
    for name, classes, fits in _field_checks(kind):  # type: ignore[arg-type]
        if name in data:
            value = values[name] = data[name]
            if not (isinstance(value, classes) or fits(value)):
                raise RecordError(f"{path} can't be read: its {name!r} has the wrong type")
    try:
        return kind(**values)
    except (TypeError, ValueError) as error:
        raise RecordError(f"{path} can't be read: {error}") from None


def check_format(path: Path | str, version: int, newest: int = FORMAT) -> None:
    """Raise `NewerFormat` if a later orch wrote the file."""
    if version > newest:
        raise NewerFormat(
            f"{path} has format {version}, and this orch reads up to {newest}. Upgrade orch."
        )


def strict(value: Any) -> Any:
    """Return `value` with None for NaN and infinities, which strict JSON can't hold."""
    if isinstance(value, str):
        return str(value)  # An enum's member becomes plain text.
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [strict(item) for item in value]
    return value
