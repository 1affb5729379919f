"""The XP that another starts from."""

import re
from contextlib import suppress
from pathlib import Path

from ..config.overrides import key_of
from ..errors import RecordError
from ..experiment.config import Config
from ..experiment.files import CHECKPOINTS
from ..experiment.inputs import made_nothing
from ..experiment.store import Store
from ..experiment.xp import XP
from ..util import records
from .fingerprints import digest, of_checkpoint

KEYS = ("continue_from", "resume_from")


def parent_source(source: Path, child: XP) -> str:
    """Return a parent's folder as `Parent.source` stores it."""
    xps = child.folder.parent
    return str(source.relative_to(xps) if source.is_relative_to(xps) else source)


def parent_xp(source: Path) -> XP:
    """Return the XP that a parent's folder is, or lies in."""
    for folder in (source, source.parent):
        if folder.name == CHECKPOINTS:
            return XP(folder.parent)
    return XP(source)


def parent_of_main(config: Config, store: Store) -> tuple[str, XP] | None:
    """Return the key and the XP, if the config of a `main` names one by signature or folder.

    Any other value, such as a checkpoint's file, has only the meaning that the project gives it.
    """
    pattern = rf"(?://sig/|{re.escape(str(store.folder))}/xps/)?([0-9a-f]{{8,40}})/?"
    for key in KEYS:
        if match := re.fullmatch(pattern, str(config.get(key))):
            return key, store.xp(match[1])
    return None


def of_parent(source: Path) -> str | None:
    """Return the fingerprint of a parent's checkpoint, or of its history if a `main` saves."""
    try:
        return of_checkpoint(source) or digest(records.read_bytes(XP(source).history_path))
    except OSError:
        return None


def of_result(xp: XP) -> str | None:
    """Return what tells an XP's result from any earlier or later one. None if it has none.

    Its files may be anything, so this names the last attempt that may have written them.
    """
    with suppress(RecordError):
        attempts = xp.list_attempts()
        for attempt in attempts.newest_first(attempts.main_kind()):
            if attempt.number and attempt.has_heartbeat() and not made_nothing(attempt):
                return f"{attempt.spec.token} {attempt.number}"
    return of_parent(xp.folder)


def stands_for(xp: XP) -> Path | None:
    """Return the checkpoint from elsewhere, if the XP is only there to hold its results."""
    match xp.identity.delta, [key_of(override) for override in xp.identity.overrides]:
        case [["checkpoint", str(path)]], ["continue_from"] if xp.latest() is None:
            return Path(path)
    return None
