"""Large grids: arrays, and the site's limits."""

from collections import Counter

import pytest
from in_process import orch
from support import live_jobs, wait_for

from orchestrator import run_grid

HELD_BACK = "held back by the site's submit limit"


@pytest.fixture
def roomy(anywhere, request):
    """A cluster of its own, since Slurm lists ended jobs for minutes to every test that asks."""
    if anywhere == "slurm":
        request.getfixturevalue("lone_slurm")


@pytest.mark.parametrize(
    ("anywhere", "sizes"), [("local", [110]), ("slurm", [1001, 99])], indirect=["anywhere"]
)
def test_a_large_grid_has_one_job_for_each_xp(anywhere, roomy, held, sizes):
    held.grid("g", f"for x in range({sum(sizes)}):\n    launcher(x=x)")
    statuses = run_grid("g", monitor=False, silent=True)
    assert Counter(status.state for status in statuses) == {"pending": sum(sizes)}
    arrays = Counter(status.job_id.partition("_")[0] for status in statuses)
    assert list(arrays.values()) == sizes
    jobs = live_jobs(held, anywhere)
    assert {jobs[status.sig] for status in statuses} == {1}
    assert "Nothing to submit" in orch("grid", "g", "--no-monitoring").stderr
    assert live_jobs(held, anywhere) == jobs
    spared = statuses.pop(50)
    orch("grid", "g", f"!{spared.sig}", "--cancel")
    assert set(live_jobs(held, anywhere)) & {status.sig for status in (spared, *statuses)} == {
        spared.sig
    }


@pytest.fixture
def limited(own_cluster):
    """A cluster that lets the user have three jobs, and starts none until `main` is up."""
    cluster = own_cluster("AccountingStorageEnforce=limits")
    cluster.run("sacctmgr", "--immediate", "modify", "user", "root", "set", "MaxSubmitJobs=3")
    wait_for(
        lambda: "MaxSubmitJobs=3" in cluster.run("scontrol", "show", "assoc_mgr", "flags=assoc")
    )
    cluster.run("scontrol", "update", "PartitionName=main", "State=DOWN")
    return cluster


@pytest.mark.usefixtures("attended")
def test_at_a_submit_limit_the_queue_is_topped_up(limited, plain):
    plain.grid("g", "for x in range(7):\n    launcher(x=x)")
    done = orch("grid", "g", "--no-monitoring")
    assert "Submitted 3 XPs" in done.stderr
    assert f"4 XPs {HELD_BACK}" in done.stderr
    assert f"4 new: {HELD_BACK}" in orch("status").stdout
    assert "Submitted" not in orch("grid", "g", "--no-monitoring").stderr

    first, *_, last = plain.statuses("g")
    orch("cancel", first.sig, last.sig)
    assert "Submitted 1 XP" in orch("grid", "g", "--no-monitoring").stderr
    assert plain.states("g") == ["cancelled", *["pending"] * 3, "new", "new", "cancelled"]

    watcher = plain.start("grid", "g")
    wait_for(lambda: f"2 XPs {HELD_BACK}" in watcher.output.read_text())
    plain.write("plain.py", "raise SystemExit('edited while the grid was watched')")
    limited.run("scontrol", "update", "PartitionName=main", "State=UP")
    assert watcher.wait() == 1
    assert "more XP" in watcher.output.read_text()
    assert plain.states("g") == ["cancelled", *["completed"] * 5, "cancelled"]
    assert [len(status["attempts"]) for status in plain.statuses("g")[1:-1]] == [1] * 5


def test_a_controller_that_is_full_and_small_arrays(own_cluster, plain):
    cluster = own_cluster("--no-accounting", "MaxJobCount=8", "MaxArraySize=3", "MinJobAge=2")
    cluster.run("scontrol", "update", "PartitionName=main", "State=DOWN")
    plain.grid("g", "for x in range(9):\n    launcher(x=x)")
    assert HELD_BACK in orch("grid", "g", "--no-monitoring").stderr
    statuses = plain.statuses("g")
    queued = [status for status in statuses if status.state == "pending"]
    assert 3 < len(queued) < 9
    assert max(Counter(status.job_id.partition("_")[0] for status in queued).values()) == 3
    assert live_jobs(plain, "slurm") == dict.fromkeys((status.sig for status in queued), 1)
    assert {status.reason for status in statuses if status not in queued} == {HELD_BACK}
