"""The states of very many XPs, from as few files as decide them. The rest of an XP is read when it is shown.

Nothing is cached. This serves commands that print and exit: whatever acts on an XP, or hands its status to a program,
uses `observe`, which reads everything at once.
"""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import RecordError
from ..experiment.attempt import EVAL, TRAIN, Attempt, AttemptSpec, ExitRecord, mode_of
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.store import Store
from ..experiment.xp import XP
from ..project.project import Project
from ..snapshot.inputs import CURRENT, Finding
from ..util import records
from ..util.progress import tracked
from .derivation import SETTLING_SECONDS, DerivedStatus
from .staleness import Today
from .status import Status, observe, read_progress, read_records, settle

BATCH = 200
"""How many whole statuses are in memory at a time."""


def kind_of(xp: XP) -> str:
    """Training, unless the XP has only ever run a single stage, as with `execute_only` and `continue_from`."""
    names = records.names_in(xp.folder / "attempts")
    if not names or any(name.isdecimal() for name in names):
        return TRAIN
    if mode_of(
        max(names)
    ):  # It stands for a checkpoint from elsewhere, and the hashes of its kinds have no order.
        with suppress(RecordError, ValueError):
            return max(
                (attempt.spec for attempt in xp.attempts()), key=lambda spec: spec.created
            ).kind
    return max(names).rpartition("-")[0]


@dataclass(slots=True)
class Glance:
    """An XP's state, and the attempt that has it."""

    sig: str
    kind: str = TRAIN
    created: float = 0
    """When its first attempt was."""
    attempt: tuple[int, str] | None = None
    """The number and the token."""
    state: State = State.NEW
    reason: Reason | None = None
    live: bool = False
    job_id: str | None = None
    exit_record: ExitRecord | None = None
    """Kept only if the back end had a say, since the file may have appeared after it was asked."""
    verdict: DerivedStatus | None = None
    is_final: bool = False
    drift: bool = False
    finding: Finding = CURRENT
    inputs: str | None = None
    """The digest of its record of inputs, if its ending has told."""
    evaluated: bool = False
    """It has an attempt of `orch eval`. The names of its attempts tell, so other XPs cost no look for results."""

    def take(self, status: Status) -> None:
        self.state, self.reason, self.live, self.job_id = (
            status.state,
            status.reason,
            status.live,
            status.job_id,
        )
        self.verdict = status.verdict


def _key(attempt: Attempt | None) -> tuple[int, str] | None:
    return (attempt.number, attempt.spec.token) if attempt else None


def _has_completed(
    glance: Glance, attempts: str, number: int, exit_record: ExitRecord | None
) -> bool:
    """Whether it did so long ago that its job has no say. Then only the few fields used here are checked."""
    if not (
        exit_record
        and exit_record.state == State.COMPLETED
        and time.time() - exit_record.time >= SETTLING_SECONDS
    ):
        return False
    match records.skim(f"{attempts}/{number}/attempt.json", "config", "created"):
        case {
            "format": 1 | AttemptSpec.FORMAT,
            "kind": "train",
            "token": token,
            "created": float(created),
        }:
            glance.state, glance.reason, glance.is_final = State.COMPLETED, exit_record.reason, True
            glance.attempt, glance.created, glance.inputs = (
                (number, token),
                created,
                exit_record.inputs,
            )
            return True
    return False


def _shortcut(glance: Glance, folder: str) -> Status | bool:
    """From the newest training attempt alone: True if that is all, or the status to settle. False if it can't tell.

    Paths are text here, since building a `Path` takes as long as reading a small file.
    """
    attempts = f"{folder}/attempts"
    names = records.names_in(attempts)
    if not (numbers := [int(name) for name in names if name.isdecimal()]):
        return False
    glance.evaluated = len(names) > len(numbers) and any(
        name.startswith(f"{EVAL}.") for name in names
    )
    oldest, number = min(numbers), max(numbers)
    first = (
        records.read(f"{attempts}/{oldest}/attempt.json", AttemptSpec) if oldest < number else None
    )
    exit_record = records.read(
        f"{attempts}/{number}/ending.json", ExitRecord, trust_cache=True
    )  # `settle` looks again.
    if oldest < number and not first:
        return False
    if _has_completed(glance, attempts, number, exit_record):
        glance.created = first.created if first else glance.created
        return True
    spec = records.read(f"{attempts}/{number}/attempt.json", AttemptSpec)
    if not spec or spec.kind != TRAIN:
        return False
    glance.attempt, glance.created = (number, spec.token), (first or spec).created
    attempt = Attempt(Path(f"{attempts}/{number}"), number, spec)
    return Status(
        XP(attempt.xp_folder), job_id=spec.job_id, attempt=attempt, exit_record=exit_record
    )


