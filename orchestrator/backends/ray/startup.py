"""What each of the processes that Ray Train starts for a job runs first. It takes a third off their imports."""

import gc
import os

from ...util.memory import leave_out

LEFT_OUT = "ORCH_JOB_LEFT_OUT"


def prepare() -> None:
    gc.set_threshold(100_000)
    leave_out(os.environ.get(LEFT_OUT, "").split())
