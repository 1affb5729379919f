"""What an XP really ran with: which attempt tells, and that attempt's config and code."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..backends.registry import container_of
from ..config.drift import describe
from ..errors import RecordError
from ..experiment.attempt import Attempt
from ..experiment.store import Provenance, Store
from ..experiment.xp import XP
from ..snapshot.code.provenance import RECORD, describe_code
from ..snapshot.inputs import made_nothing
from ..text import some
from ..util import records
from .status import Status


def _has_run(attempt: Attempt) -> bool:
    return attempt.number == 0 or (attempt.has_heartbeat() and not made_nothing(attempt))


def attempts_that_ran(status: Status) -> list[Attempt]:
    return [
        attempt
        for attempt in status.attempts
        if attempt.spec.kind == status.kind and _has_run(attempt)
    ]


def telling_attempt(status: Status) -> Attempt | None:
    """The last that had a part in the results. One that waits, or found nothing to do, counts only if none has."""
    return next(reversed(attempts_that_ran(status)), status.attempt)


def changes_of_config(status: Status) -> list[str]:
    """A sentence for each `--on-drift accept` that went on from a checkpoint of the old config."""
    return [
        f"{status.sig} trained with older defaults until attempt {attempt.number}: {describe(accepted)}."
        for attempt in attempts_that_ran(status)[1:]
        if (accepted := attempt.spec.accepted_drift)
    ]


@dataclass
class Code:
    """What is recorded of an attempt's code."""

    snapshot: Path | None = None
    commit: str | None = None
    branch: str | None = None
    dirty: bool | None = None
    diff: Path | None = None
    folder: str | None = None
    """Where the project is in its repository."""
    omitted: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, attempt: Attempt | None) -> "Code":
        if attempt is None:
            return cls()
        store, spec = Store.of(XP(attempt.xp_folder)), attempt.spec
        paths = {
            key: Path(path)
            for key, path in describe_code(store, attempt, container_of(spec)).items()
            if isinstance(path, str)
        }
        stored = Provenance()
        if spec.provenance and spec.provenance.isalnum():
            with suppress(RecordError):
                stored = (
                    records.read(store.provenance(spec.provenance) / RECORD, Provenance) or stored
                )
        if stored.commit is not None and not re.fullmatch(
            r"[0-9a-f]{40}|[0-9a-f]{64}", stored.commit
        ):
            stored = Provenance()
        dirty = stored.dirty if isinstance(stored.dirty, bool) else None
        diff = paths["diff"] if "diff" in paths and os.path.isfile(paths["diff"]) else None
        return cls(
            paths.get("snapshot"),
            stored.commit,
            stored.branch,
            dirty,
            diff,
            stored.folder,
            stored.omitted,
        )

    @property
    def gap(self) -> str | None:
        """Why the commit and the diff don't give the code. None if they do, apart from `omitted`."""
        if self.dirty is None:
            return (
                "its uncommitted changes were not recorded"
                if self.commit
                else "no commit was recorded"
            )
        if self.dirty and not (self.diff or self.omitted):
            return "it had uncommitted changes, and there is no diff of them"
        return None

    def patch(self) -> bytes:
        return self.diff.read_bytes() if self.diff else b""

    def is_recorded_as(self, other: "Code") -> bool:
        """Whether both have the same commit and the same diff."""
        with suppress(OSError):
            return (self.commit, self.folder) == (
                other.commit,
                other.folder,
            ) and self.patch() == other.patch()
        return False

    def differs_from(self, other: "Code") -> bool:
        """Whether they have other snapshots, or failing those, other commits or diffs. False if that is not known."""
        if self.snapshot and other.snapshot:
            return self.snapshot != other.snapshot
        return not (self.gap or other.gap or self.is_recorded_as(other))


def changes_of_code(status: Status) -> str | None:
    """A sentence if the XP's results don't all come from the code of its last attempt."""
    ran = attempts_that_ran(status)
    if len(ran) < 2:
        return None
    last = Code.of(ran[-1])
    sentences = []
    earlier = {str(attempt.number): Code.of(attempt) for attempt in ran[:-1]}
    if others := {number: code for number, code in earlier.items() if code.differs_from(last)}:
        which = f"Attempt{'s' * (len(others) > 1)} {some(others)}"
        # Committing the changes gives another commit with the same files.
        what = (
            "other code"
            if all(code.snapshot for code in (last, *others.values()))
            else "another commit or diff"
        )
        sentences.append(
            f"{which} of {status.sig} ran {what} than attempt {ran[-1].number}, which is shown."
        )
    if ran[0].number == 0:
        sentences.append(f"Dora ran {status.sig} first, with code that is not recorded.")
    return " ".join(sentences) or None
