"""What each release stored still lists, opens and resumes.

scripts/freeze_release.py made the archives.
"""

import frozen
import pytest
import torch
from in_process import orch
from released import orch_json, unpacker, wait_for_the_answer
from support import without_timings

import orchestrator
from orchestrator.experiment.steps import read_steps

pytestmark = pytest.mark.parametrize("release", frozen.RELEASES)

LISTED = ("sig", "name", "overrides", "state", "reason", "epoch", "step", "metrics")
# The unbroken runs were made on another CPU, whose sums may round differently.
TOLERANCE = 1e-4


@pytest.fixture
def unpack(release, tmp_path, monkeypatch):
    yield from unpacker(release, tmp_path, monkeypatch)


def assert_same_history(resumed, unbroken):
    assert resumed.state == "completed", resumed.exit_record
    histories = [without_timings(status.xp.history()) for status in (resumed, unbroken)]
    for ours, theirs in zip(*histories, strict=True):
        for stage in {"train", "valid"} & set(theirs):
            assert ours[stage]["loss"] == pytest.approx(theirs[stage]["loss"], rel=TOLERANCE)


def assert_same_training(resumed, unbroken):
    assert_same_history(resumed, unbroken)
    assert resumed.heartbeat.first_step == 6
    ours, theirs = (read_steps(status.folder)["loss"] for status in (resumed, unbroken))
    assert list(ours.steps) == list(theirs.steps)
    assert list(ours.values) == pytest.approx(list(theirs.values), rel=TOLERANCE)
    solvers = [
        orchestrator.get_solver_from_sig(status.sig, load_best=False)
        for status in (resumed, unbroken)
    ]
    torch.testing.assert_close(
        *(solver.model.state_dict() for solver in solvers), rtol=TOLERANCE, atol=TOLERANCE
    )


@pytest.mark.parametrize("name", ["solver", "recipes", "dora"])
def test_xps_are_listed_as_the_release_listed_them(unpack, name):
    project = unpack(name)
    today = {record["sig"]: record for record in orch_json("status")}
    assert set(today) == {record["sig"] for record in project.records}
    table = orch("ls").stdout
    for record in project.records:
        sig = record["sig"]
        assert {key: today[sig][key] for key in LISTED} == {key: record[key] for key in LISTED}
        assert not today[sig]["drift"]
        assert not today[sig].get("stale")
        assert sig in table
        assert record["state"] in orch("info", sig).stdout
        assert orch("logs", sig).returncode == 0


def test_a_grid_keeps_its_xps_tags_notes_and_evaluations(unpack):
    project = unpack("solver")
    first = project.record("label=unbroken1")
    assert {record["sig"] for record in orch_json("status", "ranks")} == {
        record["sig"] for record in project.records
    }
    [tagged] = orch_json("ls", "--where", "tags==paper")
    assert tagged["sig"] == first["sig"]
    assert "The first that worked." in orch("info", first["sig"]).stdout
    [evaluated] = orch_json("ls", "--where", "eval.default.loss>0")
    assert evaluated["sig"] == first["sig"]
    other = project.status("label=unbroken2")
    assert orchestrator.evaluate(other).metrics["loss"] == pytest.approx(
        other.metrics["valid"]["loss"], rel=TOLERANCE
    )


@pytest.mark.parametrize("name", ["solver", "recipes"])
def test_solvers_open_with_their_weights(unpack, name):
    for record in unpack(name).records:
        solver = orchestrator.get_solver_from_sig(record["sig"])
        best = min(entry["valid"]["loss"] for entry in solver.history)
        assert solver.global_step == (8 if record["state"] == "completed" else 6)
        assert solver.valid()["loss"] == pytest.approx(best, rel=TOLERANCE)


def test_what_was_killed_resumes_on_one_rank_and_in_a_grid_on_two(unpack):
    project = unpack("solver")
    # The test of its own code resumes this XP as a job.
    orch("run", *project.record("label=killed1")["overrides"])
    orch("grid", "ranks")
    for ranks in (1, 2):
        resumed, unbroken = (
            project.status(f"label=killed{ranks}"),
            project.status(f"label=unbroken{ranks}"),
        )
        assert (resumed.heartbeat.ranks, resumed.attempt.number, unbroken.attempt.number) == (
            ranks,
            2,
            1,
        )
        assert_same_training(resumed, unbroken)


@pytest.mark.parametrize("recipe", ["datasource.train=text.txt", "solver=sft"], ids=["lm", "sft"])
def test_a_recipe_resumes(unpack, recipe):
    project = unpack("recipes")
    orch("run", *project.record(recipe, "label=killed")["overrides"])
    assert_same_training(
        project.status(recipe, "label=killed"), project.status(recipe, "label=unbroken")
    )


def test_a_dora_project_resumes(unpack):
    project = unpack("dora")
    killed = project.status("label=killed")
    before = killed.xp.history()
    orch("grid", "pair")
    assert killed.xp.history()[:2] == before  # Their durations too, so they were not trained again.
    assert_same_history(project.status("label=killed"), project.status("label=unbroken"))


def test_a_job_in_the_local_queue_runs_to_its_end(unpack):
    project = unpack("local_queue")
    project.orch("grid", "queued")
    wait_for_the_answer(project)
    assert project.status("label=blocker").state == "failed"


def test_they_are_judged_by_what_they_record_and_go_on_with_their_own_code(unpack):
    project = unpack("solver")
    solver = project.root / "noisy.py"
    solver.write_text(f"# A comment.\n{solver.read_text()}")
    project.write(
        "grids/ranks.py", (project.root / "grids/ranks.py").read_text() + "NEVER_IMPORTED = True\n"
    )
    assert not any(status.stale for status in project.statuses())
    solver.write_text(
        solver.read_text() + "raise SystemExit('this is not the code that trained')\n"
    )
    project.write(
        "config/config.yaml", (project.root / "config/config.yaml").read_text() + "added: 1\n"
    )
    causes = ["noisy.py has changed", "added=1 is new among the defaults"]
    assert [status.stale for status in project.statuses()] == [causes] * 4
    orch("grid", "ranks", "label=killed1")
    resumed = project.status("label=killed1")
    assert (resumed.stale, resumed.mixed) == (causes, None)
    assert_same_history(resumed, project.status("label=unbroken1"))


def test_a_stale_parent_without_a_history_makes_its_child_stale(unpack):
    project = unpack("solver")
    parent = project.status("label=unbroken1")
    child = orchestrator.run([f"continue_from={parent.sig}", "optim.epochs=1"], from_sig=parent.sig)
    assert (child.state, child.stale) == ("completed", [])
    (parent.folder / "history.json").unlink()  # As with a `main` that records no metrics.
    project.write("noisy.py", (project.root / "noisy.py").read_text() + "EDITED = True\n")
    assert orchestrator.info(parent.sig).stale == ["noisy.py has changed"]
    assert f"its parent {parent.sig} is stale" in orchestrator.info(child.sig).stale
    refusal = orch("run", "-f", child.sig, "--on-stale", "redo", status=2).stderr
    assert f"starts from {parent.sig}, which is stale too" in refusal
