"""Restoring an XP from its mirror, and never starting anew while that is out of reach."""

import logging
import os
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from ...config.drift import describe, find_drift
from ...errors import NewerFormat, UsageError
from ...experiment import checkpoints
from ...experiment.checkpoints import MANIFEST, Manifest
from ...experiment.config import from_yaml
from ...experiment.files import CHECKPOINTS, CONFIG
from ...experiment.project_record import ProjectIdentity
from ...experiment.reasons import Reason
from ...text import some
from ...worker.context import Run
from ...worker.exits import RunFailure
from . import remote_records
from .mounts import Outage
from .remote import Remote, TransferWatch, connected, label_of, lineage_of

logger = logging.getLogger(__name__)

T = TypeVar("T")
WAIT_SECONDS = 120
"""How long a start goes on trying a store that has failed."""
RETRY_SECONDS = 3


def _is_plain_name(name: str) -> bool:
    return name not in ("", ".", "..") and "/" not in name and "\0" not in name


class Download:
    """Fetches an XP's checkpoint and records from the store at `url`."""

    def __init__(self, run: Run, url: str, project: ProjectIdentity) -> None:
        self._run = run
        self._url = url
        self._project = project
        self._label = label_of(url)
        self.damaged: set[str] = set()
        """The store's checkpoints that couldn't be restored. Training will replace them."""

    def restore(self) -> None:
        """Fetch the furthest good checkpoint, if there are any. A stop raises `Outage`."""
        problems = []
        for name, manifest in self._retrying(Remote.checkpoints).items():
            if manifest is None:
                continue
            problem = manifest if isinstance(manifest, str) else self._restore_one(name, manifest)
            if problem is None:
                return
            logger.warning(f"The checkpoint {name} in {self._label} can't be restored: {problem}.")
            self.damaged.add(name)
            problems.append(f"{name} ({problem})")
        if problems:
            raise RunFailure(
                Reason.DAMAGED_CHECKPOINTS,
                f"No checkpoint in {self._label} can be restored: {some(problems)}. orch won't "
                "start again from scratch by itself: run again once the store is well, or use "
                "--clear.",
            )

    def check_project(self) -> None:
        """Refuse a store of another project, if it answers. For a run that needs nothing of it."""
        with suppress(Outage):
            self._attempt(lambda remote: None)

    def _restore_one(self, name: str, manifest: Manifest) -> str | None:
        """Put a checkpoint in the XP's folder and return None, or say what is wrong with it."""
        if odd := [file for file in manifest.files if not _is_plain_name(file)]:
            return f"{MANIFEST} names {odd[0]!r}, which is no file of a checkpoint"
        draft = self._retrying(lambda remote: self._fetch(remote, name, manifest))
        checkpoint = draft / "checkpoint"
        try:
            if problem := checkpoints.find_damage(checkpoint):
                return problem
            self._require_same_defaults(checkpoint)
            assert self._run.attempt
            remote_records.install(draft, self._run.attempt, manifest.step)
            checkpoint.rename(draft.with_name(checkpoints.checkpoint_name(0, 0, manifest.step)))
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        logger.info("Restored the checkpoint of step %d from %s.", manifest.step, self._label)
        return None

    def _fetch(self, remote: Remote, name: str, manifest: Manifest) -> Path:
        """Download a checkpoint and its records. Each try has a new folder, as one may hang."""
        draft = self._run.xp.folder / CHECKPOINTS / f".{name}.{os.urandom(4).hex()}.download"
        for folder in (draft.parent, draft, draft / "checkpoint"):
            folder.mkdir(exist_ok=True)
        try:
            for file in (MANIFEST, *manifest.files):
                remote.download(f"checkpoints/{name}/{file}", draft / "checkpoint" / file)
            remote_records.download(remote, lineage_of(name), draft)
        except FileNotFoundError:
            pass  # The check of the files tells which.
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        return draft

    def _require_same_defaults(self, checkpoint: Path) -> None:
        stored = from_yaml((checkpoint / CONFIG).read_text(encoding="utf-8"))
        if drift := find_drift(stored, self._run.xp.frozen_config() or {}):
            raise UsageError(
                f"The checkpoint in {self._label} was trained with other defaults: "
                f"{describe(drift)}. Put them back, or use --clear to start again."
            )

    def _retrying(self, work: Callable[[Remote], T]) -> T:
        """Try until the store answers or the time is up. Only a stop raises `Outage`."""
        deadline = None
        while True:
            try:
                return self._attempt(work)
            except Outage as outage:
                if self._run.stop.requested:
                    raise
                if deadline is None:
                    deadline = time.monotonic() + WAIT_SECONDS
                    logger.warning(
                        f"Waiting up to {WAIT_SECONDS} s for the mirror {self._label}: {outage}"
                    )
                if time.monotonic() >= deadline:
                    raise RunFailure(
                        Reason.MIRROR_UNREACHABLE,
                        f"The mirror {self._label} may hold a checkpoint of this XP, and can't be "
                        f"reached: {outage}\nNothing was trained. Run again once it is back, or "
                        "use --clear to start from scratch.",
                    ) from None
            time.sleep(RETRY_SECONDS)

    def _attempt(self, work: Callable[[Remote], T]) -> T:
        """Do the work on another thread, since a store can hang for good. Raises `Outage`."""
        outcome: Future[T] = Future()
        watch = TransferWatch()

        def connect_and_work() -> None:
            try:
                with connected(self._url, self._run.xp, watch) as remote:
                    remote.require_own(self._project)
                    result = work(remote)
                    # What seemed to be missing may have been unmounted meanwhile.
                    remote.require_own(self._project)
                outcome.set_result(result)
            except (Outage, UsageError, NewerFormat) as error:
                outcome.set_exception(error)
            except Exception as error:  # Each store has errors of its own.
                outcome.set_exception(Outage(f"{type(error).__name__}: {error}"))

        threading.Thread(target=connect_and_work, name="orch-download", daemon=True).start()
        watch.wait(lambda: outcome.done() or self._run.stop.requested, self._run.progressed)
        if not outcome.done():
            raise Outage(f"no answer in {watch.patience_seconds} s")
        return outcome.result()
