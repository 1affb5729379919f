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


def is_named_in(config_text: str) -> bool:
    """Whether a stored config names a parent, told without parsing it."""
    return _SET_IN_CONFIG.search(config_text) is not None


def _whole_number(value: Any) -> int | None:
    return value if isinstance(value, int) else None


def _loaded(xp: XP, kind: str) -> tuple[Ancestor, float] | None:
    """And by when. After an attempt that saved no checkpoint the next one loads again, so the last counts."""
    for attempt in reversed(xp.attempts()):
        heartbeat = attempt.heartbeat() if attempt.spec.kind == kind else None
        loaded = (heartbeat and heartbeat.loaded) or {}
        if heartbeat and (how := str(loaded.get("why")).partition(" ")[0]) in KEYS:
            path, best = (
                str(loaded.get("checkpoint")),
                re.search(r"best weights .*epoch ([0-9]+)\)", loaded["why"]),
            )
            ancestor = Ancestor(
                how, path, loaded=True, checkpoint=path, unfinished=bool(loaded.get("unfinished"))
            )
            ancestor.epoch, ancestor.step = (
                _whole_number(loaded.get("epoch")),
                _whole_number(loaded.get("step")),
            )
            ancestor.best_epoch = int(best[1]) if best else None
            return ancestor, heartbeat.written_at
    return None


def _named(xp: XP, kind: str) -> Ancestor | None:
    identity, attempt = xp.stored_identity(), xp.latest(kind)
    values: dict[str, Any] = {}
    if attempt and is_named_in(attempt.spec.config):
        values = attempt.config()
    values |= {key.replace("-", "_"): value for key, value in identity.delta} if identity else {}
    for word in identity.overrides if identity and not identity.digest else ():
        key, _, text = word.lstrip("+-").partition("=")
        if isinstance(
            values.get(key), float
        ):  # Dora's arguments are text, and 123e4567 is a signature.
            values[key] = text
    return next(
        (
            Ancestor(key, str(values[key]))
            for key in KEYS
            if values.get(key) not in (None, "", False)
        ),
        None,
    )


def _locate(store: Store, source: str) -> XP | None:
    """The XP that a path lies in, or that a signature names. It need not exist."""
    if match := _IN_XP.fullmatch(f"./{source}" if source.startswith("xps/") else source):
        there = Path(match[1])
        is_there = there.is_absolute() and os.path.isdir(
            there
        )  # If not, the XPs may have been moved since.
        return XP(there) if is_there else store.xp(there.name)
    if match := re.fullmatch(r"//sig/([0-9a-f]+)(?:/.*)?|([0-9a-f]+)", source):
        sig = match[1] or match[2]
        with suppress(UsageError):
            return store.find(sig)
        return store.xp(sig) if len(sig) >= 8 else None
    return None


def _parent(xp: XP, kind: str) -> tuple[Ancestor, XP | None] | None:
    """What the XP started from, and that XP if the chain can be followed into it."""
    ancestor, when = _loaded(xp, kind) or (_named(xp, kind), None)
    if ancestor is None:
        return None
    if (parent := _locate(Store.of(xp), ancestor.source)) is None:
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
    if when is not None and identity.config_file == CONFIG and identity.created > when:
        ancestor.note = "it has been cleared and run again since"
    return ancestor, parent


def lineage_of(xp: XP, kind: str = TRAIN) -> list[Ancestor]:
    """Nearest first. A chain that can't be followed to its start ends in an ancestor with a note."""
    chain: list[Ancestor] = []
    seen = {xp.folder}
    while True:
        try:
            found = _parent(xp, kind)
        except OrchError as error:
            if chain:
                chain[-1].note = str(error)
            return chain
        if found is None:
            return chain
        if len(chain) == MAX_ANCESTORS:
            chain[-1].note = f"only {MAX_ANCESTORS} ancestors are listed, and this one has more"
            return chain
        ancestor, parent = found
        chain.append(ancestor)
        if parent and parent.folder in seen:
            ancestor.note = "the chain goes round in a circle from here"
        if parent is None or parent.folder in seen:
            return chain
        seen.add(parent.folder)
        xp, kind = parent, TRAIN
