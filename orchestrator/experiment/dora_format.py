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
from .attempt import TRAIN, Attempt, AttemptSpec, Cancellation, ExitRecord, folder_name
from .reasons import Reason
from .state import State

DORA = "dora"
"""The back end of a job that Dora submitted."""
REWRITE_SECONDS = 3
_JOB_ID = re.compile(r"[0-9]+(_[0-9]+)?")


class _Rewrites:
    """Each rank of a job of Dora's writes `.argv.json` anew and in place as it starts, so it is empty for a moment.

    Its time of change doesn't tell: a file system empties the file first, and notes the time once that is done.
    """

    def __init__(self) -> None:
        self.patient_from = 0.0
        """After a wait in vain, files that look old get none for a while, or many empty ones would stall a table."""

    def _may_be_under_way(self, path: Path) -> bool:
        with suppress(OSError):
            stat = path.stat()
            is_fresh = time.time() - stat.st_mtime < REWRITE_SECONDS
            return is_fresh or (stat.st_size == 0 and time.monotonic() > self.patient_from)
        return False

    def read(self, path: Path) -> Any:
        deadline = time.monotonic() + REWRITE_SECONDS
        while True:
            try:
                return records.read_json(path, trust_cache=True)
            except RecordError:
                if time.monotonic() > deadline:
                    self.patient_from = time.monotonic() + 20 * REWRITE_SECONDS
                    raise
                if not self._may_be_under_way(path):
                    return records.read_json(
                        path
                    )  # The rewriting may have ended between the two looks.
                time.sleep(0.02)


_rewrites = _Rewrites()


def read_argv(folder: Path) -> list[str] | None:
    argv = _rewrites.read(path := folder / ".argv.json")
    if argv is not None and not (
        isinstance(argv, list) and all(isinstance(word, str) for word in argv)
    ):
        raise RecordError(f"{path} can't be read: it is not a list of arguments")
    return argv


def delta_of(argv: list[str]) -> list[list[Any]]:
    """A name's parts, as far as the arguments tell without composing them."""
    delta: dict[str, Any] = {}
    for before, word in pairwise(["", *argv]):
        key, equals, text = word.partition("=")
        if before.startswith("-") and "=" not in before and not word.startswith("--"):
            key, equals, text = before, "=", word
        value: Any = text if equals else True
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
        delta[key.lstrip("+-")] = value
    return [[key, value] for key, value in delta.items()]


def read_choices(folder: Path) -> dict[str, Any]:
    """The option of each group, from the one block of Hydra's long record that has them."""
    import yaml

    with suppress(OSError, ValueError, yaml.YAMLError):
        text = (folder / ".hydra" / "hydra.yaml").read_text(encoding="utf-8")
        if block := re.search(r"^    choices:\n((?:      .*\n)+)", text, re.MULTILINE):
            return {
                key: option
                for key, option in dict(yaml.safe_load(block[1])).items()
                if not key.startswith("hydra/")
            }
    return {}


def _texts(path: Path) -> Iterator[str]:
    with open(path, "rb") as file:
        yield from (
            argument for _, argument, _ in pickletools.genops(file) if isinstance(argument, str)
        )


def _job_ids(folder: Path) -> list[str] | None:
    """The job, then those that take over if it fails. Releases of Dora before `job.json` wrote only a pickle."""
    damage = None
    try:
        if (job := records.read_json(folder / "job.json", trust_cache=True)) is not None:
            ids = [job["job_id"], *job["dependent_job_ids"]]
            if all(map(_JOB_ID.fullmatch, ids)):
                return ids
            damage = f"{folder / 'job.json'} can't be read: it names no job"
    except (RecordError, KeyError, TypeError) as error:
        damage = (
            str(error)
            if isinstance(error, RecordError)
            else f"{folder / 'job.json'} is not a job of Dora's"
        )
    try:
        ids = list(dict.fromkeys(filter(_JOB_ID.fullmatch, _texts(folder / "job.pkl"))))
        return ids[:1] if "_" in ids[0] else ids  # The other members of its array are listed too.
    except (FileNotFoundError, NotADirectoryError):
        if damage:
            raise RecordError(damage) from None
        return None
    except (OSError, ValueError, IndexError) as error:
        raise RecordError(f"{folder / 'job.pkl'} can't be read: {error}") from None


@dataclass
class DoraAttempt(Attempt):
    """Dora's last job, as attempt 0. Its folder exists only once orch has something to note there."""

    job_ids: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, xp_folder: Path) -> "DoraAttempt | None":
        if not (ids := _job_ids(xp_folder)):
            return None
        stat = next(
            path.stat() for name in ("job.json", "job.pkl") if (path := xp_folder / name).exists()
        )
        spec = AttemptSpec(
            kind=TRAIN,
            backend=DORA,
            place=DORA,
            token=f"{DORA}-{ids[0]}",
            index=0,
            config="{}",
            overrides=read_argv(xp_folder) or [],
            project="",
            launcher={"host": "", "pid": 0, "started": 0},
            uid=stat.st_uid,
            main=DORA,
            created=stat.st_mtime,
            job_id=ids[0],
        )
        return cls(xp_folder / "attempts" / folder_name(TRAIN, 0), 0, spec, ids)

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

    def _result(self, job_id: str) -> ExitRecord | None:
        path = self.outputs / f"{job_id}_0_result.pkl"
        with suppress(OSError, ValueError):
            ended = path.stat().st_mtime
            if next(_texts(path), None) == "success":
                return ExitRecord(State.COMPLETED, time=ended)
            word, text = islice(_texts(path), 2)
            if word == "error" and job_id == self.job_ids[-1]:
                return ExitRecord(
                    State.FAILED,
                    Reason.EXCEPTION,
                    shorten(text.strip().rpartition("\n")[2], 500),
                    text,
                    0,
                    ended,
                )
        return None

    def _is_of_this_job(self, note: ExitRecord | Cancellation | None) -> bool:
        return (
            note is not None and note.time >= self.spec.created
        )  # Dora may have submitted the XP again since.

    def exit_record(self) -> ExitRecord | None:
        if told := next(filter(None, map(self._result, self.job_ids)), None):
            return told
        return noted if self._is_of_this_job(noted := super().exit_record()) else None

    def cancellation(self) -> Cancellation | None:
        return noted if self._is_of_this_job(noted := super().cancellation()) else None

    def is_cancelled(self) -> bool:
        return self.cancellation() is not None

    def make_folder(self) -> None:
        self.folder.parent.mkdir(exist_ok=True)
        self.folder.mkdir(exist_ok=True)

    def end(self, exit_record: ExitRecord) -> bool:
        self.make_folder()
        records.write(self.folder / "ending.json", exit_record)
        return True

    def request_cancel(self, reason: Reason) -> None:
        self.make_folder()
        super().request_cancel(reason)

    def is_on_record(self) -> bool:
        return (now := DoraAttempt.of(self.xp_folder)) is not None and now.job_ids == self.job_ids
