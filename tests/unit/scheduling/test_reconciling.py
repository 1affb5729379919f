"""What happens to jobs when a grid is edited."""

import io
import sys
from collections import Counter

import pytest
from in_process import files_under, orch

import orchestrator
from orchestrator import run_grid


def submit(grid):
    return run_grid(grid, monitor=False, silent=True)


def live_jobs(scheduler):
    return Counter(job.sig for job in scheduler.live)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_running_xp_that_was_dropped_is_cancelled_on_request_unless_another_grid_wants_it(
    fake_backend, plain, monkeypatch
):
    plain.grid("a", "launcher(x=1)\nlauncher(x=2)")
    plain.grid("b", "launcher(x=2)")
    dropped, shared = submit("a")
    submit("b")
    for job in fake_backend.live:
        job.start()
    plain.grid("a", "pass")
    told = orch("grid", "a").stderr
    assert f"{dropped.sig}  job {dropped.job_id}  x=1" in told
    assert "left alone: add --yes" in told
    assert shared.sig not in told
    monkeypatch.setattr(sys, "stdin", Terminal("n\ny\n"))
    assert "Go ahead? [y/N]" in orch("grid", "a").stderr
    assert plain.states() == ["running", "running"]
    orch("grid", "a")
    expected = {dropped.sig: "cancelled", shared.sig: "running"}
    assert {status.sig: status.state for status in plain.statuses()} == expected
    plain.grid("b", "pass")
    orch("grid", "b", "--yes")
    assert plain.states() == ["cancelled", "cancelled"]


def test_a_pending_xp_that_was_dropped_is_cancelled_and_comes_back(fake_backend, plain):
    plain.grid("g", "launcher(x=1)\nlauncher(x=2)")
    kept, dropped = submit("g")
    orch("grid", "g", "x=1", "--no-monitoring")
    plain.grid("g", "launcher(x=1)")
    assert (
        f"Would cancel what the grid has dropped: {dropped.sig}"
        in orch("grid", "g", "--dry-run").stderr
    )
    other = plain.write("outputs/grids/other.json", "{")
    assert "left alone until `orch grid other`" in orch("grid", "g", "--no-monitoring").stderr
    assert live_jobs(fake_backend)[dropped.sig] == 1
    other.unlink()
    submit("g")
    assert live_jobs(fake_backend)[dropped.sig] == 0
    plain.grid("g", "launcher(x=1)\nlauncher(x=2)")
    assert [(s.state, s.job_id == kept.job_id) for s in submit("g")] == [
        ("pending", True),
        ("pending", False),
    ]


@pytest.mark.parametrize("ending", ["1 / 0", "raise SystemExit", "launcher(y=1)"])
def test_a_grid_file_that_raises_changes_nothing(fake_backend, plain, ending):
    plain.grid("g", "launcher(x=1)")
    submit("g")
    plain.grid("g", f"launcher(x=2)\n{ending}")
    jobs, grids = live_jobs(fake_backend), files_under(plain.root / "outputs/grids")
    orch("grid", "g", "--yes", "--clear", status=2)
    assert (live_jobs(fake_backend), files_under(plain.root / "outputs/grids")) == (jobs, grids)


def test_clear_lists_what_would_go_and_asks(fake_backend, plain, monkeypatch):
    plain.grid("g", "launcher(x=1)")
    [old] = submit("g")
    assert (
        f"{old.sig}  pending  x=1"
        in orch("grid", "g", "--clear", "--no-monitoring", status=2).stderr
    )
    assert plain.statuses("g")[0].job_id == old.job_id
    monkeypatch.setattr(sys, "stdin", Terminal("yes\n"))
    orch("grid", "g", "--clear", "--no-monitoring")
    assert plain.statuses("g")[0].job_id != old.job_id
    assert live_jobs(fake_backend)[old.sig] == 1


def test_changed_slurm_settings_are_reported_with_the_flag_that_applies_them(fake_backend, plain):
    plain.grid("g", "launcher.slurm(time=5, exclude=['node1'])(x=1)")
    [old] = submit("g")
    assert "keeps the settings" not in orch("grid", "g", "--no-monitoring").stderr
    plain.grid("g", "launcher.slurm(time=9, exclude=['node1'])(x=1)")
    told = orch("grid", "g", "--no-monitoring").stderr
    assert (
        f"The job of {old.sig} keeps the settings that it was submitted with: "
        "slurm.time was 5 and is now 9." in told
    )
    assert "--replace" in told
    assert plain.statuses("g")[0].job_id == old.job_id
    assert "keeps the settings" not in orch("grid", "g", "--no-monitoring", "--replace").stderr
    assert plain.statuses("g")[0].attempt.spec.resources["time"] == 9
    assert live_jobs(fake_backend)[old.sig] == 1


def test_no_means_no_for_a_job_that_starts_while_the_question_is_open(
    fake_backend, plain, monkeypatch
):
    plain.grid("g", "launcher(x=1)\nlauncher(x=2)")
    submit("g")
    fake_backend.job("x=1").start()
    seen = []

    class Slow(Terminal):
        def readline(self):
            seen.append(plain.states())
            return "n"

    monkeypatch.setattr(sys, "stdin", Slow())
    plain.grid("g", "pass")
    orch("grid", "g")
    assert seen == [["running", "cancelled"]] == [plain.states()]


def test_clearing_one_xp_asks_on_a_terminal_and_spares_a_job_in_a_script(
    fake_backend, plain, monkeypatch
):
    [old] = orchestrator.launch(["x=1"])
    assert "With --yes, --clear stops it" in orch("run", "x=1", "--clear", status=2).stderr
    monkeypatch.setattr(sys, "stdin", Terminal("n\nn\n"))
    for command in ("run", "launch"):
        assert f"{old.sig}  pending" in orch(command, "x=1", "--clear", status=2).stderr
    assert orchestrator.info(old.sig).job_id == old.job_id


def test_a_claim_made_on_an_old_view_of_a_cleared_xp_fails(fake_backend, plain):
    plain.grid("g", "launcher(x=1)")
    [old] = submit("g")
    [new] = run_grid("g", monitor=False, silent=True, clear=True, yes=True)
    assert new.xp.claim(old.attempt.spec, after=old.attempt) is None
    assert not old.attempt.record_job("1")
    assert plain.statuses("g")[0].job_id == new.job_id
