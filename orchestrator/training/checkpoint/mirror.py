"""`checkpoint.remote`: a copy of the XP in any fsspec store, kept up in the background."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

import fsspec

from ...config import settings
from ...errors import OrchError, RecordError, UsageError
from ...experiment import checkpoints
from ...experiment.checkpoints import MANIFEST, Manifest
from ...project.folder import identity_for_mirror
from ...worker.context import Run
from . import remote_records
from .download import Download
from .mounts import Outage
from .remote import Movement, Remote, connected, label_of, lineage_of, name_of

logger = logging.getLogger(__name__)

RETRY_SECONDS = 30
_SMALL_FILES = ("history.json", "xp.json", ".argv.json", *remote_records.MADE_FROM)


class Mirror:
    """Lives on rank 0. The manifest is uploaded last, so a remote checkpoint that has one is complete."""

    def __init__(self, run: Run, policy: settings.Checkpoint, replaces_others: bool) -> None:
        assert policy.remote
        self._xp, self._policy, self._url, self._replaces_others = (
            run.xp,
            policy,
            policy.remote,
            replaces_others,
        )
        self._label = label_of(policy.remote)
        try:
            fsspec.get_filesystem_class(
                fsspec.core.split_protocol(policy.remote.partition("::")[0])[0] or "file"
            )
        except (ValueError, ImportError) as error:
            raise UsageError(
                f"checkpoint.remote is {self._label!r}, which fsspec can't open: {error}"
            ) from None
        self._project = identity_for_mirror(run.store, run.root)
        self.download = Download(run, policy.remote, self._project)
        self.in_use: set[str] = set()
        self._changed = threading.Condition()
        self._wanted = self._tried = 0
        self._is_behind = False
        self._movement = Movement()
        threading.Thread(target=self._keep_up, name="orch-mirror", daemon=True).start()

    def notify(self) -> None:
        with self._changed:
            self._wanted += 1
            self._changed.notify_all()

    def _keep_up(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._wanted > self._tried, RETRY_SECONDS if self._is_behind else None
                )
                wanted = self._wanted
            try:
                self._upload()
                if self._is_behind:
                    logger.info("%s is up to date again.", self._label)
                self._is_behind = False
            except Exception as error:  # Whatever the store does, training goes on.
                if not self._is_behind:
                    cause = str(error) if isinstance(error, Outage | OrchError) else repr(error)
                    logger.warning(
                        "Training goes on, but can't be mirrored to %s for now: %s",
                        self._label,
                        cause,
                    )
                self._is_behind = True
            with self._changed:
                self._tried = wanted
                self._changed.notify_all()

    def _upload(self) -> None:
        if not checkpoints.list_checkpoints(self._xp.folder):
            return
        with connected(self._url, self._xp, self._movement) as remote:
            remote.claim(self._project)
            lineage = self._upload_checkpoints(remote)
            if lineage is None:
                return
            for name in (*_SMALL_FILES, self._xp.config_path.name):
                if (self._xp.folder / name).exists():
                    remote.upload(self._xp.folder / name, name)
            self._prune(remote, lineage)

    def _is_overtaken(self, newest: Manifest, stored: dict[str, Manifest | str | None]) -> bool:
        """Whether the store has this training further on, as from another machine. Its records must then stay."""
        good = [
            one
            for name, one in stored.items()
            if isinstance(one, Manifest) and name not in self.download.damaged
        ]
        return any(one.lineage == newest.lineage and one.step > newest.step for one in good)

    def _upload_checkpoints(self, remote: Remote) -> str | None:
        """Newest first. Returns their lineage, or None if there is nothing to upload."""
        stored, lineage = remote.checkpoints(), None
        for path in checkpoints.list_checkpoints(self._xp.folder):
            self.in_use.add(
                path.name
            )  # Or a slow store would see each checkpoint deleted before it is through.
            try:
                manifest = _manifest_of(path)
                if manifest is None:
                    continue
                if lineage is None:
                    lineage = manifest.lineage
                    if self._is_overtaken(manifest, stored):
                        return None
                    # First, so that the store has the steps up to each checkpoint that it has.
                    remote_records.upload(remote, self._xp.folder, lineage)
                name = name_of(manifest)
                if not isinstance(stored.get(name), Manifest) or name in self.download.damaged:
                    for file in (*manifest.files, MANIFEST):
                        remote.upload(path / file, f"checkpoints/{name}/{file}")
                    self.download.damaged.discard(name)
            finally:
                self.in_use.clear()
        return lineage

    def _prune(self, remote: Remote, lineage: str) -> None:
        remote.files.invalidate_cache()
        stored = remote.checkpoints()
        own = {
            name: one
            for name, one in stored.items()
            if isinstance(one, Manifest) and one.lineage == lineage
        }
        if not own:
            return
        # Another lineage is another training of this XP. Only --clear says that it may go.
        others = [
            name
            for name in stored
            if name not in own and (self._replaces_others or lineage_of(name) == lineage)
        ]
        for name in [*checkpoints.expired(own, self._policy), *others]:
            remote.delete_folder(f"checkpoints/{name}", first=MANIFEST)
        if self._replaces_others:
            remote_records.delete_others(remote, lineage)

    def finish(self, progressed: Callable[[], None], give_up: Callable[[], bool]) -> None:
        """Try once more to bring the store up to date."""
        self.notify()
        self._movement.wait(lambda: self._tried == self._wanted or give_up(), progressed)
        if self._tried != self._wanted or self._is_behind:
            logger.warning(
                "%s lacks the newest checkpoint, which is safe in %s.", self._label, self._xp.folder
            )


def _manifest_of(checkpoint: Path) -> Manifest | None:
    """None if it is damaged, or has just been pruned."""
    try:
        return checkpoints.read_manifest(checkpoint)
    except RecordError:
        return None
