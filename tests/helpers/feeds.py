"""Running fixtures/feeding.py, and reading back which samples it trained on."""

import json
import shutil
from itertools import groupby

import yaml
from support import FIXTURES

import orchestrator

EVERYTHING = list(range(100))
UNSAVED = "checkpoint.use=false"
"""For a run that nothing resumes or opens. Saving would be a third of its time."""


def add_feeding(project):
    shutil.copy(FIXTURES / "feeding.py", project.root)
    config = yaml.safe_load((project.root / "config/config.yaml").read_text())
    config |= {"source": "numbers", "change": None, "noise_seed": 0}
    config["optim"] |= {
        "epochs": 2,
        "updates_per_epoch": None,
        "max_norm": None,
        "ema": {"use": False},
    }
    config |= {"schedule": {"name": "constant"}, "evaluate": {"every": 0}, "generate": {"every": 0}}
    project.write("config/config.yaml", yaml.safe_dump(config))
    project.write("config/solver/my_solver.yaml", "_target_: feeding.Feeding")
    return project


def updates(status):
    """Each update's epoch, the samples that counted in it, and their random numbers."""
    return [json.loads(line) for line in (status.folder / "batches.jsonl").read_text().splitlines()]


def batches(status):
    return [indices for _, indices, _ in updates(status)]


def epochs(status):
    """The samples of each epoch, sorted."""
    grouped = groupby(updates(status), key=lambda update: update[0])
    return [sorted(index for _, indices, _ in group for index in indices) for _, group in grouped]


def on_ranks(project, ranks, runs):
    """Run these lists of overrides in turn. Returns a function that finds an XP by overrides."""
    assert [process.wait() for process in project.start_ranks(ranks, runs)] == [0] * ranks
    statuses = project.statuses()

    def find(*overrides):
        [status] = [status for status in statuses if set(overrides) <= set(status.overrides)]
        return status

    return find


def refusal_on_two_ranks(project, *overrides):
    """What the ranks print for an XP that ends them both, with a message and no traceback."""
    ranks = project.start_ranks(2, [overrides])
    assert 0 not in [rank.wait() for rank in ranks]
    status = orchestrator.info(overrides=overrides, project=project.root)
    assert status.state == "failed"
    assert not status.exit_record.traceback
    return "".join(rank.output.read_text() for rank in ranks)
