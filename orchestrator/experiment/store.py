"""The folder that holds a project's XPs, the grids that want them, and what was submitted."""

import os
import re
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypedDict

from ..errors import RecordError, UsageError, did_you_mean
from ..secrets.audience import NOBODY, Audience
from ..text import shorten, some
from ..util import records
from .attempt import TRAIN
from .xp import XP

SIGNATURE_DIGITS = 8
_SIGNATURE = re.compile(r"[0-9a-f]{8,40}")
ONLY_PRINTED = (
    "If only a dry run has printed it, store it with `orch grid NAME --dry-run --init`, "
    "or give its overrides."
)


class UnsignedXP(TypedDict):
    """An XP of a grid that has no signature yet, since its overrides wait for a decision."""

    row: int
    delta: list[list[Any]]
    overrides: list[str]
    decision: str
    """The label of that decision."""


class Decision(TypedDict):
    """How far a grid's `best` or `search` has come."""

    label: str
    winner: str | None
    text: str
    is_blocked: bool
    waits_for: list[str]
    results: dict[str, str | None]
    """The fingerprint of each result that the winner was chosen from."""


@dataclass
class Outlook:
    """A grid's decisions, and the XPs that wait for them.

    It has settings and metrics, so it is stored apart from the `Membership`, which anyone may read.
    """

    FILE: ClassVar[str] = "outlook.json"

    decisions: list[Decision] = field(default_factory=list)
    unsigned: list[UnsignedXP] = field(default_factory=list)

    audience = NOBODY
    """Who may read it. Not a field, since it is kept as the permissions of the file's folder."""


@dataclass
class Membership:
    """The XPs that a grid wanted when it was last run, in order."""

    sigs: list[str]
    kinds: list[str]
    dropped: list[list[str]] = field(default_factory=list)
    """The signature and kind of XPs that it no longer wants, but whose jobs were left running."""
    updated: float = field(default_factory=time.time)

    outlook = Outlook()
    """Not a field, since it has a file of its own. `Store.membership` fills it in."""


@dataclass
class Provenance:
    """The git state of the code that an attempt was submitted with."""

    FILE: ClassVar[str] = "provenance.json"

    commit: str | None = None
    branch: str | None = None
    folder: str | None = None
    dirty: bool | None = None
    omitted: list[str] = field(default_factory=list)


def _sigs_in(folder: Path) -> list[str]:
    return sorted(filter(_SIGNATURE.fullmatch, records.names_in(folder)))


