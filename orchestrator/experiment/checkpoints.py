"""An XP's checkpoints as folders: their order, manifests and retention. Needs no torch."""

import itertools
import os
import re
import shutil
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ..errors import NewerFormat, RecordError
from ..util import records
from .files import CHECKPOINTS

MANIFEST = "checkpoint.json"
STATE = "state.pkl"
FLASHY_CHECKPOINT = "checkpoint.th"
_NAME = re.compile(r"(\d+)-(\d+)-step\d+")
_MIRRORED_NAME = re.compile(r"0+-\d+-step\d+|step\d+-epoch\d+-\w+")
"""A download from a mirror, or a checkpoint as the mirror itself names it."""


@dataclass
class Manifest:
    """What a checkpoint holds. Its format is that of the whole checkpoint."""

    FORMAT = 2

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
    """Return the published checkpoints, newest first: by attempt, and then by serial number."""
    folder = xp_folder / CHECKPOINTS
    matches = filter(None, map(_NAME.fullmatch, records.names_in(folder)))
    ordered = sorted((int(match[1]), int(match[2]), match[0]) for match in matches)
    return [folder / name for _, _, name in reversed(ordered)]


def last_attempt_to_save(xp_folder: Path) -> int:
    """Return the number of the attempt that published the newest checkpoint, or 0."""
    newest_first = list_checkpoints(xp_folder)
    return int(newest_first[0].name.partition("-")[0]) if newest_first else 0


def is_from_mirror(file: Path) -> bool:
    """Whether a checkpoint's file, or what it links to, is in a mirror or came from one."""
    return any(_MIRRORED_NAME.fullmatch(path.parent.name) for path in (file, file.resolve()))


def is_another_users(file: Path) -> bool:
    """Whether someone else has written the file, or has put a link to it here."""
    return any(status.st_uid != os.geteuid() for status in (file.stat(), file.lstat()))


def checkpoints_at(source: Path) -> list[Path]:
    """Return the checkpoints of an XP's folder or its `checkpoints`, or a checkpoint itself."""
    if (source / MANIFEST).exists() or (source / STATE).exists():
        return [source]
    return list_checkpoints(source.parent if source.name == CHECKPOINTS else source)


def read_manifest(checkpoint: Path) -> Manifest:
    """Return a checkpoint's manifest. Raises `RecordError` if that is missing or damaged."""
    manifest = records.read(checkpoint / MANIFEST, Manifest)
    if manifest is None:
        raise RecordError(f"{MANIFEST} is missing")
    return manifest


def fingerprint(path: Path) -> list[int]:
    """Return a file's size and CRC-32."""
    size = checksum = 0
    with open(path, "rb", buffering=0) as file:
        # Clearing a whole block would take longer than reading a small file.
        buffer = memoryview(bytearray(min(1 << 22, os.fstat(file.fileno()).st_size + (1 << 12))))
        while read := file.readinto(buffer):
            size, checksum = size + read, zlib.crc32(buffer[:read], checksum)
    return [size, checksum]


def find_damage(checkpoint: Path, part: int = 0, parts: int = 1) -> str | None:
    """Return what is wrong with a checkpoint, or None. Ranks can each check a part of it."""
    try:
        files = read_manifest(checkpoint).files
    except NewerFormat:
        raise
    except RecordError as error:
        return str(error)
    for name in sorted(files)[part::parts]:
        records.look_again(checkpoint / name)  # A cleared XP may have had a file of this name.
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
    """Return the names of the checkpoints that retention lets go.

    A suspect checkpoint displaces none, and stays only while it is the newest.
    """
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
        is_periodic = policy.save_every and manifest.epoch % policy.save_every == 0
        is_best = manifest.epoch == newest_first[names[0]].best_epoch
        if manifest.ends_epoch and (is_periodic or is_best):
            kept.add(name)
    return [name for name in names if name not in kept]


def prune(xp_folder: Path, policy: Retention, in_use: Collection[str] = ()) -> None:
    """Delete the checkpoints that have expired, but for those whose names are `in_use`."""
    manifests = {}
    for checkpoint in list_checkpoints(xp_folder):
        with suppress(RecordError):
            manifests[checkpoint.name] = read_manifest(checkpoint)
    folder = xp_folder / CHECKPOINTS
    for name in expired(manifests, policy):
        if name not in in_use:  # Renamed first, so that a kill leaves no half of it published.
            shutil.rmtree((folder / name).rename(folder / f".{name}.old"), ignore_errors=True)


def remove_leftovers(xp_folder: Path) -> None:
    """Delete what killed saves, downloads and deletions left behind."""
    for leftover in (xp_folder / CHECKPOINTS).glob(".*"):
        shutil.rmtree(leftover, ignore_errors=True)
