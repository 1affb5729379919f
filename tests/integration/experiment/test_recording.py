"""Logging from a project's own `main`, in real processes."""

import signal

from support import wait_for

from orchestrator.experiment.media import list_media
from orchestrator.experiment.steps import (
    read_steps,
)


def points(series):
    return list(zip(series.steps, series.values, strict=True))


MAIN = """
    import os, signal, sys, time
    import orchestrator

    def main(cfg):
        rank, first = int(os.environ["RANK"]), int(os.environ["FIRST"])
        for step in range(first, first + 4):
            orchestrator.log_step(step, {"first": first, f"rank{rank}": 1})
            orchestrator.log_text("train", "../../note", f"{first} on rank {rank}")
        assert not {"torch", "numpy"} & set(sys.modules)
        if os.environ["END"]:
            os.kill(os.getpid(), getattr(signal, os.environ["END"]))
            time.sleep(600)
"""


def test_a_main_loses_no_step_to_a_kill_or_a_stop(plain):
    plain.write("plain.py", MAIN)
    plain.orch("run", env={"FIRST": "0", "END": "SIGKILL"}, status=-signal.SIGKILL)
    plain.orch("run", env={"FIRST": "4", "END": "SIGTERM"}, status=1)
    shared = {
        "FIRST": "7",
        "END": "",
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "LOCAL_RANK": "0",
    }
    leader = plain.start("run", env=shared | {"RANK": "0"})
    wait_for(lambda: list(plain.root.glob("outputs/xps/*/attempts/3/pulse.json")))
    plain.orch("run", env=shared | {"RANK": "1"})
    assert leader.wait(180) == 0
    [status] = plain.statuses()
    assert status.attempt.heartbeat().ranks == 2
    expected, series = [0] * 4 + [4] * 3 + [7] * 4, read_steps(status.folder)
    assert (list(series), points(series["first"])) == (
        ["first", "rank0"],
        list(enumerate(expected)),
    )
    media = list_media(status.folder)
    assert [(item.step, item.path.read_text()) for item in media] == [
        (step, f"{first} on rank 0") for step, first in enumerate(expected)
    ]
    assert {(item.key, item.path.parent.name) for item in media} == {("../../note", "media")}