@dataclass(frozen=True)
class Store:
    """A project's XP folder, which is `outputs/` by default."""

    folder: Path

    @classmethod
    def of(cls, xp: XP) -> "Store":
        return cls(xp.folder.parent.parent)

    @cached_property
    def _xps(self) -> Path:
        return self.folder / "xps"

    def xp(self, sig: str) -> XP:
        return XP(self._xps / sig)

    def sigs(self) -> list[str]:
        return _sigs_in(self._xps)

    def locate(self, digest: str, taken: dict[str, str] | None = None) -> XP:
        """Return the XP for a config's hash, existing or not.

        A later config whose first 8 digits are taken gets a longer signature.

        Args:
            taken: The hashes of signatures that are about to get a folder.
        """
        free = None
        for digits in range(SIGNATURE_DIGITS, len(digest) + 1, 4):
            xp = self.xp(digest[:digits])
            try:
                identity = xp.stored_identity()
            except RecordError:
                return xp
            if identity:
                xp.identity = identity
            owner = (identity and identity.digest) or (taken or {}).get(xp.sig)
            if owner and digest.startswith(owner):
                return xp
            if owner is None:
                if free is not None:
                    break
                free = xp  # Look one further: what forced a longer one may have been cleared.
        assert free is not None
        return free

    def find(self, prefix: str) -> XP:
        """Return the XP with this signature, or the only one that starts with it."""
        if _SIGNATURE.fullmatch(prefix) and self.xp(prefix).folder.is_dir():
            return self.xp(prefix)
        sigs = self.sigs()
        matches = [sig for sig in sigs if prefix and sig.startswith(prefix.lower())]
        if len(matches) == 1:
            return self.xp(matches[0])
        if matches:
            raise UsageError(
                f"{prefix!r} starts several signatures: {some(matches)}. Give more digits."
            )
        hint = did_you_mean(prefix.lower(), sigs, cutoff=0.5)
        raise UsageError(
            f"No XP has the signature {shorten(prefix)!r} in {self.folder}.{hint} "
            f"`orch status` lists them. {ONLY_PRINTED}"
        )

    def submission(self, token: str) -> Path:
        return self.folder / "submissions" / token

    def launches(self) -> Path:
        """Return the folder with the caller's launches."""
        return self.folder / "launches" / str(os.getuid())

    def snapshot(self, snapshot_id: str) -> Path:
        return self.folder / "snapshots" / snapshot_id

    def provenance(self, provenance_id: str) -> Path:
        return self.folder / "provenance" / provenance_id

    def decisions(self, grid: str) -> Path:
        """Return the folder with the records of a grid's `best` and `search`."""
        return self.folder / "decisions" / grid

    def make_decisions(self, grid: str, audience: Audience) -> None:
        """Make that folder, and close it to those who may not read the grid's settings."""
        self.decisions(grid).mkdir(parents=True, exist_ok=True)
        audience.limit_for_good(self.decisions(grid))

    def grid_names(self) -> list[str]:
        """Return the grids that orch or Dora has run."""
        folder = self.folder / "grids"
        paths = [folder / name for name in records.names_in(folder)]
        grids = [path.name for path in paths if path.suffix == ".json" or path.is_dir()]
        return sorted({name.removesuffix(".json") for name in grids})

    def sweep_file(self, grid: str) -> Path:
        """Return where the sweep is stored that takes the place of this grid's file."""
        return self.folder / "grids" / f"{grid}.sweep"

    def pruning_file(self, grid: str) -> Path:
        """Return where a grid that prunes says which of its XPs are compared."""
        return self.folder / "grids" / f"{grid}.pruning"

    def sweep_names(self) -> list[str]:
        """Return the grids that are sweeps."""
        names = records.names_in(self.folder / "grids")
        return sorted(name.removesuffix(".sweep") for name in names if name.endswith(".sweep"))

    def membership(self, grid: str) -> Membership | None:
        """Return a grid's XPs: from orch's record, or else from Dora's folder of links."""
        if membership := records.read(self.folder / "grids" / f"{grid}.json", Membership):
            with suppress(RecordError):  # It only adds to tables, and may be another user's.
                path = self.decisions(grid) / Outlook.FILE
                membership.outlook = records.read(path, Outlook, trust_cache=True) or Outlook()
            return membership
        sigs = _sigs_in(self.folder / "grids" / grid)
        return Membership(sigs, [TRAIN] * len(sigs)) if sigs else None

    def link_grid(self, grid: str, sigs: Collection[str]) -> None:
        """Update Dora's folder of links, which its grid files list to find their XPs again."""
        folder = self.folder / "grids" / grid
        folder.mkdir(parents=True, exist_ok=True)
        linked = set(_sigs_in(folder))
        for sig in linked.difference(sigs):
            if (folder / sig).is_symlink():
                (folder / sig).unlink(missing_ok=True)
        for sig in set(sigs) - linked:
            with suppress(FileExistsError):
                (folder / sig).symlink_to(self.xp(sig).folder)

    def record_membership(self, grid: str, membership: Membership) -> None:
        (self.folder / "grids").mkdir(parents=True, exist_ok=True)
        records.write(self.folder / "grids" / f"{grid}.json", membership)
        path = self.decisions(grid) / Outlook.FILE
        if membership.outlook == Outlook():
            path.unlink(missing_ok=True)
        else:
            self.make_decisions(grid, membership.outlook.audience)
            records.write(path, membership.outlook)
