"""A `main` that logs a few steps and waits, for tests of the processes that send to trackers."""

import json
from contextlib import suppress

from support import wait_for

import orchestrator

STEPPER = """
import os, time
from pathlib import Path
import orchestrator
from orchestrator.worker.context import current_run

def main(cfg):
    attempt = current_run().attempt.number
    # A second attempt goes on as if a checkpoint had been taken at step 3.
    for step in range(1, 7) if attempt == 1 else range(4, 9):
        orchestrator.log_step(step, {"loss": attempt})
    while cfg.gate and attempt == 1 and not Path(cfg.gate).exists():
        time.sleep(0.05)
"""


def flat(steps, value=1.0):
    """A curve with one value at these steps."""
    return [(step, value) for step in steps]


def ended(status):
    """Wait until the XP has no job, and return its status then."""
    return wait_for(lambda: not (now := orchestrator.info(status.sig)).live and now)


def has_sent_steps(sandbox, trackers):
    """Whether so many trackers have all six steps of the first attempt."""
    with suppress(FileNotFoundError):  # A new claim deletes the entry before it.
        paths = sandbox.root.glob("outputs/trackers/sent/*/*/[0-9]*.json")
        marks = {path.parent: json.loads(path.read_text())["marks"] for path in paths}
        return sum(sent.get("step:step/loss", [0])[0] == 6 for sent in marks.values()) == trackers
    return False
