"""What Dora left in an XP's folder, read as orch's own records are. No pickle is ever loaded."""

import json
import os
import pickletools
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from ..errors import RecordError
from ..text import shorten
from ..util import records
from . import files
from .attempt import TRAIN, Attempt, AttemptSpec, Cancellation, ExitRecord, folder_name
from .reasons import Reason
from .state import State

DORA = "dora"
"""The back end of a job that Dora submitted."""
REWRITE_SECONDS = 3
CLONING_SECONDS = 3600
"""How long before it has submitted a job Dora may have linked the XP to a clone of the code."""
_JOB_ID = re.compile(r"[0-9]+(_[0-9]+)?")
_CONSTANTS = {"true": True, "false": False, "null": None}


class _ArgvReader:
    """Reads `.argv.json`, waiting while it is empty.

    Each rank of a job of Dora's writes the file anew and in place as it starts. Its time of change
    doesn't tell: a file system empties the file first, and notes the time once that is done.
    """

    def __init__(self) -> None:
        self.patient_from = 0.0
        """After a wait in vain, old files get none until then, or many would stall a table."""

    def _is_being_rewritten(self, path: Path) -> bool:
        with suppress(OSError):
            stat = path.stat()
            is_fresh = time.time() - stat.st_mtime < REWRITE_SECONDS
            return is_fresh or (stat.st_size == 0 and time.monotonic() > self.patient_from)
        return False

    def read(self, xp_folder: Path) -> Any:
        deadline = time.monotonic() + REWRITE_SECONDS
        while True:
            try:
                return files.read_json(xp_folder, files.ARGV)
            except RecordError:
                if time.monotonic() > deadline:
                    self.patient_from = time.monotonic() + 20 * REWRITE_SECONDS
                    raise
                if not self._is_being_rewritten(xp_folder / files.ARGV):
                    return files.read_json(xp_folder, files.ARGV)  # That may have just ended.
                time.sleep(0.02)


_argv_reader = _ArgvReader()


def read_argv(xp_folder: Path) -> list[str] | None:
    """Return the arguments that an XP was started with, or None if they are not stored."""
    argv = _argv_reader.read(xp_folder)
    if argv is None or (isinstance(argv, list) and all(isinstance(word, str) for word in argv)):
        return argv
    raise RecordError(f"{xp_folder / files.ARGV} can't be read: it is not a list of arguments")


def write_argv(xp_folder: Path, argv: list[str]) -> bool:
    """Store an XP's arguments where Dora looks for them. False if some are there already."""
    return records.create_text(xp_folder / files.ARGV, json.dumps(argv))


def _value_of(text: str) -> Any:
    """Return what an argument's text stands for, as Hydra, JSON or Python would write it."""
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    for parse in (json.loads, int, float):
        with suppress(ValueError, RecursionError):
            return parse(text)
    if re.fullmatch(r"'[^']*'", text):
        return text[1:-1]
    if re.fullmatch(r"\[[^][{}]+\]", text):
        return [_value_of(item.strip()) for item in text[1:-1].split(",")]
    return text


def delta_of(argv: list[str]) -> list[list[Any]]:
    """Return the keys and values that arguments set, as far as that shows without composing."""
    delta: dict[str, Any] = {}
    for before, word in pairwise(["", *argv]):
        key, equals, text = word.partition("=")
        if before.startswith("-") and "=" not in before and not word.startswith("--"):
            key, equals, text = before, "=", word
        delta[key.lstrip("+-")] = _value_of(text) if equals else True
    return [[key, value] for key, value in delta.items()]


def read_choices(xp_folder: Path) -> dict[str, Any]:
    """Return the option of each config group, from Hydra's record of Dora's run."""
    import yaml

    from .config import from_yaml

    with suppress(OSError, ValueError, LookupError, TypeError, yaml.YAMLError):
        record = from_yaml((xp_folder / files.DORA_HYDRA).read_text(encoding="utf-8"))
        choices = dict(record["hydra"]["runtime"]["choices"])
        return {key: option for key, option in choices.items() if not key.startswith("hydra/")}
    return {}


def _strings_in_pickle(path: Path) -> Iterator[str]:
    with open(path, "rb") as file:
        for _, argument, _ in pickletools.genops(file):
            if isinstance(argument, str):
                yield argument


def _job_ids_in_json(xp_folder: Path) -> list[str] | None:
    job = files.read_json(xp_folder, files.DORA_JOB)
    if job is None:
        return None
    try:
        job_ids = [job["job_id"], *job["dependent_job_ids"]]
        if all(map(_JOB_ID.fullmatch, job_ids)):
            return job_ids
    except (KeyError, TypeError):
        raise RecordError(f"{xp_folder / files.DORA_JOB} is not a job of Dora's") from None
    raise RecordError(f"{xp_folder / files.DORA_JOB} can't be read: it names no job")


def _job_ids_in_pickle(xp_folder: Path) -> list[str] | None:
    path = xp_folder / files.DORA_JOB_PICKLE
    try:
        job_ids = list(dict.fromkeys(filter(_JOB_ID.fullmatch, _strings_in_pickle(path))))
        return job_ids[:1] if "_" in job_ids[0] else job_ids  # The rest of its array is listed too.
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, IndexError) as error:
        raise RecordError(f"{path} can't be read: {error}") from None


def _job_ids(xp_folder: Path) -> list[str] | None:
    """Return Dora's job, then those that take over if it fails. Old releases have no JSON."""
    try:
        job_ids = _job_ids_in_json(xp_folder)
    except RecordError:
        job_ids = _job_ids_in_pickle(xp_folder)
        if job_ids is None:
            raise
    return job_ids or _job_ids_in_pickle(xp_folder)


