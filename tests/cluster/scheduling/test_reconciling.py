"""What happens to real jobs when a grid is edited, or an XP's records are damaged."""

import pytest
from in_process import orch
from support import live_jobs

from orchestrator import run_grid

pytestmark = pytest.mark.parametrize("anywhere", ["local", "slurm"], indirect=True)


def submit(grid, **options):
    return run_grid(grid, monitor=False, silent=True, **options)


def test_dropping_replacing_and_clearing_leave_one_job_for_each_wanted_xp(anywhere, held):
    held.grid("g", "launcher(x=1)\nlauncher(x=2)")
    kept, dropped = submit("g")
    held.grid("g", "launcher(x=1)")
    job_ids = {kept.job_id}
    for options in ({"replace": True}, {"clear": True, "yes": True}):
        job_ids.add(submit("g", **options)[0].job_id)
        jobs = live_jobs(held, anywhere)
        assert (jobs[kept.sig], jobs[dropped.sig]) == (1, 0)
    assert len(job_ids) == 3


@pytest.mark.parametrize("name", ["xp.json", "attempts/1/attempt.json"])
def test_the_job_of_a_damaged_xp_is_cancelled_and_not_doubled(anywhere, held, name):
    held.grid("g", "launcher(x=1)\nlauncher(x=2)")
    cancelled, cleared = submit("g")
    for status in (cancelled, cleared):
        (status.folder / name).write_text("{")
    assert cancelled.sig in orch("cancel", cancelled.sig).stdout
    orch("grid", "g", "1", "--clear", "--yes", "--no-monitoring")
    jobs = live_jobs(held, anywhere)
    assert (jobs[cancelled.sig], jobs[cleared.sig]) == (0, 1)
