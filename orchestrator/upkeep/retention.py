"""What `orch gc` keeps of an XP: anything that counts as a result, and which checkpoints."""

import re
from pathlib import Path

from ..errors import NewerFormat, RecordError
from ..experiment import checkpoints, files
from ..experiment.attempt import Attempt
from ..experiment.checkpoints import Manifest
from ..experiment.config import from_yaml
from ..experiment.state import State
from ..experiment.xp import XP
from . import disk
from .survey import resolve_setting

_DRAFT = re.compile(r"\..+\.tmp")


def has_results(xp: XP, attempts: list[Attempt]) -> bool:
    """Whether an attempt has completed, or has left more than logs, such as a file of its own."""
    exit_records = filter(None, (attempt.exit_record() for attempt in attempts))
    if any(exit_record.state == State.COMPLETED for exit_record in exit_records):
        return True
    paths = [path for path in xp.folder.iterdir() if path.name not in files.BOOKKEEPING]
    paths += [attempt.folder / name for attempt in attempts for name in files.ATTEMPT_RESULTS]
    return any(map(_holds_data, paths))


def _holds_data(path: Path) -> bool:
    """Whether there is any data in a file or folder. What can't be looked at may have some."""
    try:
        if path.is_dir() and not path.is_symlink():
            return any(map(_holds_data, path.iterdir()))
        return path.lstat().st_size > 0 and not _DRAFT.fullmatch(path.name)
    except FileNotFoundError:
        return False
    except OSError:
        return True


def old_checkpoints(xp: XP, attempts: list[Attempt], verify: bool = False) -> list[Path]:
    """The checkpoints that can go, oldest first.

    They are older than the newest sound one, and neither the best epoch's nor kept for good.

    Args:
        verify: Tell that a checkpoint is sound by its checksums, which means reading all of it.
            Otherwise the sizes of its files are enough.
    """
    manifests: dict[Path, Manifest] = {}
    for path in checkpoints.list_checkpoints(xp.folder):
        try:
            manifests[path] = checkpoints.read_manifest(path)
        except NewerFormat:
            return []
        except RecordError:
            continue
    newest_first = list(manifests)
    entries = disk.entries(xp.folder / files.CHECKPOINTS)
    damaged = [path for path in entries if path.suffix == ".damaged"]
    if len(newest_first) + len(damaged) < 2:
        return []
    sound = next((path for path in manifests if _is_sound(path, manifests[path], verify)), None)
    if sound is None:
        return []
    first_old = newest_first.index(sound) + 1
    best_epochs = {manifests[path].best_epoch for path in newest_first[:first_old]}
    periods = _save_periods(attempts)

    def stays(manifest: Manifest) -> bool:
        is_periodic = any(manifest.epoch % period == 0 for period in periods)
        return manifest.ends_epoch and (is_periodic or manifest.epoch in best_epochs)

    old = [path for path in newest_first[first_old:] if not stays(manifests[path])]
    return [path for path in (*reversed(old), *damaged) if disk.is_direct(path)]


def _is_sound(path: Path, manifest: Manifest, verify: bool) -> bool:
    if manifest.suspect:
        return False
    if verify:
        return checkpoints.find_damage(path) is None
    try:
        sizes = {name: size for name, (size, _) in manifest.files.items()}
        return all((path / name).stat().st_size == size for name, size in sizes.items())
    except FileNotFoundError:
        return False


def _save_periods(attempts: list[Attempt]) -> set[int]:
    """Each attempt's `checkpoint.save_every`. What any of them kept for good stays."""
    periods = set()
    for text in {attempt.spec.config for attempt in attempts}:
        config = from_yaml(text)
        section = config.get("checkpoint")  # It may be an interpolation as a whole.
        value = section.get("save_every") if isinstance(section, dict) else section
        if period := resolve_setting(config, "checkpoint.save_every", value):
            periods.add(int(period))
    return periods
