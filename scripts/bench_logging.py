"""Time logging a step, against MLflow's `log_metrics` on SQLite, and reading a million steps.

The two take turns in short blocks within one real job, with the same metrics, so that both meet the
same noise. The folder is made under TMPDIR, so set that to measure another disk.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import orchestrator
from orchestrator.experiment.steps import StepReader, StepWriter, read_steps
from orchestrator.worker.context import current_run

NAMES = [
    "loss",
    "accuracy",
    "lr",
    "grad_norm",
    "samples_per_second",
    "weight_per_second",
    "host_memory_gb",
]
STEPS = 50


def metrics():
    return {name: random.random() for name in NAMES}


def race(cfg):
    """The job's `main`: log the same steps with both, and print the times."""
    import mlflow

    run = current_run()
    buffered, with_fsync, theirs = [], [], []
    mlflow.set_tracking_uri(f"sqlite:///{Path('mlflow.db').resolve()}")
    with mlflow.start_run() as tracked:
        for first in range(0, cfg.rounds * STEPS, STEPS):
            block = [(step, metrics()) for step in range(first, first + STEPS)]
            started = time.perf_counter()
            for step, values in block:
                orchestrator.log_step(step, values)
            middle = time.perf_counter()
            run.recorder.sync()  # Otherwise a thread does it once a second, in the other's time.
            synced = time.perf_counter()
            for step, values in block:
                mlflow.log_metrics(values, step)
            theirs.append((time.perf_counter() - synced) / STEPS)
            buffered.append((middle - started) / STEPS)
            with_fsync.append((synced - started) / STEPS)
    stored = mlflow.MlflowClient().get_metric_history(tracked.info.run_id, "loss")
    losses = [point.value for point in sorted(stored, key=lambda point: point.step)]
    assert losses == list(read_steps(run.xp.folder)["loss"].values)
    print(
        f"MLflow {mlflow.__version__} log_metrics, {len(NAMES)} metrics: "
        f"{statistics.median(theirs) * 1e6:,.0f} µs"
    )
    for label, times in (
        ("log_step", buffered),
        (f"with an fsync every {STEPS} steps", with_fsync),
    ):
        low, median, high = statistics.quantiles(
            [peer / ours for ours, peer in zip(times, theirs, strict=True)]
        )
        print(
            f"orch {label}: {statistics.median(times) * 1e6:,.1f} µs; ratio 1/{median:.0f} "
            f"(quartiles 1/{low:.0f} to 1/{high:.0f}; target: at most 1/20)"
        )


def read(folder, count):
    """Write `count` steps, and time reading them all, and then only 100 more."""
    attempt = folder / "attempts" / "1"
    attempt.mkdir(parents=True)
    writer, reader = StepWriter(attempt, 0), StepReader(folder)
    for step in range(1, count + 1):
        # Rounded, as a solver's are.
        writer.write(step, {name: round(value, 9) for name, value in metrics().items()})
    writer.flush()
    started = time.perf_counter()
    reader.refresh()
    whole = time.perf_counter() - started
    for step in range(count + 1, count + 101):
        writer.write(step, metrics())
    writer.close()
    started = time.perf_counter()
    reader.refresh()
    later = time.perf_counter() - started
    assert all(len(reader.series[name]) == count + 100 for name in NAMES)
    size = writer.path.stat().st_size / 1e6
    print(
        f"Reading {count:,} steps ({size:,.0f} MB): {whole:.2f} s; 100 more: {later * 1e3:.1f} ms"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rounds",
        type=int,
        default=20,
        help=f"how many blocks of {STEPS} steps each takes (from 2)",
    )
    parser.add_argument("--read", type=int, default=1_000_000, help="how many steps to read back")
    options = parser.parse_args()
    os.environ.pop("ORCH_DIR", None)
    os.environ.update(
        MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true", MLFLOW_LOGGING_LEVEL="WARNING"
    )
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        (root / "pyproject.toml").write_text(f'[tool.orch]\nmain = "{Path(__file__).stem}:race"\n')
        (root / "config").mkdir()
        (root / "config/config.yaml").write_text(
            f"rounds: {max(2, options.rounds)}\nlogging: {{level: ERROR}}\n"
        )
        status = orchestrator.run([], project=root)
        if status.state != "completed":
            return status.exit_record.traceback or status.exit_record.message
        read(root / "long", options.read)
    return 0


if __name__ == "__main__":
    sys.exit(main())
