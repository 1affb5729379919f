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
from ...experiment.files import ARGV, HISTORY, IDENTITY
from ...project.folder import identity_for_mirror
from ...worker.context import Run
from . import remote_records
from .download import Download
from .mounts import Outage
from .remote import (
    Remote,
    RemoteCheckpoints,
    TransferWatch,
    connected,
    label_of,
    lineage_of,
    name_of,
)

logger = logging.getLogger(__name__)

RETRY_SECONDS = 30
_SMALL_FILES = (HISTORY, IDENTITY, ARGV, *remote_records.MADE_FROM)


def _require_known_protocol(url: str) -> None:
    protocol, _ = fsspec.core.split_protocol(url.partition("::")[0])
    try:
        fsspec.get_filesystem_class(protocol or "file")
    except (ValueError, ImportError) as error:
        message = f"checkpoint.remote is {label_of(url)!r}, which fsspec can't open: {error}"
        raise UsageError(message) from None


def _manifest_of(checkpoint: Path) -> Manifest | None:
    """A local checkpoint's manifest, or None if it is damaged or has just been pruned."""
    try:
        return checkpoints.read_manifest(checkpoint)
    except RecordError:
        return None


def _complete(stored: RemoteCheckpoints, lineage: str) -> dict[str, Manifest]:
    """The manifests of the store's complete checkpoints of one training."""
    manifests = {name: entry for name, entry in stored.items() if isinstance(entry, Manifest)}
    return {name: manifest for name, manifest in manifests.items() if manifest.lineage == lineage}


class Mirror:
    """Uploads an XP's checkpoints and records from a thread on rank 0.

    A manifest is uploaded last, so a remote checkpoint that has one is complete. With
    `replaces_others`, as after --clear, earlier trainings of the XP are deleted from the store.
    """

    def __init__(self, run: Run, policy: settings.Checkpoint, replaces_others: bool) -> None:
        assert policy.remote
        _require_known_protocol(policy.remote)
        self._xp = run.xp
        self._policy = policy
        self._url = policy.remote
        self._label = label_of(policy.remote)
        self._replaces_others = replaces_others
        self._project = identity_for_mirror(run.store, run.root)
        self.download = Download(run, policy.remote, self._project)
        self.in_use: set[str] = set()
        """The local checkpoint that is being uploaded, which must not be deleted meanwhile."""
        self._changed = threading.Condition()
        self._requested = self._tried = 0
        self._is_behind = self._is_closed = False
        self._watch = TransferWatch()
        threading.Thread(target=self._keep_up, name="orch-mirror", daemon=True).start()

    def notify(self) -> None:
        """Ask for an upload, and return at once."""
        with self._changed:
            self._requested += 1
            self._changed.notify_all()

    def finish(self, progressed: Callable[[], None], give_up: Callable[[], bool]) -> None:
        """Try once more to bring the store up to date, and wait for that while data moves."""
        self.notify()
        self._watch.wait(lambda: self._tried == self._requested or give_up(), progressed)
        if self._tried != self._requested or self._is_behind:
            logger.warning(
                "%s lacks the newest checkpoint, which is safe in %s.", self._label, self._xp.folder
            )

    def close(self) -> None:
        """Have the thread end once it has tried what was asked for, and return at once."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _keep_up(self) -> None:
        """Upload after each request, and from time to time after a failure, until closed."""
        while True:
            with self._changed:
                timeout = RETRY_SECONDS if self._is_behind else None
                self._changed.wait_for(
                    lambda: self._requested > self._tried or self._is_closed, timeout
                )
                requested = self._requested
                if self._is_closed and requested == self._tried:
                    return
            try:
                self._upload()
                if self._is_behind:
                    logger.info("%s is up to date again.", self._label)
                self._is_behind = False
            except Exception as error:  # Whatever the store does, training goes on.
                if not self._is_behind:
                    cause = str(error) if isinstance(error, Outage | OrchError) else repr(error)
                    logger.warning(
                        f"Training goes on, but can't be mirrored to {self._label} for now: {cause}"
                    )
                self._is_behind = True
            self._tried = requested

    def _upload(self) -> None:
        if not checkpoints.list_checkpoints(self._xp.folder):
            return
        with connected(self._url, self._xp, self._watch) as remote:
            remote.claim(self._project)
            lineage = self._upload_checkpoints(remote)
            if lineage is None:
                return
            for name in (*_SMALL_FILES, self._xp.config_path.name):
                if (self._xp.folder / name).exists():
                    remote.upload(self._xp.folder / name, name)
            self._prune(remote, lineage)

    def _is_overtaken(self, newest: Manifest, stored: RemoteCheckpoints) -> bool:
        """Whether the store has this training further on, as from another machine."""
        return any(
            manifest.step > newest.step and name not in self.download.damaged
            for name, manifest in _complete(stored, newest.lineage).items()
        )

    def _upload_checkpoints(self, remote: Remote) -> str | None:
        """Upload those that the store lacks, newest first. Returns their lineage, or None."""
        stored = remote.checkpoints()
        lineage = None
        for path in checkpoints.list_checkpoints(self._xp.folder):
            self.in_use.add(path.name)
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
        """Delete the store's expired and incomplete checkpoints, once it has a complete one."""
        remote.files.invalidate_cache()
        stored = remote.checkpoints()
        complete = _complete(stored, lineage)
        if not complete:
            return
        others = [name for name in stored if name not in complete]
        if not self._replaces_others:
            others = [name for name in others if lineage_of(name) == lineage]
        for name in [*checkpoints.expired(complete, self._policy), *others]:
            remote.delete_folder(f"checkpoints/{name}", first=MANIFEST)
        if self._replaces_others:
            remote_records.delete_others(remote, lineage)
