"""Restoring an XP from its mirror, or failing: never starting from scratch beside a checkpoint that can't be seen."""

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
from ...experiment.project_record import ProjectIdentity
from ...experiment.reasons import Reason
from ...text import some
from ...worker.context import Run
from ...worker.exits import RunFailure
from . import remote as remotes
from . import remote_records
from .mounts import Outage
from .remote import Movement, Remote

logger = logging.getLogger(__name__)

T = TypeVar("T")
WAIT_SECONDS = 120
"""How long a start goes on trying a store that has failed."""
RETRY_SECONDS = 3


def _is_plain_name(name: str) -> bool:
    return name not in ("", ".", "..") and "/" not in name and "\0" not in name


class Download:
    def __init__(self, run: Run, url: str, project: ProjectIdentity) -> None:
        self._run, self._url, self._project, self._label = run, url, project, remotes.label_of(url)
        self.damaged: set[str] = set()
        """The store's checkpoints that couldn't be restored. They are replaced when training gets there again."""

    def _try(self, work: Callable[[Remote], T]) -> T:
        """Do the work on another thread, since a store can hang for good. Raises Outage."""
        outcome: Future[T] = Future()
        movement, stop = Movement(), self._run.stop

        def attempt() -> None:
            try:
                with remotes.connected(self._url, self._run.xp, movement) as remote:
                    remote.require_own(self._project)
                    result = work(remote)
                    remote.require_own(
                        self._project
                    )  # What seemed to be missing may have been unmounted meanwhile.
                outcome.set_result(result)
            except (Outage, UsageError, NewerFormat) as error:
                outcome.set_exception(error)
            except Exception as error:  # Each store has errors of its own.
                outcome.set_exception(Outage(f"{type(error).__name__}: {error}"))

        threading.Thread(target=attempt, name="orch-download", daemon=True).start()
        movement.wait(lambda: outcome.done() or stop.requested, self._run.progressed)
        if not outcome.done():
            raise Outage(f"no answer in {remotes.PATIENCE_SECONDS} s")
        return outcome.result()

    def _insist(self, work: Callable[[Remote], T]) -> T:
        """Try until the store answers. Raises Outage only if the run is asked to stop."""
        deadline = None
        while True:
            try:
                return self._try(work)
            except Outage as outage:
                if self._run.stop.requested:
                    raise
                if deadline is None:
                    deadline = time.monotonic() + WAIT_SECONDS
                    logger.warning(
                        "Waiting up to %d s for the mirror %s: %s",
                        WAIT_SECONDS,
                        self._label,
                        outage,
                    )
                if time.monotonic() >= deadline:
                    raise RunFailure(
                        Reason.MIRROR_UNREACHABLE,
                        f"The mirror {self._label} may hold a checkpoint of this XP, and can't be reached: {outage}\n"
                        "Nothing was trained. Run again once it is back, or use --clear to start from scratch.",
                    ) from None
            time.sleep(RETRY_SECONDS)

    def _fetch(self, remote: Remote, name: str, manifest: Manifest) -> Path:
        """A folder with what there is of the checkpoint and its records. Each try has its own, as one may hang."""
        draft = self._run.xp.folder / "checkpoints" / f".{name}.{os.urandom(4).hex()}.download"
        for folder in (draft.parent, draft, draft / "checkpoint"):
            folder.mkdir(exist_ok=True)
        try:
            for file in (MANIFEST, *manifest.files):
                remote.download(f"checkpoints/{name}/{file}", draft / "checkpoint" / file)
            remote_records.download(remote, remotes.lineage_of(name), draft)
        except FileNotFoundError:
            pass  # The check of the files tells which.
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        return draft

    def _require_same_defaults(self, checkpoint: Path) -> None:
        theirs = from_yaml((checkpoint / "config.yaml").read_text(encoding="utf-8"))
        if drift := find_drift(theirs, self._run.xp.frozen_config() or {}):
            raise UsageError(
                f"The checkpoint in {self._label} was trained with other defaults: {describe(drift)}. "
                "Put them back, or use --clear to start again."
            )

    def _restore_one(self, name: str, manifest: Manifest) -> str | None:
        """What is wrong with this checkpoint, or None once it is in the XP's folder."""
        if odd := [file for file in manifest.files if not _is_plain_name(file)]:
            return f"{MANIFEST} names {odd[0]!r}, which is no file of a checkpoint"
        draft = self._insist(lambda remote: self._fetch(remote, name, manifest))
        try:
            if problem := checkpoints.find_damage(draft / "checkpoint"):
                return problem
            self._require_same_defaults(draft / "checkpoint")
            assert self._run.attempt
            remote_records.install(draft, self._run.attempt, manifest.step)
            (draft / "checkpoint").rename(
                draft.with_name(checkpoints.checkpoint_name(0, 0, manifest.step))
            )
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        logger.info("Restored the checkpoint of step %d from %s.", manifest.step, self._label)
        return None

    def restore(self) -> None:
        """Fetch the furthest good checkpoint, if there are any. Raises Outage if the run is stopped before that."""
        problems = []
        for name, manifest in self._insist(Remote.checkpoints).items():
            if manifest is None:
                continue
            problem = manifest if isinstance(manifest, str) else self._restore_one(name, manifest)
            if problem is None:
                return
            logger.warning(
                "The checkpoint %s in %s can't be restored: %s.", name, self._label, problem
            )
            self.damaged.add(name)
            problems.append(f"{name} ({problem})")
        if problems:
            raise RunFailure(
                Reason.DAMAGED_CHECKPOINTS,
                f"No checkpoint in {self._label} can be restored: {some(problems)}. orch won't start again from "
                "scratch by itself: run again once the store is well, or use --clear.",
            )

    def check_project(self) -> None:
        """For a run that needs nothing from the store: refuse another project's, if it answers."""
        with suppress(Outage):
            self._try(lambda remote: None)
