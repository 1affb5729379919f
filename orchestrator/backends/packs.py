"""Packs: jobs that each run several attempts, their members.

The scheduler gives a pack's job one or more slots, each with the resources of one XP. A slot takes
a member, runs it, and takes the next. They agree through the pack's folder, which has a file for
each member that is still to be run, and a claim beside it while a slot runs it.
"""

import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..config.resources import pack_size_in
from ..errors import RecordError
from ..experiment.attempt import Attempt, ExitRecord
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.xp import XP
from ..util import records
from .base import Job, JobKey, submission_of
from .job_spec import PACKING, JobManifest, JobSpec
from .log_causes import cause_in_log

_TAKEN, _BEHIND = ".taken", ".behind"
_BEGUN, _BEGUN_EARLIER = "begun", "begun-earlier"


def is_member(attempt: Attempt) -> bool:
    """Whether an attempt is in a pack, given that its back end runs packs."""
    return pack_size_in(attempt.spec.resources) > 1


def job_key(attempt: Attempt) -> JobKey:
    """What a back end that runs packs knows an attempt's job by."""
    return attempt.spec.token, attempt.spec.index // pack_size_in(attempt.spec.resources)


@dataclass
class _Claim:
    slot: int


@dataclass
class Listing:
    """A pack's folder at one moment."""

    names: set[str]

    @cached_property
    def members(self) -> set[int]:
        """Those that are still to be run, or are running."""
        return {int(name) for name in self.names if name.isdecimal()}

    @cached_property
    def taken(self) -> set[int]:
        """Those that a slot runs. One that is being cancelled is no longer among the `members`."""
        return {int(name.removesuffix(_TAKEN)) for name in self.names if name.endswith(_TAKEN)}

    @property
    def has_begun(self) -> bool:
        """Whether the job has taken any member since it last started."""
        return _BEGUN in self.names

    @property
    def has_ever_begun(self) -> bool:
        return self.has_begun or _BEGUN_EARLIER in self.names


@dataclass(frozen=True)
class Pack:
    """The files of a submission's job with this number. Members go by their manifest's index."""

    submission: Path
    number: int

    @classmethod
    def of(cls, attempt: Attempt) -> "Pack":
        return cls(submission_of(attempt), job_key(attempt)[1])

    @cached_property
    def folder(self) -> Path:
        return self.submission / f"pack-{self.number}"

    @cached_property
    def _manifest(self) -> JobManifest | None:
        return JobManifest.read(self.submission)

    def _path(self, index: int, suffix: str = "") -> Path:
        return self.folder / f"{index}{suffix}"

    def look(self) -> Listing:
        return Listing(set(records.names_in(self.folder)))

    def attempt(self, index: int) -> Attempt | None:
        """A member's newest attempt. None if its XP was cleared, is damaged or has another job."""
        with suppress(RecordError):
            manifest = self._manifest
            submitted = Attempt.read(Path(manifest.attempts[index])) if manifest else None
            latest = XP(submitted.xp_folder).latest(submitted.spec.kind) if submitted else None
            if latest and latest.spec.token == self.submission.name:
                return latest
        return None

    def waiting(self) -> list[int]:
        """The members that a slot may take, in the order of their turns."""
        listing = self.look()

        def place_in_line(index: int) -> tuple[float, int]:
            is_behind = f"{index}{_BEHIND}" in listing.names
            mark = records.current_stat(self._path(index, _BEHIND)) if is_behind else None
            return mark.st_mtime if mark else 0, index

        return sorted(listing.members - listing.taken, key=place_in_line)

    def take(self, index: int, slot: int) -> bool:
        """Claim a member. Of several slots, one succeeds."""
        claim = self._path(index, _TAKEN)
        if claim.exists() or not records.create(claim, _Claim(slot)):
            return False
        if not self.is_wanted(index):  # It has ended or was cancelled since the slot looked.
            claim.unlink(missing_ok=True)
            return False
        (self.folder / _BEGUN).touch()
        return True

    def is_wanted(self, index: int) -> bool:
        return records.current_stat(self._path(index)) is not None

    def withdraw(self, index: int) -> None:
        """Take a member out of the pack. A slot that is running it stops it."""
        self._path(index).unlink(missing_ok=True)

    def put_back(self, index: int, behind: bool = False) -> None:
        """Let a member be taken again.

        Args:
            behind: It has had a whole turn, so the others go first. One that never ends would
                otherwise keep them waiting for ever.
        """
        with suppress(OSError):
            self._path(index, _BEHIND).unlink(missing_ok=True)
            if behind:
                self._path(index, _BEHIND).touch()
        self._path(index, _TAKEN).unlink(missing_ok=True)

    def release(self, index: int, behind: bool = False) -> None:
        """Let go of a member that no longer runs. It stays in the pack if it was interrupted."""
        attempt, goes_on = self.attempt(index), False
        with suppress(RecordError):
            if attempt:
                exit_record = attempt.exit_record()
                was_interrupted = exit_record is None or exit_record.state is State.REQUEUED
                goes_on = was_interrupted and not attempt.is_cancelled()
        if not goes_on:
            self.withdraw(index)
        self.put_back(index, behind and goes_on)

    def held_by(self, slot: int) -> list[int]:
        """The members that a slot has taken."""
        taken = sorted(self.look().taken)
        claims = {index: records.read(self._path(index, _TAKEN), _Claim) for index in taken}
        return [index for index, claim in claims.items() if claim and claim.slot == slot]

    def settle(self, slot: int) -> None:
        """Record the failure of the members that a dead slot has left."""
        for index in self.held_by(slot):
            if attempt := self.attempt(index):
                cause = cause_in_log(attempt)
                reason = cause.reason if cause else None
                message = "The process that ran this XP for its job has died."
                record_death(attempt, ExitRecord(State.FAILED, reason or Reason.KILLED, message))
            self.release(index)

    def restart(self) -> None:
        """Undo the claims of the job's last start."""
        listing = self.look()
        for index in listing.taken:
            self.put_back(index, behind=True)
        if listing.has_begun:
            (self.folder / _BEGUN).replace(self.folder / _BEGUN_EARLIER)


