"""Which checkpoints of an XP that isn't training can go."""

from pathlib import Path

from ..errors import NewerFormat, RecordError
from ..experiment import checkpoints
from ..experiment.attempt import Attempt
from ..experiment.checkpoints import Manifest
from ..experiment.config import from_yaml
from ..experiment.xp import XP
from . import disk
from .survey import setting


def _periods(attempts: list[Attempt]) -> set[int]:
    """`checkpoint.save_every` belongs to each attempt, and what any of them kept for good stays."""
    periods = set()
    for text in {attempt.spec.config for attempt in attempts}:
        config = from_yaml(text)
        own = config.get("checkpoint")  # It may be an interpolation as a whole.
        periods.add(
            setting(
                config,
                "checkpoint.save_every",
                own.get("save_every") if isinstance(own, dict) else own,
            )
        )
    return {int(period) for period in periods if period}


def _is_whole(path: Path, manifest: Manifest, verify: bool) -> bool:
    if verify:
        return checkpoints.find_damage(path) is None
    try:
        return all(
            (path / name).stat().st_size == size for name, (size, _) in manifest.files.items()
        )
    except FileNotFoundError:
        return False


def old_checkpoints(xp: XP, attempts: list[Attempt], verify: bool = False) -> list[Path]:
    """Those older than the newest sound one, but for the best epoch's and those kept for good.

    Sizes say whether a checkpoint is whole. With `verify` its checksums do, which means reading all of it.
    """
    manifests: dict[Path, Manifest] = {}
    for path in checkpoints.list_checkpoints(xp.folder):
        try:
            manifests[path] = checkpoints.read_manifest(path)
        except NewerFormat:
            return []
        except RecordError:
            continue
    paths = list(manifests)
    set_apart = [
        path for path in disk.entries(xp.folder / "checkpoints") if path.suffix == ".damaged"
    ]
    if len(paths) + len(set_apart) < 2:
        return []
    sound = (
        path
        for path in paths
        if not manifests[path].suspect and _is_whole(path, manifests[path], verify)
    )
    if (newest := next(sound, None)) is None:
        return []
    first_old = paths.index(newest) + 1
    best, periods = {manifests[path].best_epoch for path in paths[:first_old]}, _periods(attempts)

    def stays(manifest: Manifest) -> bool:
        return manifest.ends_epoch and (
            manifest.epoch in best or any(manifest.epoch % n == 0 for n in periods)
        )

    old = [path for path in paths[first_old:] if not stays(manifests[path])]
    return [path for path in (*reversed(old), *set_apart) if disk.is_direct(path)]
