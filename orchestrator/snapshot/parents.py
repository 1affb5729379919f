"""The XP that another starts from."""

import re
from pathlib import Path

from ..config.overrides import key_of
from ..experiment.config import Config
from ..experiment.files import CHECKPOINTS
from ..experiment.store import Store
from ..experiment.xp import XP
from ..util import records
from .fingerprints import digest, of_checkpoint

KEYS = ("continue_from", "resume_from")


def parent_source(source: Path, child: XP) -> str:
    """For `Parent.source`."""
    return str(
        source.relative_to(child.folder.parent)
        if source.is_relative_to(child.folder.parent)
        else source
    )


def parent_xp(source: Path) -> XP:
    """The XP that a parent's folder is, or lies in."""
    above = [folder.parent for folder in (source, source.parent) if folder.name == CHECKPOINTS]
    return XP(above[0] if above else source)


def parent_of_main(config: Config, store: Store) -> tuple[str, XP] | None:
    """The key and the XP, if the config of a project's own `main` names one by its signature or folder.

    Any other value, such as a checkpoint's file, has only the meaning that the project gives it.
    """
    for key in KEYS:
        named = re.fullmatch(
            rf"(?://sig/|{re.escape(str(store.folder))}/xps/)?([0-9a-f]{{8,40}})/?",
            str(config.get(key)),
        )
        if named:
            return key, store.xp(named[1])
    return None


def of_parent(source: Path) -> str | None:
    """The fingerprint of its checkpoint. Where a `main` keeps those by itself, the history stands for them."""
    try:
        return of_checkpoint(source) or digest(records.read_bytes(XP(source).history_path))
    except OSError:
        return None


def stands_for(xp: XP) -> Path | None:
    """The checkpoint from elsewhere, if the XP is only there to hold its results."""
    match xp.identity.delta, [key_of(override) for override in xp.identity.overrides]:
        case [["checkpoint", str(path)]], ["continue_from"] if xp.latest() is None:
            return Path(path)
    return None
