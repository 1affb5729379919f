"""Running fixtures/feeding.py, and reading back which samples it trained on."""

import json
import shutil
from itertools import groupby

import yaml
from support import FIXTURES

import orchestrator

EVERYTHING = list(range(100))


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
    """Run these lists of overrides in turn. Returns a function that finds an XP by some of its own."""
    assert [process.wait() for process in project.start_ranks(ranks, runs)] == [0] * ranks
    statuses = orchestrator.status(project=project.root)

    def find(*overrides):
        [found] = [status for status in statuses if set(overrides) <= set(status.overrides)]
        return found

    return find