@dataclass
class _NotedJob:
    """Which of Dora's jobs the records in attempt 0's folder are about."""

    job_id: str
    commit: str | None = None


@dataclass
class DoraAttempt(Attempt):
    """Dora's last job, as attempt 0. Its folder exists only once orch has noted something there."""

    job_ids: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, xp_folder: Path) -> "DoraAttempt | None":
        """Return the attempt, or None if Dora has submitted no job for the XP."""
        job_ids = _job_ids(xp_folder)
        if not job_ids:
            return None
        paths = (xp_folder / files.DORA_JOB, xp_folder / files.DORA_JOB_PICKLE)
        stat = next(path.stat() for path in paths if path.exists())
        spec = AttemptSpec(
            kind=TRAIN,
            backend=DORA,
            place=DORA,
            token=f"{DORA}-{job_ids[0]}",
            index=0,
            config="{}",
            overrides=read_argv(xp_folder) or [],
            project="",
            launcher={"host": "", "pid": 0, "started": 0},
            uid=stat.st_uid,
            main=DORA,
            created=stat.st_mtime,
            job_id=job_ids[0],
        )
        return cls(xp_folder / files.ATTEMPTS / folder_name(TRAIN, 0), 0, spec, job_ids)

    @property
    def outputs(self) -> Path:
        """Where submitit writes. Dora's link is absolute, and the XPs may have been moved since."""
        with suppress(OSError):
            target = Path(os.readlink(self.xp_folder / "latest"))
            if target.name != "submitit":
                return self.xp_folder.parent.parent / target.parent.name / target.name
        return self.xp_folder / "submitit"

    def log(self, rank: int = 0) -> Path:
        logs = [self.outputs / f"{job_id}_{rank}_log.out" for job_id in self.job_ids]
        return next((log for log in reversed(logs[1:]) if log.exists()), logs[0])

    def _submitit_result(self, job_id: str) -> ExitRecord | None:
        path = self.outputs / f"{job_id}_0_result.pkl"
        with suppress(OSError, ValueError):
            ended = path.stat().st_mtime
            if next(_strings_in_pickle(path), None) == "success":
                return ExitRecord(State.COMPLETED, time=ended)
            outcome, traceback = islice(_strings_in_pickle(path), 2)
            if outcome == "error" and job_id == self.job_ids[-1]:
                message = shorten(traceback.strip().rpartition("\n")[2], 500)
                return ExitRecord(State.FAILED, Reason.EXCEPTION, message, traceback, 0, ended)
        return None

    def _noted_job(self) -> _NotedJob | None:
        with suppress(RecordError):
            return files.read(self.folder, files.NOTED_JOB, _NotedJob)
        return None

    def _is_of_this_job(self, note: ExitRecord | Cancellation | None) -> bool:
        """Whether orch's note still holds. Dora may have submitted the XP again since."""
        if note is None:
            return False
        if noted := self._noted_job():
            return noted.job_id == self.job_ids[0]
        return note.time >= self.spec.created  # An earlier release noted no job.

    def commit(self) -> str | None:
        """Return the commit that the job ran, if Dora's `git_save` made a clone of it."""
        noted = self._noted_job()
        if noted and noted.job_id == self.job_ids[0]:
            return noted.commit  # A later attempt has taken the link for its own code.
        with suppress(OSError):
            link = self.xp_folder / "code"
            clone = Path(os.readlink(link))
            # A later job without `git_save` leaves the link as it is.
            is_this_jobs = link.lstat().st_mtime > self.spec.created - CLONING_SECONDS
            return clone.name if is_this_jobs and clone.parent.name == "codes" else None
        return None

    def exit_record(self) -> ExitRecord | None:
        for job_id in self.job_ids:
            if result := self._submitit_result(job_id):
                cancellation = self.cancellation() if result.state is State.FAILED else None
                if cancellation:  # To submitit, the signal is an error.
                    return ExitRecord(State.CANCELLED, cancellation.reason, time=result.time)
                return result
        note = super().exit_record()
        return note if self._is_of_this_job(note) else None

    def peek_exit_record(self) -> ExitRecord | None:
        return self.exit_record()

    def cancellation(self) -> Cancellation | None:
        note = super().cancellation()
        return note if self._is_of_this_job(note) else None

    def is_cancelled(self) -> bool:
        return self.cancellation() is not None

    def make_folder(self) -> None:
        """Make the folder for orch's notes on this job, without those on an earlier one."""
        self.folder.parent.mkdir(exist_ok=True)
        self.folder.mkdir(exist_ok=True)
        noted = _NotedJob(self.job_ids[0], self.commit())
        if noted == self._noted_job():
            return
        for name, read in (
            (files.EXIT_RECORD, super().exit_record),
            (files.CANCELLATION, super().cancellation),
        ):
            with suppress(RecordError):
                note = read()
                if note and not self._is_of_this_job(note):
                    (self.folder / name).unlink(missing_ok=True)
        records.write(self.folder / files.NOTED_JOB, noted)

    def end(self, exit_record: ExitRecord) -> bool:
        self.make_folder()
        records.write(self.folder / files.EXIT_RECORD, exit_record)
        return True

    def request_cancel(self, reason: Reason) -> None:
        self.make_folder()
        super().request_cancel(reason)

    def is_on_record(self) -> bool:
        current = DoraAttempt.of(self.xp_folder)
        return current is not None and current.job_ids == self.job_ids
