"""An XP that starts from another waits for it, and is stale once that is."""

import pytest
from in_process import orch
from labs import CONFIG
from support import train, wait_for

import orchestrator
from orchestrator import run_grid
from orchestrator.experiment.checkpoints import list_checkpoints
from orchestrator.experiment.reasons import Reason

SHORT = "optim.epochs=1"


def sig_of(*overrides):
    return orchestrator.info(overrides=overrides).sig


def loaded_step(status):
    return status["attempts"][-1]["loaded"]["step"]


@pytest.fixture
def family(counting):
    """The `counting` project, whose XPs can have parents."""
    counting.write("config/config.yaml", f"{CONFIG}continue_from: null\n")
    return counting


def test_a_chain_waits_for_each_parent_and_is_redone_parents_first(family):
    family.write("own.txt", "1")
    parent = ["datasource.train=own.txt"]
    child = [f"continue_from={sig_of(*parent)}"]
    family.grid("all", f"launcher({child})\nlauncher({parent})")
    told = orch("grid", "all", "--dry-run").stderr
    assert "1 XP to local, and 1 more once their parents have finished" in told
    waiting, _ = run_grid("all", silent=True, monitor=False)
    assert (waiting.state, waiting.job_id) == ("waiting", None)
    assert waiting.waits_for == [sig_of(*parent)]
    first, _ = run_grid("all", silent=True)
    assert (first.state, first.stale) == ("completed", [])

    family.write("own.txt", "2")
    assert orchestrator.info(first.sig).stale == [f"its parent {sig_of(*parent)} is stale"]
    family.grid("only_child", f"launcher({child})")
    again, its_parent = run_grid("only_child", silent=True, on_stale="redo")
    assert [(xp.state, xp.stale) for xp in (again, its_parent)] == [("completed", [])] * 2
    assert (
        again["attempts"][-1]["start"]
        > its_parent["attempts"][-1]["end"]
        > first["attempts"][-1]["end"]
    )


def test_a_solver_in_a_grid_waits_for_its_parent_too(fake_backend, project):
    project.grid("g", f"launcher(continue_from='//sig/{sig_of()}')\nlauncher()")
    child, parent = run_grid("g", silent=True, monitor=False)
    assert child.waits_for == [parent.sig]
    assert [job.sig for job in fake_backend.jobs] == [parent.sig]


def test_a_child_is_stale_once_its_parent_is_trained_again(project):
    parent = train(SHORT)
    children = [
        train(SHORT, f"continue_from={source}")
        for source in (parent.sig, list_checkpoints(parent.folder)[0])
    ]
    assert [child.stale for child in children] == [[], []]
    orchestrator.run([SHORT], clear=True)
    assert [status.stale for status in project.statuses()] == [
        [f"its parent {parent.sig} has been trained since"]
    ] * 2 + [[]]


def test_a_parent_that_stopped_short_is_refused_unless_a_checkpoint_is_named(project):
    parent = orchestrator.run(["fault.action=raise", "fault.step=8"])
    [checkpoint] = wait_for(lambda: list_checkpoints(parent.folder))
    for command in ("run", "launch"):
        assert (
            f"name a checkpoint: continue_from={checkpoint}"
            in orch(command, f"continue_from={parent.sig}", status=2).stderr
        )
    assert loaded_step(train(SHORT, f"continue_from={checkpoint}")) == 6
    assert loaded_step(train(f"resume_from={parent.sig}")) == 6


def test_orch_run_waits_for_a_parent_that_is_training(project, custom):
    gated = custom(
        "    def valid(self):\n"
        "        while self.cfg.label and self.epoch == 3 and not os.path.exists('go'):\n"
        "            time.sleep(0.05)\n"
        "        return super().valid()\n"
    )
    parent = orchestrator.info(overrides=[gated, "label=parent"])
    project.fork("run", gated, "label=parent")
    wait_for(lambda: list_checkpoints(parent.folder))
    running = project.fork("run", SHORT, f"continue_from={parent.sig}")
    wait_for(lambda: "waiting for its parent" in running.output.read_text())
    project.write("go", "")
    assert running.wait() == 0
    assert loaded_step(project.statuses()[-1]) == 18


def test_the_parent_of_a_main_is_waited_for_and_watched_too(family):
    parent = sig_of("seed=1")
    family.grid("g", f"launcher(seed=1)\nlauncher(continue_from='//sig/{parent}')")
    family.write("trouble", "bug")
    assert [status.reason for status in run_grid("g", silent=True)] == [
        Reason.EXCEPTION,
        f"for {parent}, but {parent} has failed (exception)",
    ]
    assert "is unfinished and has no job" in orch("run", f"continue_from={parent}", status=2).stderr
    first, second = run_grid("g", silent=True, retry=True)
    assert second["attempts"][-1]["start"] > first["attempts"][-1]["end"] and second.stale == []
    family.orch("run", "seed=1", "epochs=5", "--clear")
    assert orchestrator.info(second.sig).stale == [f"its parent {parent} has been trained since"]


@pytest.mark.usefixtures("attended")
def test_nothing_waits_for_a_parent_that_no_command_will_submit(family):
    child = f"continue_from={sig_of()}"
    family.grid("g", f"launcher()\nlauncher({child!r})")
    family.orch("grid", "g", "--no-monitoring")
    assert "has no job" in orch("run", f"continue_from={sig_of(child)}", status=2).stderr
