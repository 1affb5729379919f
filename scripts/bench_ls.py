"""Time `orch ls --where --sort` against MLflow's `search_runs` on SQLite, as whole commands."""

import argparse
import os
import random
import re
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from unittest import mock

import bench_tree
from bench_commands import ORCH, Shell, in_turns
from bench_projects import EPOCHS, orch_project

from orchestrator.experiment import files
from orchestrator.experiment.config import leaves
from orchestrator.experiment.history import flatten
from orchestrator.experiment.inputs import Inputs
from orchestrator.util import records

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests" / "helpers"))
from made_up import Shelf

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true")
WHERE = "optim.lr<1e-3 and state==completed"
# MLflow compares parameters as text only, so the runs have their learning rate as a metric too.
SEARCH = """\
import sys
from mlflow import MlflowClient

runs = MlflowClient("sqlite:///mlflow.db").search_runs(
    ["0"],
    "metrics.lr < 0.001 and attributes.status = 'FINISHED'",
    order_by=["metrics.`valid.loss` ASC"],
    max_results=int(sys.argv[1]),
)
for run in runs:
    print(run.info.run_name, run.data.params["optim.lr"], run.data.metrics["valid.loss"])
"""


def history(number: int) -> list[dict]:
    noise = random.Random(number).random
    return [
        {
            stage: {"loss": 3 / epoch**0.5 + noise(), "accuracy": noise(), "duration": 60 + noise()}
            for stage in ("train", "valid")
        }
        for epoch in range(1, EPOCHS + 1)
    ]


def add_run(
    database: sqlite3.Connection, sig: str, state: str, config: dict, epochs: list[dict]
) -> None:
    """Insert the rows that MLflow's client would. For 10,000 runs it takes most of an hour."""
    run, now = sig * 4, int(time.time() * 1000)
    database.execute(
        "insert into runs (run_uuid, name, source_type, status, start_time, end_time, "
        "lifecycle_stage, artifact_uri, user_id, experiment_id) values (?, ?, 'LOCAL', ?, ?, ?, "
        "'active', 'none', 'bench', 0)",
        (run, sig, "FINISHED" if state == "completed" else "FAILED", now, now),
    )
    parameters = [(key, str(value), run) for key, value in leaves(config)]
    database.executemany("insert into params (key, value, run_uuid) values (?, ?, ?)", parameters)
    epochs = [*map(flatten, epochs[:-1]), flatten(epochs[-1]) | {"lr": config["optim"]["lr"]}]
    for table, first in (("metrics", 0), ("latest_metrics", len(epochs) - 1)):
        database.executemany(
            f"insert into {table} (key, value, timestamp, step, is_nan, run_uuid) values (?, ?, "
            "?, ?, 0, ?)",
            [
                (key, value, now, step, run)
                for step in range(first, len(epochs))
                for key, value in epochs[step].items()
            ],
        )


def fill(root: Path, size: int) -> None:
    """Make the same runs as XP folders and in MLflow's database."""
    from mlflow import MlflowClient

    MlflowClient(f"sqlite:///{root}/mlflow.db").search_experiments()  # It makes its tables.
    shelf = Shelf(orch_project(root, []))
    with closing(sqlite3.connect(root / "mlflow.db")) as database, database, mock.patch("os.fsync"):
        database.execute("pragma cache_size = -2000000")
        for number in range(size):
            state, epochs = "failed" if number % 20 == 7 else "completed", history(number)
            xp = shelf.add(*bench_tree.overrides(number), history=epochs, state=state)
            records.write(xp.folder / files.INPUTS, Inputs())
            add_run(database, xp.sig, state, xp.frozen_config(), epochs)
    os.sync()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--xps", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=5, help="To take the median.")
    parser.add_argument(
        "--keep", type=Path, help="Make the runs in this folder, or use those that it has."
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="orch-bench-") as folder:
        root = (options.keep or Path(folder, "project")).resolve()
        if not root.exists():
            root.mkdir(parents=True)
            fill(root, options.xps)
        run = partial(Shell(Path(folder), None, cpu_time=False).run, root)
        print("| Rows | MLflow | orch | Result | Target |\n|---|---|---|---|---|")
        for rows, limit in (("The best 20", 20), ("All that match", 50_000)):
            commands = (
                partial(run, sys.executable, "-c", SEARCH, str(limit)),
                partial(
                    run, ORCH, "ls", "--where", WHERE, "--sort", "valid.loss", "--limit", str(limit)
                ),
            )
            in_turns(1, *commands)  # Fills the page cache.
            mlflow, orch = in_turns(options.rounds, *commands)
            theirs, ours = (
                re.findall(r"(?m)^[0-9a-f]{8}\b", result.output)[-15:] for result in (mlflow, orch)
            )
            if not ours or ours != theirs:
                raise SystemExit(f"The answers differ:\n{mlflow.output}\n{orch.output}")
            figures = (f"{result.seconds:.2f} s" for result in (mlflow, orch))
            print(
                f"| {rows} | {' | '.join(figures)} | {mlflow.seconds / orch.seconds:.1f} times "
                "faster | Faster |"
            )


if __name__ == "__main__":
    main()
