"""An XP folder for the tests of `orch gc`, and that command."""

import dataclasses
import hashlib
import json
import os
import time

from in_process import orch

from orchestrator.experiment import checkpoints
from orchestrator.experiment.attempt import TRAIN, AttemptSpec, ExitRecord
from orchestrator.experiment.config import to_yaml
from orchestrator.experiment.store import Membership, Store
from orchestrator.experiment.xp import Identity
from orchestrator.util import processes, records

DAY = 86400


def age(path, seconds=2 * DAY):
    then = time.time() - seconds
    for inner in (path, *path.rglob("*")):
        os.utime(inner, (then, then), follow_symlinks=False)
    return path


class GcShelf:
    """An XP folder that is filled as launchers and workers fill it, without running them."""

    def __init__(self, sandbox):
        self.root, self.store = sandbox.root, Store(sandbox.root / "outputs")

    def xp(self, label, config=None, started=True, state="failed", **request):
        """By default one that failed a day ago, and so has no results."""
        digest = hashlib.sha1(label.encode()).hexdigest()
        xp = self.store.xp(digest[:8])
        xp.create(Identity(digest, [f"label={label}"], [["label", label]]), config or {"x": 0})
        if started:
            self.attempt(xp, config, **request).end(ExitRecord(state, time=time.time() - DAY))
        age(xp.folder)
        return xp

    def attempt(self, xp, config=None, kind=TRAIN, **changes):
        """Running, as `orch run` in this process, until it is ended."""
        me, text = processes.identify(), to_yaml(config or {"x": 0})
        token = os.urandom(6).hex()
        request = AttemptSpec(
            kind, "foreground", me["host"], token, 0, text, [], str(self.root), me, os.getuid()
        )
        return xp.claim(dataclasses.replace(request, **changes), xp.latest(kind))

    def checkpoints(self, xp, epochs, best=None, suspect=()):
        for epoch in range(1, epochs + 1):
            folder = xp.folder / "checkpoints" / checkpoints.checkpoint_name(1, epoch, epoch)
            folder.mkdir(parents=True)
            (folder / "state.pkl").write_bytes(b"x" * 1000)
            files = {"state.pkl": checkpoints.fingerprint(folder / "state.pkl")}
            manifest = checkpoints.Manifest(
                epoch, epoch, True, best, epoch in suspect, 1, "a.B", "l", files
            )
            records.write(folder / checkpoints.MANIFEST, manifest)
        return checkpoints.list_checkpoints(xp.folder)[::-1]

    def folder(self, name, seconds=2 * DAY):
        path = self.store.folder / name
        path.mkdir(parents=True)
        (path / "file").write_bytes(b"x" * 2048)
        return age(path, seconds)

    def grid(self, name, *xps):
        self.store.record_membership(name, Membership([xp.sig for xp in xps], [TRAIN] * len(xps)))


def gc(*arguments, status=0):
    return json.loads(orch("gc", *arguments, "--json", status=status).stdout)


def names(entries):
    return sorted(os.path.basename(entry["path"]) for entry in entries)


def epochs_left(xp):
    return sorted(
        checkpoints.read_manifest(path).epoch for path in checkpoints.list_checkpoints(xp.folder)
    )
