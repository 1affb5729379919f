import subprocess
import sys

SCRIPT = """
import sys
from orchestrator import Solver
assert not {"wandb", "tensorboard"} & set(sys.modules)

import flashy.loggers
flashy.loggers.TensorboardLogger("events").log_metrics("train", {"loss": 1.0}, step=1)
assert flashy.loggers.wandb.wandb.init is sys.modules["wandb"].init
"""


def test_flashys_own_trackers_load_only_when_used(tmp_path):
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
    assert list(tmp_path.glob("events/events.out.tfevents.*"))
