"""What happens to jobs when a grid is edited."""

import io
import sys

import pytest
from in_process import files_under, orch
from support import live_jobs, wait_for

import orchestrator
from orchestrator import run_grid


def submit(grid):
    return run_grid(grid, monitor=False, silent=True)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_running_xp_that_was_dropped_is_cancelled_on_request_unless_another_grid_wants_it(
    anywhere, plain, monkeypatch
):
    plain.grid("a", "launcher(x=1, gate='go')\nlauncher(x=2, gate='go')")
    plain.grid("b", "launcher(x=2, gate='go')")
    dropped, shared = submit("a")
    submit("b")
    wait_for(lambda: plain.states("a") == ["running", "running"])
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
    wait_for(lambda: {status.sig: status.state for status in plain.statuses()} == expected)
    plain.grid("b", "pass")
    orch("grid", "b", "--yes")
    wait_for(lambda: plain.states() == ["cancelled", "cancelled"])


def test_a_pending_xp_that_was_dropped_is_cancelled_and_comes_back(anywhere, held):
    held.grid("g", "launcher(x=1)\nlauncher(x=2)")
    kept, dropped = submit("g")
    orch("grid", "g", "x=1", "--no-monitoring")
    held.grid("g", "launcher(x=1)")
    assert (
        f"Would cancel what the grid has dropped: {dropped.sig}"
        in orch("grid", "g", "--dry-run").stderr
    )
    other = held.write("outputs/grids/other.json", "{")
    assert "left alone until `orch grid other`" in orch("grid", "g", "--no-monitoring").stderr
    assert live_jobs(held, anywhere)[dropped.sig] == 1
    other.unlink()
    submit("g")
    assert live_jobs(held, anywhere)[dropped.sig] == 0
    held.grid("g", "launcher(x=1)\nlauncher(x=2)")
    assert [(s.state, s.job_id == kept.job_id) for s in submit("g")] == [
        ("pending", True),
        ("pending", False),
    ]


@pytest.mark.parametrize("ending", ["1 / 0", "raise SystemExit", "launcher(y=1)"])
def test_a_grid_file_that_raises_changes_nothing(anywhere, held, ending):
    held.grid("g", "launcher(x=1)")
    submit("g")
    held.grid("g", f"launcher(x=2)\n{ending}")
    jobs, grids = live_jobs(held, anywhere), files_under(held.root / "outputs/grids")
    orch("grid", "g", "--yes", "--clear", status=2)
    assert (live_jobs(held, anywhere), files_under(held.root / "outputs/grids")) == (jobs, grids)


def test_clear_lists_what_would_go_and_asks(anywhere, held, monkeypatch):
    held.grid("g", "launcher(x=1)")
    [old] = submit("g")
    assert (
        f"{old.sig}  pending  x=1"
        in orch("grid", "g", "--clear", "--no-monitoring", status=2).stderr
    )
    assert held.statuses("g")[0].job_id == old.job_id
    monkeypatch.setattr(sys, "stdin", Terminal("yes\n"))
    orch("grid", "g", "--clear", "--no-monitoring")
    assert held.statuses("g")[0].job_id != old.job_id
    assert live_jobs(held, anywhere)[old.sig] == 1


def test_changed_slurm_settings_are_reported_with_the_flag_that_applies_them(anywhere, held):
    held.grid("g", "launcher.slurm(time=5, exclude=['node1'])(x=1)")
    [old] = submit("g")
    assert "keeps the settings" not in orch("grid", "g", "--no-monitoring").stderr
    held.grid("g", "launcher.slurm(time=9, exclude=['node1'])(x=1)")
    told = orch("grid", "g", "--no-monitoring").stderr
    assert (
        f"The job of {old.sig} keeps the settings that it was submitted with: slurm.time was 5 and is now 9."
        in told
    )
    assert "--replace" in told
    assert held.statuses("g")[0].job_id == old.job_id
    assert "keeps the settings" not in orch("grid", "g", "--no-monitoring", "--replace").stderr
    assert held.statuses("g")[0].attempt.spec.resources["time"] == 9
    assert live_jobs(held, anywhere)[old.sig] == 1


def test_no_means_no_for_a_job_that_starts_while_the_question_is_open(plain, monkeypatch):
    monkeypatch.setenv("ORCH_LOCAL_CPUS", "1")
    plain.grid("g", "launcher(x=1, gate='go')\nlauncher(x=2, gate='never')")
    submit("g")
    wait_for(lambda: plain.states() == ["running", "pending"])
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
    anywhere, held, monkeypatch
):
    [old] = orchestrator.launch(["x=1"])
    assert "With --yes, --clear stops it" in orch("run", "x=1", "--clear", status=2).stderr
    monkeypatch.setattr(sys, "stdin", Terminal("n\nn\n"))
    for command in ("run", "launch"):
        assert f"{old.sig}  pending" in orch(command, "x=1", "--clear", status=2).stderr
    assert orchestrator.info(old.sig).job_id == old.job_id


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
