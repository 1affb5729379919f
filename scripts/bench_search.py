"""Compare a search with ASHA, on the local back end, with random search and Ray Tune's ASHA.

Every trial notes each of its epochs in one file, from which all the figures follow. Ray runs in a
network namespace that has only loopback, which takes root.
"""

import argparse
import json
import math
import os
import pickle
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"
import bench_search_model as model

PLACES = 4
RANDOM_TRIALS = 30
BUDGET = RANDOM_TRIALS * model.EPOCHS
GRID = """\
import optuna
from bench_search import space
from orchestrator import Explorer

@Explorer
def explorer(launcher):
    sampler = optuna.samplers.TPESampler(seed={seed})
    launcher.search(
        space, "valid.loss", mode="min", trials={trials}, parallel={parallel}, prune="asha",
        sampler=sampler,
    )
"""
IN_NAMESPACE = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


def noted_epochs(values: dict, state: dict, notes: str, seconds: float) -> Iterator[float]:
    """Train, and append a line to `notes` for each epoch."""
    start = time.time()
    for loss in model.train(values, state, seconds):
        note = {"start": start, "end": time.time(), "epoch": state["epoch"], "loss": loss}
        with open(notes, "a") as file:
            file.write(f"{json.dumps(note)}\n")
        yield loss
        start = time.time()


def space(trial) -> dict:
    suggest = {float: trial.suggest_float, int: trial.suggest_int}
    return {
        name: suggest[type(low)](name, low, high, log=True)
        for name, (low, high) in model.RANGES.items()
    }


def train_in_orch(cfg) -> None:
    """The project's `main`, which saves after each epoch and resumes."""
    import orchestrator

    checkpoint = Path(os.environ["ORCH_METRICS"]).parents[2] / "checkpoint.pkl"
    values = {name: cfg[name] for name in model.RANGES}
    has_saved = checkpoint.exists()
    state = pickle.loads(checkpoint.read_bytes()) if has_saved else model.initial_state(values)
    for loss in noted_epochs(values, state, cfg.notes, cfg.seconds):
        checkpoint.write_bytes(pickle.dumps(state))
        orchestrator.log_epoch({"valid": {"loss": loss}}, epoch=state["epoch"])


def run_orch(folder: Path, seed: int, trials: int, seconds: float, queued: int = 0) -> None:
    """Launch the search, and wait for it with no `orch` command running."""
    for name in ("config", "grids"):
        (folder / name).mkdir()
    for module in (__file__, model.__file__):
        shutil.copy(module, folder)
    config = dict.fromkeys(model.RANGES) | {"notes": f"{folder}/notes.log", "seconds": seconds}
    (folder / "config/config.yaml").write_text(json.dumps(config | {"slurm": {"gpus": 0}}))
    (folder / "pyproject.toml").write_text('[tool.orch]\nmain = "bench_search:train_in_orch"\n')
    text = GRID.format(seed=seed, trials=trials, parallel=PLACES + queued)
    (folder / "grids/search.py").write_text(text)
    variables = {"ORCH_LOCAL_CPUS": str(PLACES), "XDG_STATE_HOME": f"{folder}/.state"}
    grid = [sys.executable, "-m", "orchestrator", "grid", "search", "--backend=local"]
    for flags in (["--no-monitoring"], []):
        subprocess.run(
            [*grid, *flags], cwd=folder, env=os.environ | variables, check=True, capture_output=True
        )
        while any(folder.glob("outputs/launches/*/search/launch.json")):
            time.sleep(0.5)


def run_random(folder: Path, seed: int, trials: int, seconds: float) -> None:
    """Train each of some random points to the end, one after another and without any pause."""
    generator = random.Random(seed)
    for _ in range(RANDOM_TRIALS):
        values = {
            name: type(low)(low * (high / low) ** generator.random())
            for name, (low, high) in model.RANGES.items()
        }
        list(noted_epochs(values, model.initial_state(values), f"{folder}/notes.log", 0))


def run_ray(folder: Path, seed: int, trials: int, seconds: float) -> None:
    """Run `tune_with_ray` where Ray can't ask any cloud who it is."""
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    variables = {
        "HOME": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "PYTHONPATH": str(Path(__file__).resolve().parent),
    }
    call = (
        f"from bench_search import *; tune_with_ray({str(folder)!r}, {seed}, {trials}, {seconds})"
    )
    command = [*IN_NAMESPACE, sys.executable, "-c", call]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)


