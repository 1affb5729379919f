"""The files that the dashboard may show: those inside an XP's folder, and none through a link."""

import os
import re
from contextlib import suppress
from pathlib import Path

from ..errors import RecordError, UsageError
from ..experiment.files import ANNOTATIONS, ATTEMPTS, DORA_CONFIG
from ..experiment.xp import XP
from ..text import printable, without_colours
from ..util import records

_HYDRA_FOLDER = os.path.dirname(DORA_CONFIG)
_RECORD_NAME = re.compile(rf".*\.(jsonl?|yaml)|{ATTEMPTS}|{ANNOTATIONS}|{re.escape(_HYDRA_FOLDER)}")


def _refuse_if_outside(path: Path, folder: Path) -> None:
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
        raise UsageError(
            f"{path} leads out of {folder}, so the dashboard doesn't show it. "
            "Put the file itself there."
        )


def file_inside(path: Path, folder: Path) -> Path:
    """Return the real path of a file, which may not exist. Refuse one outside, or a pipe."""
    _refuse_if_outside(path, folder)
    real = Path(os.path.realpath(path))
    if real.exists() and not real.is_file():
        raise UsageError(f"{path} is not a regular file, so the dashboard doesn't show it.")
    return real


def _linked_records(folder: Path) -> list[Path]:
    with suppress(OSError), os.scandir(folder) as entries:
        links = [entry for entry in entries if entry.is_symlink()]
        return [Path(link.path) for link in links if _RECORD_NAME.fullmatch(link.name)]
    return []


def check_records(xp: XP, deep: bool = True) -> None:
    """Refuse an XP whose records lead out of its folder, since their readers follow links.

    Args:
        xp: The XP.
        deep: Whether to check its attempts and annotations too.
    """
    paths = _linked_records(xp.folder) + _linked_records(xp.folder / _HYDRA_FOLDER)
    if deep:
        paths += _linked_records(xp.folder / ANNOTATIONS)
        for name in records.names_in(xp.folder / ATTEMPTS):
            folder = xp.folder / ATTEMPTS / name
            paths += [folder, *_linked_records(folder)]
    for path in paths:
        _refuse_if_outside(path, xp.folder)
    with suppress(RecordError):
        file_inside(xp.config_path, xp.folder)


def as_text(data: bytes) -> str:
    """Decode a user's file, without colours and with other control characters spelled out."""
    return printable(without_colours(data.decode(errors="backslashreplace")), keep="\n\t\r")


def read_head(path: Path, most_bytes: int) -> str:
    """Return the start of a file as text, with a last line that says so if there is more."""
    with open(path, "rb") as file:
        data = file.read(most_bytes + 1)
    text = as_text(data[:most_bytes])
    if len(data) > most_bytes:
        text += f"\n[Cut after {most_bytes:,} bytes. The rest is in {path}]"
    return text