def _glance(xps: str, sig: str, kind: str | None) -> tuple[Glance, Status | None]:
    """With the status to settle, if there is more to find out."""
    folder = f"{xps}/{sig}"
    glance = Glance(sig, drift=os.access(f"{folder}/drift.json", os.F_OK))
    try:
        if kind in (None, TRAIN) and (found := _shortcut(glance, folder)):
            return glance, None if found is True else found
    except RecordError:
        pass  # The full reading below meets the same error, and reports it.
    xp = XP(Path(folder))
    try:
        status = Status(xp, kind or kind_of(xp))
    except RecordError:
        status = Status(xp)
    read_records(status)
    glance.kind, glance.attempt = status.kind, _key(status.attempt)
    glance.evaluated = any(one.spec.kind.startswith(f"{EVAL}.") for one in status.attempts)
    glance.created = status.attempts[0].spec.created if status.attempts else 0
    return glance, status


@dataclass
class Census:
    store: Store
    glances: list[Glance]

    def __len__(self) -> int:
        return len(self.glances)

    def __iter__(self) -> Iterator[Status]:
        return self.read(range(len(self)))

    def _whole(self, glance: Glance) -> Status | None:
        """None if the XP has had another attempt since, so that its state must be found anew."""
        status = Status(self.store.xp(glance.sig), glance.kind)
        read_records(status, with_ending=glance.is_final)  # Otherwise the glance has it.
        if status.state != State.UNKNOWN:
            if _key(status.attempt) != glance.attempt:
                return None
            status.state, status.reason, status.live = glance.state, glance.reason, glance.live
            if not glance.is_final:
                status.job_id, status.exit_record, status.verdict = (
                    glance.job_id,
                    glance.exit_record,
                    glance.verdict,
                )
        read_progress(status)
        status.finding = glance.finding
        return status

    def read(self, rows: Sequence[int]) -> Iterator[Status]:
        """The whole statuses of these rows. What that brings to light, such as a damaged file, enters the counts."""
        for start in range(0, len(rows), BATCH):
            glances = [self.glances[row] for row in rows[start : start + BATCH]]
            found = [(glance, self._whole(glance)) for glance in glances]
            moved_on = [
                (self.store.xp(glance.sig), glance.kind)
                for glance, status in found
                if status is None
            ]
            anew = iter(observe(self.store, moved_on))
            for glance, status in found:
                if status is None:
                    status = next(anew)
                    status.finding = glance.finding
                glance.take(status)
                glance.drift = bool(status.drift)
                yield status


def take_census(project: Project, wanted: Sequence[tuple[str, str | None]]) -> Census:
    """Of these signatures, each with a kind, or None for the kind that it has. Each back end is asked once."""
    store, today = project.store, Today(project)
    xps = str(store.folder / "xps")
    glances, unsettled = [], []
    with tracked("Reading XPs", wanted) as each:
        for sig, kind in each:
            glance, status = _glance(xps, sig, kind)
            if glance.attempt:
                glance.finding = today.judge(sig, glance.kind, glance.attempt[0], glance.inputs)
            glances.append(glance)
            if status:
                unsettled.append((glance, status))
    settle(store, [status for _, status in unsettled])
    for glance, status in unsettled:
        if (
            glance.attempt and status.state == State.COMPLETED
        ):  # Its result may have come to light only now.
            glance.finding = today.judge(glance.sig, glance.kind, glance.attempt[0], glance.inputs)
        glance.take(status)
        glance.exit_record = status.exit_record
    return Census(store, glances)
