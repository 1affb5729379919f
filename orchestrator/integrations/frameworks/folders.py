"""Where trainings keep their checkpoints: orch's in the XP's folder, and the framework's own."""

import hashlib
import logging
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import RecordError, UsageError
from ...experiment.attempt import Attempt
from ...experiment.checkpoints import checkpoint_name, list_checkpoints
from ...experiment.files import CHECKPOINTS, RESUME
from ...util import records
from ...worker.fence import require_claim

logger = logging.getLogger(__name__)

_LEDGER = "trainings.json"
_SAVED = "training.json"
_OWNER = ".orch-xp"


@dataclass
class ResumePoint:
    """What orch itself notes in a checkpoint."""

    label: str
    """A digest of the training's output folder, and of a command's arguments."""
    step: int
    ranks: int
    is_finished: bool
    metric_log: dict[str, Any]


@dataclass
class BegunTrainings:
    """The trainings that an attempt has begun. A command may run each in another process."""

    taken: list[str] = field(default_factory=list)
    """The names of their folders."""
    metric_log: dict[str, Any] = field(default_factory=dict)
    """As the last one to finish has left it."""

    @classmethod
    def read(cls, attempt: Attempt) -> "BegunTrainings":
        return records.read(attempt.folder / _LEDGER, cls) or cls()

    def write(self, attempt: Attempt) -> None:
        records.write(attempt.folder / _LEDGER, self)


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=4).hexdigest()


def _number(name: str) -> int:
    return int(name.partition("-")[0])


def _training_folders(attempt: Attempt) -> list[Path]:
    """The folder of each training that any attempt has begun, in their order."""
    root = attempt.xp_folder / RESUME
    names = [name for name in records.names_in(root) if name.partition("-")[0].isdecimal()]
    return [root / name for name in sorted(names, key=_number)]


def _newest(folder: Path) -> tuple[Path, ResumePoint] | None:
    for checkpoint in list_checkpoints(folder)[:1]:
        saved = records.read(checkpoint / _SAVED, ResumePoint)
        if saved is None:
            raise RecordError(f"{checkpoint} lacks {_SAVED}. Delete it to train from the start.")
        return checkpoint, saved
    return None


def take_folder(
    attempt: Attempt, kind: str, label: str
) -> tuple[Path, tuple[Path, ResumePoint] | None]:
    """Return the folder of the training that begins now, and the checkpoint to resume, if any.

    A script may skip trainings that it finds done, so the label counts before the order. It may
    also name its output by the time, so a training that was under way resumes under any label.
    """
    ledger = BegunTrainings.read(attempt)
    folders = _training_folders(attempt)
    free = {
        folder: _newest(folder)
        for folder in folders
        if folder.name.endswith(kind) and folder.name not in ledger.taken
    }
    labelled = [folder for folder, newest in free.items() if newest and newest[1].label == label]
    number = _number(folders[-1].name) + 1 if folders else 1
    folder = [*labelled, *free, attempt.xp_folder / RESUME / f"{number}-{kind}"][0]
    require_claim(attempt)
    (folder / CHECKPOINTS).mkdir(parents=True, exist_ok=True)
    for draft in folder.glob("draft-*"):
        shutil.rmtree(draft, ignore_errors=True)
    ledger.taken.append(folder.name)
    ledger.write(attempt)
    newest = free.get(folder)
    is_anothers_result = newest and newest[1].is_finished and not labelled
    return folder, None if is_anothers_result else newest


def is_catching_up(attempt: Attempt, ledger: BegunTrainings) -> bool:
    """Whether an earlier attempt got further, and so has recorded what the code does now."""
    reached = max(map(_number, ledger.taken), default=0)
    later = [folder for folder in _training_folders(attempt) if _number(folder.name) > reached]
    return any(map(list_checkpoints, later))


def publish(attempt: Attempt, draft: Path, serial: int, saved: ResumePoint) -> None:
    """Make a draft its training's checkpoint, once it is on the disk, and delete the older ones."""
    records.write(draft / _SAVED, saved)
    for path in filter(Path.is_file, draft.rglob("*")):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
    older = list_checkpoints(draft.parent)
    require_claim(attempt)
    draft.rename(draft.parent / CHECKPOINTS / checkpoint_name(attempt.number, serial, saved.step))
    for checkpoint in older:
        shutil.rmtree(checkpoint, ignore_errors=True)


def own_folder(attempt: Attempt, folder: str, resumed: object = None) -> str:
    """Return where the framework may put this XP's checkpoints, given the user's `folder`.

    XPs that shared one would load each other's best or last weights. So the first XP keeps it, and
    each other one gets a subfolder.

    Args:
        attempt: The running attempt.
        folder: The folder that the user's code has named.
        resumed: The checkpoint that this code resumes from, or True for the last one in `folder`.

    Raises:
        UsageError: If that checkpoint is another XP's.
    """
    path, sig = Path(folder), attempt.xp_folder.name
    if "://" in folder or path.resolve().is_relative_to(attempt.xp_folder.resolve()):
        return folder
    path.mkdir(parents=True, exist_ok=True)
    if not records.exists(path / _OWNER):
        records.create_text(path / _OWNER, sig)
    owner = records.read_bytes(path / _OWNER).decode(errors="replace").strip()
    if owner == sig:
        return folder
    is_path = isinstance(resumed, str | os.PathLike)
    if resumed is True or (is_path and Path(str(resumed)).parent.resolve() == path.resolve()):
        raise UsageError(
            f"XP {sig} would resume from a checkpoint in {folder}, where XP {owner} saves its own. "
            "Give each XP an output folder of its own, such as {folder} in a command."
        )
    logger.info("XP %s saves in %s, so this one's checkpoints go to %s.", owner, folder, path / sig)
    return own_folder(attempt, str(path / sig))
