"""An XP's checkpoints as folders: their order, their manifests, and which ones to keep. Needs no torch."""

import itertools
import os
import re
import shutil
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ..errors import NewerFormat, RecordError
from ..util import records

MANIFEST = "checkpoint.json"
STATE = "state.pkl"
FLASHY_CHECKPOINT = "checkpoint.th"
_NAME = re.compile(r"(\d+)-(\d+)-step\d+")
_MIRRORED_NAME = re.compile(r"0+-\d+-step\d+|step\d+-epoch\d+-\w+")
"""A download from a mirror, or a checkpoint as the mirror itself names it."""


@dataclass
class Manifest:
    FORMAT = 2
    """That of the whole checkpoint."""

    step: int
    epoch: int
    """How many epochs are complete."""
    ends_epoch: bool
    best_epoch: int | None
    suspect: bool
    """Taken while the loss was not finite."""
    ranks: int
    solver: str
    lineage: str
    """Shared by the checkpoints that descend from one start of training."""
    files: dict[str, list[int]]
    """The size and CRC-32 of each file."""


def checkpoint_name(attempt: int, serial: int, step: int) -> str:
    return f"{attempt:03d}-{serial:05d}-step{step}"


def list_checkpoints(xp_folder: Path) -> list[Path]:
    """The published checkpoints, newest first. A later attempt's are newer than any of an earlier one."""
    folder = xp_folder / "checkpoints"
    found = [
        (int(m[1]), int(m[2]), name)
        for name in records.names_in(folder)
        if (m := _NAME.fullmatch(name))
    ]
    return [folder / name for _, _, name in sorted(found, reverse=True)]


def last_attempt_to_save(xp_folder: Path) -> int:
    """The number of the training attempt that published the newest checkpoint. 0 if none of them has."""
    newest_first = list_checkpoints(xp_folder)
    return int(newest_first[0].name.partition("-")[0]) if newest_first else 0


def is_from_mirror(file: Path) -> bool:
    """Whether a checkpoint's file is in a mirror or was downloaded from one, by whatever link it is reached."""
    return any(_MIRRORED_NAME.fullmatch(path.parent.name) for path in (file, file.resolve()))


def is_another_users(file: Path) -> bool:
    """Whether someone else has written the file, or has put a link to it here."""
    return any(found.st_uid != os.geteuid() for found in (file.stat(), file.lstat()))


def checkpoints_at(source: Path) -> list[Path]:
    """Those of an XP's folder or of its `checkpoints`, newest first. For a checkpoint, itself."""
    if (source / MANIFEST).exists() or (source / STATE).exists():
        return [source]
    return list_checkpoints(source.parent if source.name == "checkpoints" else source)


def read_manifest(checkpoint: Path) -> Manifest:
    manifest = records.read(checkpoint / MANIFEST, Manifest)
    if manifest is None:
        raise RecordError(f"{MANIFEST} is missing")
    return manifest


def fingerprint(path: Path) -> list[int]:
    size, checksum, buffer = 0, 0, memoryview(bytearray(1 << 22))
    with open(path, "rb", buffering=0) as file:
        while read := file.readinto(buffer):
            size, checksum = size + read, zlib.crc32(buffer[:read], checksum)
    return [size, checksum]


def find_damage(checkpoint: Path, part: int = 0, parts: int = 1) -> str | None:
    """What is wrong with a checkpoint, or None. Ranks can share the reading by each taking a part."""
    try:
        files = read_manifest(checkpoint).files
    except NewerFormat:
        raise
    except RecordError as error:
        return str(error)
    for name in sorted(files)[part::parts]:
        records.look_again(
            checkpoint / name
        )  # A cleared XP's checkpoint may have had this name, and other sizes.
        try:
            size, checksum = fingerprint(checkpoint / name)
        except FileNotFoundError:
            return f"{name} is missing"
        if size != files[name][0]:
            return f"{name} has {size:,} bytes, not {files[name][0]:,}"
        if checksum != files[name][1]:
            return f"{name} doesn't match its checksum"
    return None


class Retention(Protocol):
    """The keys of the config's `checkpoint` section that say which checkpoints are kept."""

    keep_last: int
    save_every: int | None


def expired(newest_first: Mapping[str, Manifest], policy: Retention) -> list[str]:
    """The names that retention lets go. A suspect checkpoint displaces none, and stays only while newest."""
    names = list(newest_first)
    outdated = {  # Taken between an epoch's stages, which have gone on since.
        name
        for newer, name in itertools.pairwise(names)
        if not newest_first[name].ends_epoch and newest_first[name].step == newest_first[newer].step
    }
    sound = [name for name in names if not (newest_first[name].suspect or name in outdated)]
    kept = {*names[:1], *sound[: policy.keep_last]}
    for name in sound:
        manifest = newest_first[name]
        is_periodic = bool(policy.save_every) and manifest.epoch % (policy.save_every or 1) == 0
        if manifest.ends_epoch and (
            is_periodic or manifest.epoch == newest_first[names[0]].best_epoch
        ):
            kept.add(name)
    return [name for name in names if name not in kept]


def prune(xp_folder: Path, policy: Retention, in_use: Collection[str] = ()) -> None:
    manifests = {}
    for checkpoint in list_checkpoints(xp_folder):
        try:
            manifests[checkpoint.name] = read_manifest(checkpoint)
        except RecordError:
            continue
    for name in expired(manifests, policy):
        if (
            name not in in_use
        ):  # Renamed first, so that a kill leaves no half of a published checkpoint.
            folder = xp_folder / "checkpoints"
            shutil.rmtree((folder / name).rename(folder / f".{name}.old"), ignore_errors=True)


def remove_leftovers(xp_folder: Path) -> None:
    """Delete what killed saves, downloads and deletions left behind."""
    for leftover in (xp_folder / "checkpoints").glob(".*"):
        shutil.rmtree(leftover, ignore_errors=True)
