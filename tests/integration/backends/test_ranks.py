"""The rank launcher."""

import os
import signal
import sys

import pytest

from orchestrator.backends import ranks
from orchestrator.backends.ranks import RankProcesses, first_failure, single_machine_environments


def start(*scripts):
    """A rank for each script, in bash."""
    cases = " ".join(f"{rank}) {script} ;;" for rank, script in enumerate(scripts))
    environments = single_machine_environments(len(scripts), os.environ)
    return RankProcesses(["bash", "-c", f"case $RANK in {cases} esac"], environments)


def test_ranks_get_the_variables_that_torchrun_would_set():
    first, second = single_machine_environments(2, {"KEPT": "1", "RANK": "7"})
    assert (first["RANK"], second["RANK"], second["LOCAL_RANK"]) == ("0", "1", "1")
    assert (second["WORLD_SIZE"], second["GROUP_RANK"], second["KEPT"]) == ("2", "0", "1")
    for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"):
        assert first[name] == second[name]


def test_when_one_rank_dies_the_others_are_stopped_and_it_is_blamed():
    with start("exec sleep 600", "kill -KILL $$", "true") as group:
        failures = group.wait(should_stop=lambda: False)
    assert failures == {1: -signal.SIGKILL, 0: -signal.SIGTERM}
    assert first_failure(failures, was_oom_kill=False).message == "Rank 1 was killed by SIGKILL."
    assert first_failure(failures, was_oom_kill=True).reason == "host out of memory"


def test_a_rank_that_outlasts_a_failure_is_killed_and_not_blamed(monkeypatch):
    monkeypatch.setattr(ranks, "KILL_WAIT_SECONDS", 0.2)
    deaf = "trap '' TERM; touch ready; exec sleep 600"
    with start(deaf, "until [ -e ready ]; do sleep 0.01; done; exit 3") as group:
        assert group.wait(should_stop=lambda: False) == {1: 3}
    assert group.poll(0) == [-signal.SIGKILL, 3]


def test_ranks_that_are_asked_to_stop_take_as_long_as_they_need(monkeypatch):
    monkeypatch.setattr(ranks, "KILL_WAIT_SECONDS", 0)
    saving = "trap 'sleep 0.3; exit 0' TERM; touch ready; while :; do sleep 0.01; done"
    with start(saving) as group:
        assert group.wait(should_stop=lambda: os.path.exists("ready")) == {}


def test_a_command_that_cannot_start_is_an_error():
    with pytest.raises(FileNotFoundError):
        RankProcesses([f"{sys.executable}.missing"], [{}])
