"""XPs that no job has run, in real records, for tests of what only reads them."""

import atexit
import functools
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

from support import Sandbox

from orchestrator.backends.foreground import Foreground
from orchestrator.experiment.attempt import TRAIN, AttemptSpec, ExitRecord, Heartbeat
from orchestrator.experiment.config import to_yaml
from orchestrator.experiment.frozen_config import excluded_values
from orchestrator.experiment.steps import StepWriter
from orchestrator.experiment.store import Membership
from orchestrator.experiment.xp import Identity
from orchestrator.project.discovery import find_project
from orchestrator.util import processes

CONFIG = """
defaults: [_self_, {model: small}]
seed: 0
label: null
continue_from: null
device: cpu
optim: {lr: 0.001, epochs: 3, betas: [0.9, 0.95]}
slurm: {gpus: 0}
dora: {exclude: [device]}
"""
MARKUP = "<img src=x onerror=alert(1)>[red]*é*|=1+1\x1b[31m"
"""Text that a page, a terminal, a Markdown table or a spreadsheet would act on."""


def losses(*values):
    """A history with these validation losses."""
    return [
        {"train": {"loss": value / 2, "duration": 1.0}, "valid": {"loss": value}}
        for value in values
    ]


_CONFIG_FILES = {
    "config/config.yaml": CONFIG,
    "config/model/small.yaml": "width: 32",
    "config/model/big.yaml": "width: 128",
}


def _write_project(sandbox):
    sandbox.write("pyproject.toml", '[tool.orch]\nmain = "train:main"\n')
    for name, text in _CONFIG_FILES.items():
        sandbox.write(name, text)


def _project_files(root):
    paths = [root / "pyproject.toml", *root.glob("config/**/*.*")]
    return {path.relative_to(root): path.read_bytes() for path in paths}


@functools.cache
def _usual_project():
    """One copy of the usual project for all tests, since starting Hydra costs more than most."""
    root = Path(tempfile.mkdtemp(prefix="orch-shelf-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    _write_project(Sandbox(root / "work"))
    return _project_files(root / "work"), find_project(root / "work").composer()


class Shelf(Sandbox):
    """A project for made-up XPs. A new one gets CONFIG, whose `model` is `small` or `big`."""

    def __init__(self, root):
        super().__init__(root)
        if not (root / "pyproject.toml").exists():
            _write_project(self)
        self._usual_files, self._usual_composer = _usual_project()
        self.project = find_project(root)

    def add(self, *overrides, history=(), state="completed", grid=None, **pulse):
        """An XP with one attempt that ended an hour ago, or is "running" in this very process."""
        is_usual = _project_files(self.root) == self._usual_files
        composer = self._usual_composer if is_usual else self.project.composer()
        composed, store = composer.compose(list(overrides)), self.project.store
        xp = store.locate(composed.digest)
        xp.create(Identity(composed.digest, composed.overrides, composed.delta), composed.frozen)
        request = AttemptSpec(
            kind=TRAIN,
            backend=Foreground.name,
            place=Foreground().place(),
            token=os.urandom(6).hex(),
            index=0,
            config=to_yaml(composed.config),
            excluded=excluded_values(composed.config, composed.frozen),
            overrides=composed.overrides,
            choices=composed.choices,
            project=str(self.root),
            launcher=processes.identify(),
            uid=os.getuid(),
            main="train:main",
        )
        attempt, ended = xp.claim(request, xp.latest()), time.time() - 3600
        beat = time.time() if state == "running" else ended
        attempt.beat(Heartbeat(processes.identify(), None, ["node1"], 1, ended - 60, beat, **pulse))
        if history:
            (xp.folder / "history.json").write_text(json.dumps(list(history)))
        if state == "failed":
            attempt.end(
                ExitRecord(
                    state, "exception", "ValueError: bad", "Traceback:\nValueError: bad", 0, ended
                )
            )
        elif state != "running":
            attempt.end(ExitRecord(state, time=ended))
        if grid:
            sigs = [*(store.membership(grid) or Membership([], [])).sigs, xp.sig]
            store.record_membership(grid, Membership(sigs, [TRAIN] * len(sigs)))
        return xp


def record(xp, values, attempt=1, after=0, epoch_steps=None, start=1000.0):
    """`step.loss`, at two seconds a step."""
    (folder := xp.folder / "attempts" / str(attempt)).mkdir(exist_ok=True)
    writer = StepWriter(folder, after)
    for step, value in enumerate(values, after + 1):
        writer.write(step, {"loss": value}, when=start + 2 * step)
        if epoch_steps and step % epoch_steps == 0:
            writer.end_epoch(step // epoch_steps, step)
    writer.flush()
    return writer
