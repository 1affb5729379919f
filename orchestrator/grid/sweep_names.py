"""The name of a sweep's grid, which must displace no other grid."""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..config.overrides import key_of
from ..errors import UsageError
from ..project.project import Project
from ..scheduling.membership import GridRecord
from ..scheduling.wanted import WantedXP
from ..secrets import holds_credential
from ..text import count, masked, say, shorten, some
from .sweep_record import Sweep, record_path

MAX_KEYS_IN_NAME = 3
_MAX_PART_CHARS = 20


def _shows_secret(text: str) -> bool:
    return masked(text) != text or holds_credential(os.fsencode(text))


def check_name(name: str) -> None:
    """Refuse a name that a grid file could not have, or that shows a secret."""
    if _shows_secret(name):
        raise UsageError("The sweep's name holds a secret, which would be stored. Choose another.")
    is_plain = re.fullmatch(r"[^\W_][\w-]*(\.[^\W_][\w-]*)*", name) and not name.endswith(".py")
    if not is_plain or len(name.encode()) > 100:
        raise UsageError(
            f"The sweep's name is {shorten(name)!r}. Give it one of up to 100 letters, digits, "
            "dashes and underscores, as in --name lr_search."
        )


def derived_name(parts: Iterable[str], identity: Iterable[str]) -> str:
    """Return a name that reads as `parts`, and ends in a hash of `identity`, in any order."""
    harmless = (part for part in parts if not _shows_secret(part))
    words = (re.sub(r"[^A-Za-z0-9]+", "_", part)[:_MAX_PART_CHARS].strip("_") for part in harmless)
    digest = hashlib.sha1(repr(sorted(set(identity))).encode()).hexdigest()
    return f"{'-'.join(filter(None, words)) or 'sweep'}-{digest[:6]}"


def default_name(project: Project, sweep: Sweep, xps: Sequence[WantedXP]) -> str:
    """Name a sweep after its code, the keys that vary and its XPs, as in `train-lr-3fa91c`.

    So the same XPs are the same grid, however they were typed. No value is in the name.
    """
    words = [*(axis[0] for axis in sweep.varied), *(each["key"] for each in sweep.intervals)]
    varied = {key_of(word).rpartition(".")[2] for word in words}
    files = (word for word in (sweep.command or "").split() if os.path.isfile(project.root / word))
    code = Path(sweep.script or sweep.recipe or next(files, "")).stem
    identity = sweep.question if sweep.search else identities(xps)
    return derived_name([code, *sorted(varied)[:MAX_KEYS_IN_NAME]], identity)


def identities(xps: Sequence[WantedXP]) -> set[str]:
    """Return what is equal for grids with the same XPs."""
    return {f"{wanted.composed.digest} {wanted.kind}" for wanted in xps}


def require_free(project: Project, name: str, xps: Sequence[WantedXP]) -> None:
    """Refuse to take the name from a grid that is no sweep, or from a sweep with other jobs."""
    record = GridRecord(project.store, name, confirm=lambda question: False, tell=say)
    keys, before = [wanted.key for wanted in xps], record.keys()
    if before is None or before == set(keys):
        return
    if not record_path(project, name).exists():
        raise UsageError(
            f"There is a grid {name!r} already, with other XPs. Give the sweep another name, or "
            f"let that grid go with `orch gc --forget {name}`."
        )
    if sigs := [status.sig for status in record.abandoned(keys)]:
        raise UsageError(
            f"The sweep {name!r} has {count(len(sigs), 'unfinished job')} that this one would "
            f"drop: {some(sigs)}. Give this one another name, or first stop those with "
            "`orch cancel SIG...`."
        )