def tune_with_ray(folder: str, seed: int, trials: int, seconds: float) -> None:
    """Ray Tune's default ASHA with orch's sampler. It keeps its processes from trial to trial."""
    import optuna
    import ray
    from ray import tune
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search.optuna import OptunaSearch

    def train(values: dict) -> None:
        state = model.initial_state(values)
        for loss in noted_epochs(values, state, f"{folder}/notes.log", seconds):
            tune.report({"loss": loss})

    ray.init(
        "local",
        num_cpus=PLACES,
        include_dashboard=False,
        object_store_memory=10**8,
        _node_ip_address="127.0.0.1",
        _temp_dir=f"{folder}/r",
    )
    draw = {float: tune.loguniform, int: tune.lograndint}
    ranges = {name: draw[type(low)](low, high) for name, (low, high) in model.RANGES.items()}
    settings = tune.TuneConfig(
        metric="loss",
        mode="min",
        num_samples=trials,
        scheduler=ASHAScheduler(max_t=model.EPOCHS),
        search_alg=OptunaSearch(sampler=optuna.samplers.TPESampler(seed=seed)),
        max_concurrent_trials=PLACES,
        reuse_actors=True,
    )
    run = tune.RunConfig(storage_path=f"{folder}/results", verbose=0)
    tune.Tuner(train, param_space=ranges, tune_config=settings, run_config=run).fit()
    ray.shutdown()


@dataclass
class Search:
    """The epochs of one search, in the order in which they ended."""

    epochs: list[dict]

    def best_after(self, spent: int) -> float:
        """The lowest final loss of the trials that had completed after so many epochs in all."""
        finals = [note["loss"] for note in self.epochs[:spent] if note["epoch"] == model.EPOCHS]
        return min(filter(math.isfinite, finals), default=math.inf)

    def idle_share(self, until_last_trial: bool) -> float:
        """The share of the places' time without an epoch in it. A job's start counts as idle."""
        starts = [note["start"] for note in self.epochs if note["epoch"] == 1]
        end = max(starts) if until_last_trial else self.epochs[-1]["end"]
        busy = sum(max(0, min(note["end"], end) - note["start"]) for note in self.epochs)
        return 1 - busy / (PLACES * (end - min(starts)))


RUNS = {
    "random": run_random,
    "orch": run_orch,
    "orch-queued": partial(run_orch, queued=PLACES),
    "ray": run_ray,
}


def measure(name: str, seed: int, options: argparse.Namespace) -> Search:
    with tempfile.TemporaryDirectory(prefix="search") as folder:
        RUNS[name](Path(folder), seed, options.trials, options.epoch_seconds)
        notes = map(json.loads, Path(folder, "notes.log").read_text().splitlines())
        search = Search(sorted(notes, key=lambda note: note["end"]))
    best = search.best_after(len(search.epochs))
    print(f"{name}, seed {seed}: {best:.3f} in {len(search.epochs)} epochs", flush=True)
    return search


def report(name: str, searches: list[Search]) -> None:
    print(f"\n{name}: {statistics.mean(len(search.epochs) for search in searches):.0f} epochs")
    for spent in (BUDGET // 6, BUDGET // 4, BUDGET // 3, BUDGET):
        losses = sorted(search.best_after(spent) for search in searches)
        spread = f"from {losses[0]:.3f} to {losses[-1]:.3f}"
        print(f"  best loss within {spent} epochs: {statistics.fmean(losses):.3f}, {spread}")
    if name != "random":
        for until_last_trial, when in ((True, "until the last trial starts"), (False, "in all")):
            idle = statistics.mean(search.idle_share(until_last_trial) for search in searches)
            print(f"  places idle {when}: {idle:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--trials", type=int, default=48)
    parser.add_argument("--epoch-seconds", type=float, default=0.2, help="How long an epoch lasts.")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    options = parser.parse_args()
    for name in options.only:
        report(name, [measure(name, seed, options) for seed in range(options.seeds)])


if __name__ == "__main__":
    main()
