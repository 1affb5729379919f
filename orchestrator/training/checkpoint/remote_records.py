"""What a mirror holds of an XP besides checkpoints: its steps, its media, and what made it.

They are kept for each lineage, so that a checkpoint never comes back with another training's. A
file that changes gets a new name in the store. The index, written last, says which names hold.
"""

import hashlib
import logging
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...errors import NewerFormat, RecordError
from ...experiment import media, steps
from ...experiment.attempt import Attempt
from ...experiment.files import ATTEMPTS, INPUTS, KEPT, MEDIA, MEDIA_INDEX, STEPS
from ...experiment.journal import Journal
from ...util import records
from .remote import Remote

logger = logging.getLogger(__name__)

FOLDER = "records"
INDEX = "index.json"
MADE_FROM = (INPUTS, KEPT)
RESTORED = "0"
"""The attempt's folder for restored steps and media. A restored checkpoint has this number too."""

_OF_ATTEMPT = re.compile(r"attempts/(\w+-)?[0-9]+/(steps\.jsonl|media\.jsonl|media/\w[\w-]*\.\w+)")
_VERSION = re.compile("[0-9a-f]{12}")


@dataclass
class MirrorIndex:
    """The version of each mirrored file, by its path in the XP's folder."""

    files: dict[str, str]


def _is_mirrored(name: str) -> bool:
    return name in MADE_FROM or bool(_OF_ATTEMPT.fullmatch(name))


def _stored_name(lineage: str, name: str, version: str) -> str:
    return f"{FOLDER}/{lineage}/{version}-{os.path.basename(name)}"


def _remote_versions(remote: Remote, lineage: str) -> dict[str, str]:
    """The index, without any name that orch would not have written and that might lead astray."""
    try:
        index = remote.read_record(f"{FOLDER}/{lineage}/{INDEX}", MirrorIndex)
    except NewerFormat:
        raise
    except RecordError as error:
        logger.warning("In %s, %s.", remote.label, error)
        return {}
    return {
        name: version
        for name, version in (index.files.items() if index else ())
        if _is_mirrored(name) and _VERSION.fullmatch(version)
    }


def _local_names(xp_folder: Path) -> Iterator[str]:
    yield from MADE_FROM
    for attempt in records.names_in(xp_folder / ATTEMPTS):
        folder = f"{ATTEMPTS}/{attempt}"
        yield f"{folder}/{STEPS}"
        yield f"{folder}/{MEDIA_INDEX}"
        for name in records.names_in(xp_folder / folder / MEDIA):
            yield f"{folder}/{MEDIA}/{name}"


def _local_versions(xp_folder: Path) -> dict[str, str]:
    versions = {}
    for name in filter(_is_mirrored, _local_names(xp_folder)):
        with suppress(FileNotFoundError, NotADirectoryError):
            stat = (xp_folder / name).stat()
            identity = f"{name} {stat.st_size} {stat.st_mtime_ns}"
            versions[name] = hashlib.sha256(identity.encode()).hexdigest()[:12]
    return versions


def upload(remote: Remote, xp_folder: Path, lineage: str) -> None:
    """Upload the files that have changed, and delete their old versions."""
    stored, local = _remote_versions(remote, lineage), _local_versions(xp_folder)
    if local == stored:
        return
    for name, version in sorted(local.items() - stored.items()):
        remote.upload(xp_folder / name, _stored_name(lineage, name, version))
    remote.write_record(f"{FOLDER}/{lineage}/{INDEX}", MirrorIndex(local))
    for name, version in stored.items() - local.items():
        remote.delete(_stored_name(lineage, name, version))


def delete_others(remote: Remote, lineage: str) -> None:
    """Delete the records of every other training of the XP."""
    for other in set(remote.names_in(FOLDER)) - {lineage}:
        remote.delete_folder(f"{FOLDER}/{other}", first=INDEX)


def download(remote: Remote, lineage: str, draft: Path) -> None:
    """Fill `draft` as the XP's folder was. The first release's mirrors have nothing for it."""
    for name, version in _remote_versions(remote, lineage).items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            remote.download(_stored_name(lineage, name, version), draft / name)
        except FileNotFoundError:
            logger.warning("%s lacks %s, so the XP goes on without that.", remote.label, name)
            (draft / name).unlink(missing_ok=True)


def _join_steps(draft: Path, folder: Path, last_step: int) -> None:
    """Write the steps of all the draft's attempts into one attempt's `folder`."""
    writer = Journal(folder / STEPS, first_step=-1)
    for rows in steps.inherited(draft, math.inf, last_step):
        for row in rows:
            writer.add(row)
        writer.flush()
    writer.close()


def _join_media(draft: Path, folder: Path, last_step: int) -> None:
    """Write the media of all the draft's attempts into one attempt's `folder`."""
    writer = media.MediaWriter(folder)
    for item in media.list_media(draft):
        if item.step is None or item.step <= last_step:
            content = item.path.read_bytes()
            writer.write(item.kind, item.stage, item.key, content, item.epoch, item.step, item.time)
    writer.close()


def _set_aside_earlier(attempt: Attempt) -> None:
    """Hide what earlier attempts recorded. It is in the download, or led to no checkpoint."""
    for number in range(attempt.number):
        for name in (STEPS, MEDIA_INDEX):
            with suppress(FileNotFoundError):
                path = attempt.folder.with_name(str(number)) / name
                path.replace(f"{path}.superseded")


def install(draft: Path, attempt: Attempt, last_step: int) -> None:
    """Put what was downloaded into the XP's folder, as far as it leads up to `last_step`."""
    if (draft / ATTEMPTS).is_dir():
        _set_aside_earlier(attempt)
        folder = attempt.xp_folder / ATTEMPTS / RESTORED
        folder.mkdir(exist_ok=True)
        shutil.rmtree(folder / MEDIA, ignore_errors=True)
        _join_steps(draft, folder, last_step)
        _join_media(draft, folder, last_step)
    for name in MADE_FROM:
        if (draft / name).exists():
            (draft / name).replace(attempt.xp_folder / name)