def record_death(attempt: Attempt, death: ExitRecord) -> None:
    """Record how a member has died, unless that is known, or a cancellation or hang explains it."""
    with suppress(RecordError, FileNotFoundError):
        if cancellation := attempt.cancellation():
            death = ExitRecord(State.CANCELLED, cancellation.reason)
        elif attempt.has_hung():
            death = ExitRecord(State.FAILED, Reason.HANG)
        attempt.end(death)


def create_packs(spec: JobSpec) -> None:
    """Make the folders of a submission's packs, if it has any, in place of an earlier try's."""
    packing = spec.packing
    if packing.xps_per_job == 1:
        return
    for folder in spec.folder.glob("pack-*"):
        shutil.rmtree(folder)
    records.write(spec.folder / PACKING, packing)
    for number in range(packing.jobs):
        pack = Pack(spec.folder, number)
        pack.folder.mkdir()
        for index in packing.members(number):
            (pack.folder / str(index)).touch()


def _packs_of(attempts: Iterable[Attempt]) -> dict[JobKey, Pack]:
    firsts = {job_key(attempt): attempt for attempt in attempts if is_member(attempt)}
    return {key: Pack.of(attempt) for key, attempt in firsts.items()}


def jobs_of_members(attempts: Sequence[Attempt], jobs: Sequence[Job | None]) -> list[Job | None]:
    """Each attempt's own part in its job, given what the scheduler has just said of those."""
    listings = {key: pack.look() for key, pack in _packs_of(attempts).items()}
    return [
        _job_of_member(attempt, job, listings[job_key(attempt)]) if is_member(attempt) else job
        for attempt, job in zip(attempts, jobs, strict=True)
    ]


def _job_of_member(attempt: Attempt, job: Job | None, listing: Listing) -> Job | None:
    index = attempt.spec.index
    is_running = job is not None and job.state is State.RUNNING
    if index not in listing.members:
        return job if is_running and index in listing.taken else None
    if index in listing.taken:
        return job
    if job and job.is_live:
        return Job(State.PENDING, Reason.WAITING_FOR_TURN, job.job_id) if is_running else job
    with suppress(RecordError):
        if _has_only_missed_its_turn(attempt, job, listing):
            job_id = job.job_id if job else None
            return Job(State.NEW, Reason.TURN_NOT_REACHED, job_id, is_whole_story=True)
    return job


def _has_only_missed_its_turn(attempt: Attempt, job: Job | None, listing: Listing) -> bool:
    """Whether a job has ended before this member began, and another job would do better.

    It wouldn't if this one was cancelled, or failed before it could take any member.
    """
    if attempt.start():
        return False
    is_explained = job and (job.reason or job.state is State.CANCELLED)
    ending = job if is_explained else cause_in_log(attempt)
    if ending and ending.state is State.CANCELLED:
        return False
    return listing.has_ever_begun or (ending is not None and ending.reason is Reason.PREEMPTED)


def withdraw_members(attempts: Sequence[Attempt]) -> list[Attempt]:
    """Take attempts out of their packs. Returns those whose jobs have nothing else to run."""
    packs = _packs_of(attempts)
    for attempt in filter(is_member, attempts):
        packs[job_key(attempt)].withdraw(attempt.spec.index)
    needed = {key for key, pack in packs.items() if pack.look().members}
    return [attempt for attempt in attempts if job_key(attempt) not in needed]
