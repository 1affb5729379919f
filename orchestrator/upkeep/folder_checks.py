"""Whether the XP folder can hold records, and whether those in it can be read."""

import os
import shutil
import tempfile
from pathlib import Path

import psutil

from ..project.project import Project
from ..text import count, some
from ..util import records
from ..util.findings import Section
from .disk import size_text
from .survey import take_survey

LOW_BYTES = 5 << 30
FULL_BYTES = 50 << 20
MOVE = "Set ORCH_DIR, or the cluster profile's dir, to"

_LOCAL_TYPES = {"tmpfs", "ramfs", "overlay", "ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs"}
_LOCAL_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")


def _check_writing(section: Section, folder: Path, nearest: Path) -> None:
    try:
        trial = Path(tempfile.mkdtemp(prefix=".orch-doctor-", dir=nearest))
    except OSError as error:
        section.problem(
            "writable",
            f"{nearest} can't be written: {error.strerror}.",
            f"{MOVE} a writable folder.",
        )
        return
    try:
        try:
            records.write_text(trial / "record", "orch")
        except OSError as error:
            section.problem(
                "writable",
                f"A file in {nearest} can't be written: {error.strerror}.",
                "Make room there.",
            )
            return
        section.ok("writable", str(folder) if folder == nearest else f"{folder} can be made")
        try:
            os.link(trial / "record", trial / "link")
            section.ok("hard links", "they work")
        except OSError as error:
            message = f"A hard link can't be made in {nearest}: {error.strerror}. Launchers claim XPs with them."
            section.problem("hard links", message, f"{MOVE} a file system that has them.")
    finally:
        shutil.rmtree(trial, ignore_errors=True)


def _check_space(section: Section, nearest: Path) -> None:
    found = os.statvfs(nearest)
    free, advice = (
        found.f_bavail * found.f_frsize,
        f"`orch gc` lists what can go. Or: {MOVE} a larger disk.",
    )
    if found.f_files and not found.f_favail:
        section.problem("free space", "The file system has no inodes left.", advice)
    elif free < LOW_BYTES:
        (section.problem if free < FULL_BYTES else section.warning)(
            "free space", f"Only {size_text(free)}.", advice
        )
    else:
        section.ok("free space", size_text(free))


def _check_sharing(section: Section, folder: Path) -> None:
    mounts = [
        mount
        for mount in psutil.disk_partitions(all=True)
        if folder.is_relative_to(mount.mountpoint)
    ]
    kind = (
        max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype
        if mounts
        else "unknown"
    )
    temporary = next((name for name in _LOCAL_FOLDERS if folder.is_relative_to(name)), None)
    if temporary or kind in _LOCAL_TYPES:  # Not a problem yet: this machine may export it.
        where = f"under {temporary}" if temporary else f"on a disk of this machine ({kind})"
        section.warning(
            "shared",
            f"The folder is {where}, which other nodes usually don't see.",
            f"{MOVE} a shared file system.\n`orch doctor --job` shows what the nodes see.",
        )
    else:
        section.ok("shared", f"the file system is {kind}")


def _check_records(section: Section, project: Project) -> None:
    survey = take_survey(project)
    if damaged := list(survey.damaged.values()):
        section.warning(
            "records",
            "\n".join(damaged[:10])
            + (f"\n... and {len(damaged) - 10:,} more" if damaged[10:] else ""),
            f"Restore the files, or start afresh with --clear: {some(survey.damaged)}. Other XPs are not affected.",
        )
    if survey.unread_grids:
        section.warning(
            "records",
            "\n".join(survey.unread_grids),
            "Run each of these grids again, which rewrites it.",
        )
    if not (damaged or survey.unread_grids):
        section.ok(
            "records",
            f"{count(len(survey.sigs), 'XP')} and {count(len(survey.members), 'grid')}, all readable",
        )


def check_folder(section: Section, project: Project, on_a_cluster: bool) -> None:
    """A folder that doesn't exist yet is judged by the nearest one above it, and is not made."""
    folder = project.store.folder
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    _check_writing(section, folder, nearest)
    with section.checking("free space", "Check that the file system is mounted and answers."):
        _check_space(section, nearest)
    if on_a_cluster:
        with section.checking("shared", "`orch doctor --job` shows what the nodes see."):
            _check_sharing(section, folder)
    with section.checking("records", f"Check the permissions in {folder}."):
        _check_records(section, project)
