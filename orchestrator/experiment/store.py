"""The folder that holds a project's XPs, the grids that want them, and what was submitted."""

import re
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from ..errors import RecordError, UsageError, did_you_mean
from ..text import shorten, some
from ..util import records
from .attempt import TRAIN
from .xp import XP

SIGNATURE_DIGITS = 8
_SIGNATURE = re.compile(r"[0-9a-f]{8,40}")


@dataclass
class Membership:
    """The XPs that a grid wanted when it was last run, in order."""

    sigs: list[str]
    kinds: list[str]
    dropped: list[list[str]] = field(default_factory=list)
    """The signature and kind of XPs that it no longer wants, but whose jobs were left running."""
    updated: float = field(default_factory=time.time)


@dataclass
class Provenance:
    """The git state of the code that an attempt was submitted with."""

    FILE: ClassVar[str] = "provenance.json"

    commit: str | None = None
    branch: str | None = None
    folder: str | None = None
    dirty: bool | None = None
    omitted: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Store:
    folder: Path

    @classmethod
    def of(cls, xp: XP) -> "Store":
        return cls(xp.folder.parent.parent)

    def xp(self, sig: str) -> XP:
        return XP(self.folder / "xps" / sig)

    def sigs(self) -> list[str]:
        return sorted(
            name for name in records.names_in(self.folder / "xps") if _SIGNATURE.fullmatch(name)
        )

    def locate(self, digest: str, taken: dict[str, str] | None = None) -> XP:
        """The folder for a config's hash, existing or not. A later config whose 8 digits are taken gets more.

        `taken` maps signatures that have no folder yet to their hashes.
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
                free = xp  # Look one further: the XP that forced a longer signature may have been cleared since.
        assert free is not None
        return free

    def find(self, prefix: str) -> XP:
        """The XP with this signature, or the only one that starts with it."""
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
            f"No XP has the signature {shorten(prefix)!r} in {self.folder}.{hint} `orch status` lists them."
        )

    def submission(self, token: str) -> Path:
        return self.folder / "submissions" / token

    def snapshot(self, snapshot_id: str) -> Path:
        return self.folder / "snapshots" / snapshot_id

    def provenance(self, provenance_id: str) -> Path:
        return self.folder / "provenance" / provenance_id

    def grid_names(self) -> list[str]:
        names = records.names_in(folder := self.folder / "grids")
        return sorted(
            {
                name.removesuffix(".json")
                for name in names
                if name.endswith(".json") or (folder / name).is_dir()
            }
        )

    def membership(self, grid: str) -> Membership | None:
        """Until orch has run a grid, as Dora left it: a folder with a link for each XP."""
        if membership := records.read(self.folder / "grids" / f"{grid}.json", Membership):
            return membership
        sigs = sorted(
            name
            for name in records.names_in(self.folder / "grids" / grid)
            if _SIGNATURE.fullmatch(name)
        )
        return Membership(sigs, [TRAIN] * len(sigs)) if sigs else None

    def link_grid(self, grid: str, sigs: Collection[str]) -> None:
        """Keep Dora's folder of links in step, since its grid files list that to find their XPs again."""
        folder = self.folder / "grids" / grid
        folder.mkdir(parents=True, exist_ok=True)
        linked = set(filter(_SIGNATURE.fullmatch, records.names_in(folder)))
        for sig in linked.difference(sigs):
            if (folder / sig).is_symlink():
                (folder / sig).unlink(missing_ok=True)
        for sig in set(sigs) - linked:
            with suppress(FileExistsError):
                (folder / sig).symlink_to(self.xp(sig).folder)

    def record_membership(self, grid: str, membership: Membership) -> None:
        (self.folder / "grids").mkdir(parents=True, exist_ok=True)
        records.write(self.folder / "grids" / f"{grid}.json", membership)
