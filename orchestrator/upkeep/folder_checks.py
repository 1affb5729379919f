"""The checks of `orch doctor` on the XP folder: that it can hold records, and that they read."""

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


def check_folder(section: Section, project: Project, must_be_shared: bool) -> None:
    """Check the XP folder. One that doesn't exist yet is judged by the nearest above it."""
    folder = project.store.folder
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    _check_writing(section, folder, nearest)
    with section.checking("free space", "Check that the file system is mounted and answers."):
        _check_space(section, nearest)
    if must_be_shared:
        with section.checking("shared", "`orch doctor --job` shows what the nodes see."):
            _check_sharing(section, folder)
    with section.checking("records", f"Check the permissions in {folder}."):
        _check_records(section, project)


def _check_writing(section: Section, folder: Path, nearest: Path) -> None:
    try:
        trial = Path(tempfile.mkdtemp(prefix=".orch-doctor-", dir=nearest))
    except OSError as error:
        message = f"{nearest} can't be written: {error.strerror}."
        section.problem("writable", message, f"{MOVE} a writable folder.")
        return
    try:
        records.write_text(trial / "record", "orch")
    except OSError as error:
        message = f"A file in {nearest} can't be written: {error.strerror}."
        section.problem("writable", message, "Make room there.")
    else:
        section.ok("writable", str(folder) if folder == nearest else f"{folder} can be made")
        _check_hard_link(section, trial / "record", nearest)
    finally:
        shutil.rmtree(trial, ignore_errors=True)


def _check_hard_link(section: Section, file: Path, folder: Path) -> None:
    try:
        os.link(file, file.with_name("link"))
        section.ok("hard links", "they work")
    except OSError as error:
        section.problem(
            "hard links",
            f"A hard link can't be made in {folder}: {error.strerror}. "
            "Launchers claim XPs with them.",
            f"{MOVE} a file system that has them.",
        )


def _check_space(section: Section, folder: Path) -> None:
    usage = os.statvfs(folder)
    free_bytes = usage.f_bavail * usage.f_frsize
    advice = f"`orch gc` lists what can go. Or: {MOVE} a larger disk."
    if usage.f_files and not usage.f_favail:
        section.problem("free space", "The file system has no inodes left.", advice)
    elif free_bytes < FULL_BYTES:
        section.problem("free space", f"Only {size_text(free_bytes)}.", advice)
    elif free_bytes < LOW_BYTES:
        section.warning("free space", f"Only {size_text(free_bytes)}.", advice)
    else:
        section.ok("free space", size_text(free_bytes))


def _file_system_type(folder: Path) -> str:
    # Of several mounts at one place, the last hides the others.
    types = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    mount_points = [point for point in types if folder.is_relative_to(point)]
    return types[max(mount_points, key=len)] if mount_points else "unknown"


def _check_sharing(section: Section, folder: Path) -> None:
    """Warn of a folder on this machine's own disk. It is no problem yet: that may be exported."""
    file_system = _file_system_type(folder)
    if temporary := next(filter(folder.is_relative_to, _LOCAL_FOLDERS), None):
        where = f"under {temporary}"
    elif file_system in _LOCAL_TYPES:
        where = f"on a disk of this machine ({file_system})"
    else:
        section.ok("shared", f"the file system is {file_system}")
        return
    section.warning(
        "shared",
        f"The folder is {where}, which other nodes usually don't see.",
        f"{MOVE} a shared file system.\n`orch doctor --job` shows what the nodes see.",
    )


def _check_records(section: Section, project: Project) -> None:
    survey = take_survey(project)
    if survey.damaged:
        causes = list(survey.damaged.values())
        if len(causes) > 10:
            causes[10:] = [f"... and {len(causes) - 10:,} more"]
        advice = (
            f"Restore the files, or start afresh with --clear: {some(survey.damaged)}. "
            "Other XPs are not affected."
        )
        section.warning("records", "\n".join(causes), advice)
    if survey.unread_grids:
        advice = "Run each of these grids again, which rewrites it."
        section.warning("records", "\n".join(survey.unread_grids), advice)
    if not survey.damaged and not survey.unread_grids:
        xps, grids = count(len(survey.sigs), "XP"), count(len(survey.members), "grid")
        section.ok("records", f"{xps} and {grids}, all readable")
