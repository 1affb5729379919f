"""`checkpoint.remote`: a copy of the XP in any fsspec store, kept up in the background."""

import functools
import json
import logging
import posixpath
import re
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import fsspec

from ...errors import RecordError, UsageError
from ...experiment import checkpoints, settings
from ...experiment.checkpoints import MANIFEST, Manifest
from ...experiment.xp import XP
from ...text import some
from ...worker.endings import RunFailure

logger = logging.getLogger(__name__)

T = TypeVar("T")
PATIENCE_SECONDS = 60
"""How long a start or an end waits for a store that moves no data."""
_NAME = re.compile(r"step(\d+)-epoch(\d+)-(\w+)")
_SMALL_FILES = ("history.json", "xp.json", ".argv.json")


class Outage(Exception):
    pass


class Mirror:
    """Lives on rank 0. The manifest is uploaded last, so a remote checkpoint that has one is complete."""

    def __init__(self, xp: XP, policy: settings.Checkpoint, replaces_others: bool) -> None:
        assert policy.remote
        self._xp, self._policy, self._url, self._replaces_others = xp, policy, policy.remote, replaces_others
        self.label = re.sub(r"//[^/@]*@", "//", policy.remote.partition("?")[0])
        try:
            fsspec.get_filesystem_class(fsspec.core.split_protocol(policy.remote.partition("::")[0])[0] or "file")
        except (ValueError, ImportError) as error:
            raise UsageError(f"checkpoint.remote is {self.label!r}, which fsspec can't open: {error}") from None
        self.in_use: set[str] = set()
        self._changed = threading.Condition()
        self._wanted = self._tried = 0
        self._is_behind = False
        self._moved = time.monotonic()
        self._callback = fsspec.Callback(hooks={"moved": lambda *_, **__: setattr(self, "_moved", time.monotonic())})
        threading.Thread(target=self._keep_up, name="orch-mirror", daemon=True).start()

    def _open(self) -> tuple[Any, str]:
        store, root = fsspec.core.url_to_fs(self._url)
        store.invalidate_cache()
        return store, posixpath.join(root, self._xp.sig)

    def _listing(self, store: Any, root: str) -> dict[str, Manifest | None]:
        """The remote checkpoints, furthest first. None for one whose upload didn't finish."""
        try:
            names = [posixpath.basename(path.rstrip("/")) for path in store.ls(f"{root}/checkpoints", detail=False)]
        except FileNotFoundError:
            return {}
        matches = sorted(filter(None, map(_NAME.fullmatch, names)), key=lambda m: (int(m[1]), int(m[2])), reverse=True)
        listing: dict[str, Manifest | None] = {}
        for match in matches:
            try:
                stored = json.loads(store.cat_file(f"{root}/checkpoints/{match[0]}/{MANIFEST}"))
                listing[match[0]] = Manifest(**{key: stored[key] for key in Manifest.__annotations__})
            except (FileNotFoundError, ValueError, KeyError):
                listing[match[0]] = None
        return listing

    def notify(self) -> None:
        with self._changed:
            self._wanted += 1
            self._changed.notify_all()

    def _keep_up(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._wanted > self._tried, 30 if self._is_behind else None)
                wanted = self._wanted
            try:
                self._upload()
                if self._is_behind:
                    logger.info("%s is up to date again.", self.label)
                self._is_behind = False
            except Exception as error:  # Whatever the store does, training goes on.
                if not self._is_behind:
                    logger.warning(
                        "Checkpoints can't be mirrored to %s for now: %r. Training goes on.", self.label, error
                    )
                self._is_behind = True
            with self._changed:
                self._tried = wanted
                self._changed.notify_all()

    def _upload(self) -> None:
        store, root = self._open()
        remote, lineage = self._listing(store, root), None
        for path in checkpoints.list_checkpoints(self._xp.folder):
            self.in_use.add(path.name)  # Or a slow store would see each checkpoint deleted before it is through.
            try:
                manifest = checkpoints.read_manifest(path)
                name, lineage = f"step{manifest.step}-epoch{manifest.epoch}-{manifest.lineage}", manifest.lineage
                if not remote.get(name):
                    store.makedirs(f"{root}/checkpoints/{name}", exist_ok=True)
                    for file in (*manifest.files, MANIFEST):
                        store.put_file(str(path / file), f"{root}/checkpoints/{name}/{file}", callback=self._callback)
            except RecordError:
                continue
            finally:
                self.in_use.clear()
        for file in (*_SMALL_FILES, self._xp.config_path.name):
            if lineage and (self._xp.folder / file).exists():
                store.pipe_file(f"{root}/{file}", (self._xp.folder / file).read_bytes())
        store.invalidate_cache()
        remote = self._listing(store, root) if lineage else {}
        own = {name: manifest for name, manifest in remote.items() if manifest and manifest.lineage == lineage}
        # Another lineage is a run that this one couldn't restore. Only --clear says that it may go.
        others = [
            name for name in remote if name not in own and (self._replaces_others or name.endswith(f"-{lineage}"))
        ]
        for name in [*checkpoints.expired(own, self._policy), *others] if own else []:
            # The manifest first, so that a deletion cut short leaves nothing that looks complete.
            for file in sorted(store.find(f"{root}/checkpoints/{name}"), key=lambda file: not file.endswith(MANIFEST)):
                store.rm_file(file)
            with suppress(OSError, ValueError):
                store.rmdir(f"{root}/checkpoints/{name}")

    def _wait_while_moving(self, is_done: Callable[[], bool], progressed: Callable[[], None]) -> bool:
        self._moved = time.monotonic()
        while not is_done():
            if time.monotonic() - self._moved > PATIENCE_SECONDS:
                return False
            progressed()
            time.sleep(0.05)
        return True

    def finish(self, progressed: Callable[[], None], give_up: Callable[[], bool]) -> None:
        """Try once more to bring the store up to date."""
        self.notify()
        self._wait_while_moving(lambda: self._tried == self._wanted or give_up(), progressed)
        if self._tried != self._wanted or self._is_behind:
            logger.warning("%s lacks the newest checkpoint, which is safe in %s.", self.label, self._xp.folder)

    def _in_time(self, work: Callable[[], T], progressed: Callable[[], None]) -> T:
        outcome: Future[T] = Future()

        def attempt() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:  # Each store has errors of its own.
                outcome.set_exception(Outage(repr(error)))

        threading.Thread(target=attempt, name="orch-download", daemon=True).start()
        if not self._wait_while_moving(outcome.done, progressed):
            raise Outage(f"no answer in {PATIENCE_SECONDS} s")
        return outcome.result()

    def _download(self, name: str, manifest: Manifest, draft: Path) -> None:
        store, root = self._open()
        draft.mkdir(parents=True, exist_ok=True)
        for file in (*manifest.files, MANIFEST):
            store.get_file(f"{root}/checkpoints/{name}/{file}", str(draft / Path(file).name), callback=self._callback)

    def restore(self, progressed: Callable[[], None]) -> None:
        """Fetch the furthest good checkpoint, if there are any. Raises Outage if the store can't even be listed."""
        listing, problems = self._in_time(lambda: self._listing(*self._open()), progressed), []
        for name, manifest in listing.items():
            if manifest is None:
                continue
            draft = self._xp.folder / "checkpoints" / f".{name}.download"
            try:
                self._in_time(functools.partial(self._download, name, manifest, draft), progressed)
                problem = checkpoints.find_damage(draft)
            except Outage as outage:
                problem = str(outage)
            if problem is None:
                draft.rename(draft.with_name(checkpoints.checkpoint_name(0, 0, manifest.step)))
                logger.info("Restored the checkpoint of step %d from %s.", manifest.step, self.label)
                return
            logger.warning("The checkpoint %s in %s can't be restored: %s.", name, self.label, problem)
            shutil.rmtree(draft, ignore_errors=True)
            problems.append(f"{name} ({problem})")
        if problems:
            raise RunFailure(
                "damaged checkpoints",
                f"No checkpoint in {self.label} can be restored: {some(problems)}. orch won't start again from scratch "
                "by itself: run again once the store is well, or use --clear.",
            )
