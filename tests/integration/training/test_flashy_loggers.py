"""flashy's own trackers."""

import subprocess
import sys

SCRIPT = """
from orchestrator import Solver
import flashy.loggers

flashy.loggers.TensorboardLogger("events").log_metrics("train", {"loss": 1.0}, step=1)
assert flashy.loggers.wandb.wandb is None
"""


def test_a_broken_tracker_stops_neither_a_solver_nor_another_tracker(tmp_path):
    (tmp_path / "wandb.py").write_text("raise TypeError('Descriptors cannot be created directly.')")
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
    assert list(tmp_path.glob("events/events.out.tfevents.*"))
