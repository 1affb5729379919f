"""The XPs that one descends from, through `continue_from` and `resume_from`."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import OrchError, RecordError, UsageError
from ..experiment.attempt import TRAIN
from ..experiment.files import CONFIG
from ..experiment.store import Store
from ..experiment.xp import XP
from ..snapshot.parents import KEYS
from .names import name_of

MAX_ANCESTORS = 200
_SET_IN_CONFIG = re.compile(r"^(continue|resume)_from: (?!null$)", re.MULTILINE)
_IN_XP = re.compile(r"(.*/xps/[0-9a-f]{8,40})(/.*)?", re.DOTALL)


@dataclass
class Ancestor:
    """An XP or a checkpoint that another XP started from."""

    how: str
    """The key that named it."""
    source: str
    """The checkpoint that was loaded, or else the key's value."""
    loaded: bool = False
    """False if only the config names it: no attempt has recorded what it loaded."""
    sig: str | None = None
    name: str | None = None
    checkpoint: str | None = None
    epoch: int | None = None
    step: int | None = None
    best_epoch: int | None = None
    """If it took only the checkpoint's best weights, the epoch that those are from."""
    unfinished: bool = False
    note: str | None = None
    """Why the chain can't be followed further, or what has happened to it since."""


def is_named_in(config_text: str) -> bool:
    """Whether a stored config names a parent, told without parsing it."""
    return _SET_IN_CONFIG.search(config_text) is not None


def _whole_number(value: Any) -> int | None:
    return value if isinstance(value, int) else None


def _loaded(xp: XP, kind: str) -> tuple[Ancestor, float] | None:
    """Return the parent's checkpoint that a heartbeat tells of, and that heartbeat's time.

    After an attempt that saved no checkpoint the next one loads again, so the last counts.
    """
    for attempt in xp.list_attempts().newest_first(kind):
        heartbeat = attempt.heartbeat()
        if heartbeat is None or not heartbeat.loaded:
            continue
        loaded = heartbeat.loaded
        why, path = str(loaded.get("why")), str(loaded.get("checkpoint"))
        key = why.partition(" ")[0]
        if key in KEYS:
            best = re.search(r"best weights .*epoch ([0-9]+)\)", why)
            ancestor = Ancestor(
                how=key,
                source=path,
                loaded=True,
                checkpoint=path,
                epoch=_whole_number(loaded.get("epoch")),
                step=_whole_number(loaded.get("step")),
                best_epoch=int(best[1]) if best else None,
                unfinished=bool(loaded.get("unfinished")),
            )
            return ancestor, heartbeat.written_at
    return None


def _named(xp: XP, kind: str) -> Ancestor | None:
    """Return the parent that an XP's config or overrides name."""
    identity, attempt = xp.stored_identity(), xp.latest(kind)
    values = attempt.config() if attempt and is_named_in(attempt.spec.config) else {}
    if identity:
        values |= {key.replace("-", "_"): value for key, value in identity.delta}
    if identity and not identity.digest:
        for argument in identity.overrides:
            key, _, text = argument.lstrip("+-").partition("=")
            if isinstance(values.get(key), float):  # Dora's 123e4567 is a signature.
                values[key] = text
    for key in KEYS:
        if values.get(key) not in (None, "", False):
            return Ancestor(key, str(values[key]))
    return None


def _locate(store: Store, source: str) -> XP | None:
    """Return the XP that a path lies in, or that a signature names. It need not exist."""
    if match := _IN_XP.fullmatch(f"./{source}" if source.startswith("xps/") else source):
        folder = Path(match[1])
        if folder.is_absolute() and os.path.isdir(folder):
            return XP(folder)
        return store.xp(folder.name)  # The XPs may have been moved since.
    if match := re.fullmatch(r"//sig/([0-9a-f]+)(?:/.*)?|([0-9a-f]+)", source):
        sig = match[1] or match[2]
        with suppress(UsageError):
            return store.find(sig)
        return store.xp(sig) if len(sig) >= 8 else None
    return None


def _parent(xp: XP, kind: str) -> tuple[Ancestor, XP | None] | None:
    """Return what an XP started from, and that XP if the chain can be followed into it."""
    ancestor, loaded_at = _loaded(xp, kind) or (_named(xp, kind), None)
    if ancestor is None:
        return None
    parent = _locate(Store.of(xp), ancestor.source)
    if parent is None:
        return ancestor, None
    ancestor.sig = parent.sig
    try:
        identity = parent.stored_identity()
    except RecordError as error:
        ancestor.note = str(error)
        return ancestor, None
    if identity is None:
        ancestor.note = "it has been deleted" if ancestor.loaded else "there is no such XP here"
        return ancestor, None
    ancestor.name = name_of(identity.delta)
    if loaded_at is not None and identity.config_file == CONFIG and identity.created > loaded_at:
        ancestor.note = "it has been cleared and run again since"
    return ancestor, parent


def lineage_of(xp: XP, kind: str = TRAIN) -> list[Ancestor]:
    """Return an XP's ancestors, nearest first. A broken chain ends in one with a note."""
    chain: list[Ancestor] = []
    seen = {xp.folder}
    while True:
        try:
            link = _parent(xp, kind)
        except OrchError as error:
            if chain:
                chain[-1].note = str(error)
            return chain
        if link is None:
            return chain
        if len(chain) == MAX_ANCESTORS:
            chain[-1].note = f"only {MAX_ANCESTORS} ancestors are listed, and this one has more"
            return chain
        ancestor, parent = link
        chain.append(ancestor)
        if parent and parent.folder in seen:
            ancestor.note = "the chain goes round in a circle from here"
        if parent is None or parent.folder in seen:
            return chain
        seen.add(parent.folder)
        xp, kind = parent, TRAIN
