"""XPs that depend on each other through handles, on a scheduler in memory."""

import json
import math
import shutil

import pytest
from fake_backend import FakeJob
from in_process import files_under, orch, refusal

import orchestrator
from orchestrator import Launcher, run_grid
from orchestrator.errors import UsageError
from orchestrator.experiment.attempt import ExitRecord
from orchestrator.experiment.inputs import Inputs
from orchestrator.experiment.state import State
from orchestrator.grid.handles import with_signatures
from orchestrator.grid.pipeline import Pipeline, sign
from orchestrator.grid.unfolding import unfold
from orchestrator.project.discovery import find_project
from orchestrator.snapshot.parents import of_result
from orchestrator.util import records

CONFIG = """
seed: 0
label: null
data: null
scratch: null
continue_from: null
slurm: {gpus: 0}
dora: {exclude: [scratch]}
"""
CHAIN = """
first = launcher(seed=1)
second = launcher(seed=2, data=first.path("train.bin"))
launcher.after(second)(seed=3)
"""
CHOICE = """
parents = [launcher(seed=seed) for seed in (1, 2, 3)]
best = launcher.best(parents, "valid.loss", mode="min"{options})
tuned = launcher(continue_from=best)
launcher(data=tuned.path("out"))
"""


@pytest.fixture
def lab(fake_backend, plain):
    plain.write("config/config.yaml", CONFIG)
    return plain


def go(name="g", **options):
    return run_grid(name, silent=True, **{"monitor": False, "yes": True} | options)


def sig_of(*overrides):
    return orchestrator.info(overrides=overrides).sig


def losses(*values):
    return [{"valid": {"loss": value}} for value in values]


def choice(lab, options=""):
    lab.grid("g", CHOICE.format(options=options))
    return go()


def finish(backend, *curves):
    for seed, curve in enumerate(curves, 1):
        backend.job(f"seed={seed}").finish(losses(*curve))


def record_inputs(job):
    """Start a job, and record its parents' results as its worker would."""
    store = find_project().store
    needed = {sig: of_result(store.xp(sig)) for sig in job.attempt.spec.needed_sigs}
    records.write(job.xp.folder / "inputs.json", Inputs(needed=needed))
    return job.start()


# Edges.


def test_each_xp_of_a_chain_gets_its_job_only_once_its_parent_has_completed(lab, fake_backend):
    lab.grid("g", CHAIN)
    first, second, third = go()
    assert lab.states("g") == ["pending", "waiting", "waiting"]
    assert (second.waits_for, third["waits_for"]) == ([first.sig], [second.sig])
    assert second.sig == sig_of("seed=2", f"data=/@xp/{first.sig}/train.bin")
    assert third.sig == sig_of("seed=3")
    for expected in (first, second, third):
        assert [job.sig for job in fake_backend.live] == [expected.sig]
        fake_backend.finish_all()
        go()
    assert lab.states("g") == ["completed"] * 3 and len(fake_backend.jobs) == 3


def test_a_handle_is_its_signature_wherever_it_stands(lab):
    lab.grid(
        "g",
        """
a, b = launcher(seed=1), launcher(seed=2)
launcher(data=[a, {"inner": b.path()}])
launcher(data=f"{a.path('x')}:{b}")
launcher(f"data=[{a},{b.path('y')}]")
launcher(data={a.path("shard"): 0.5})
launcher(seed=5, scratch=b.path())
""",
    )
    a, b, *children = go()
    assert [child.attempt.config()["data"] for child in children] == [
        [a.sig, {"inner": f"/@xp/{b.sig}"}],
        f"/@xp/{a.sig}/x:{b.sig}",
        [a.sig, f"/@xp/{b.sig}/y"],
        {f"/@xp/{a.sig}/shard": 0.5},
        None,
    ]
    assert [child.waits_for for child in children] == [[a.sig, b.sig]] * 3 + [[a.sig], [b.sig]]
    assert children[-1].sig == sig_of("seed=5")


@pytest.mark.parametrize("sig", ["12345678", "1234e567"])
def test_a_signature_that_reads_as_a_number_stays_text(sig):
    handle = Launcher()()
    override = f"k=[{handle},x{handle},'{handle} ']"
    assert with_signatures(override, {handle: sig}, True) == f"k=[\"{sig}\",x{sig},'{sig} ']"
    assert with_signatures(f"--k={handle}", {handle: sig}, False) == f"--k={sig}"


def test_a_child_names_the_xp_that_stands_in_for_its_parent(lab, fake_backend):
    lab.grid("g", "launcher(data=launcher(seed=7).path())")
    fake_backend.on_submit = lambda job: job.finish(losses(1))
    before = [status.sig for status in go(monitor=True, interval=0)]
    lab.write("config/config.yaml", CONFIG.replace("seed: 0", "seed: 7"))
    parent, child = go(dry_run=True, on_drift="keep")
    assert [parent.sig, child.sig] == before


def test_a_failed_parent_leaves_its_descendants_waiting_until_it_is_retried(lab, fake_backend):
    lab.grid("g", CHAIN)
    first, second, third = go()
    fake_backend.job(first).fail()
    cause = f"{first.sig} has failed (exception)"
    assert f"#2 waiting for {second.sig}, but {cause}" in orch("status", "g").stdout
    assert f"waiting (for {first.sig}, but {cause})" in orch("info", second.sig).stdout
    assert cause in orch("ls", "g").stdout
    assert json.loads(orch("info", third.sig, "--json").stdout)["after"] == [second.sig]
    assert cause in orch("grid", "g", status=2).stderr
    assert go(retry=True, dry_run=True)[1].reason == f"for {first.sig}"

    lab.write("plain.py", "def main(cfg):\n    return 'mended'\n")
    retried = go(retry=True)
    assert len({status.attempt.spec.snapshot for status in retried}) == 1
    assert retried[2].attempt.spec.snapshot != third.attempt.spec.snapshot
    fake_backend.on_submit = FakeJob.finish
    fake_backend.finish_all()
    assert [status.state for status in go(monitor=True, interval=0)] == ["completed"] * 3


def test_a_dry_run_shows_who_would_wait_and_writes_nothing(lab):
    lab.grid("g", CHAIN)
    before = files_under(lab.root)
    done = orch("grid", "g", "--dry-run")
    assert f"#1 waiting for {sig_of('seed=1')}" in done.stdout
    assert "1 new, 2 waiting" in done.stdout and files_under(lab.root) == before


def test_a_pattern_that_leaves_the_parent_out_leaves_the_child_waiting(lab, fake_backend):
    lab.grid("g", CHAIN)
    done = orch("grid", "g", "seed=2", status=2)
    assert f"{sig_of('seed=1')} has not been submitted" in done.stderr and not fake_backend.jobs
    go(patterns=["seed=1"])
    assert lab.statuses("g")[1].is_waiting


def test_a_path_into_an_xp_that_nothing_runs_is_refused(lab):
    told = refusal(lab, "launch", "data=/@xp/0123abcd/x")
    assert "needs XP 0123abcd, which is unfinished and has no job" in told


def test_xps_that_two_commands_have_made_wait_for_each_other_are_told_so(lab):
    lab.grid("g", "launcher.after(launcher(seed=1))(seed=2)")
    lab.grid("h", "launcher.after(launcher(seed=2))(seed=1)")
    go("g", patterns=["seed=2"])
    go("h", patterns=["seed=1"])
    assert all("wait for each other" in status.reason for status in lab.statuses())


def test_cancelling_reaches_waiting_xps_and_blocks_the_children(lab):
    lab.grid("g", CHAIN)
    _, second, third = go()
    assert [status.sig for status in orchestrator.cancel(second.sig)] == [second.sig]
    assert orchestrator.info(third.sig).reason.endswith(f"but {second.sig} was cancelled")
    orchestrator.cancel("g")
    assert lab.states("g") == ["cancelled"] * 3


def test_a_parent_is_not_cleared_under_a_running_child(lab, fake_backend):
    lab.grid("g", CHAIN)
    first, second, _ = go()
    fake_backend.finish_all()
    go()
    go(clear=True, patterns=["seed=1"])
    assert lab.states("g")[:2] == ["pending", "cancelled"]
    assert go()[1].waits_for == [first.sig]
    fake_backend.finish_all()
    go()
    fake_backend.job(second).start()
    told = orch("launch", "seed=1", "--clear", "--yes", status=2).stderr
    assert f"take a parent away from {second.sig}" in told
    assert lab.states("g")[:2] == ["completed", "running"]


def test_staleness_and_redo_follow_every_edge(lab, fake_backend):
    lab.grid("g", CHAIN)
    fake_backend.on_submit = lambda job: record_inputs(job).finish()
    first, second, third = go(monitor=True, interval=0)
    assert [status.stale for status in (first, second, third)] == [[], [], []]
    go(clear=True, patterns=["seed=1"])
    assert [status.stale for status in lab.statuses("g")] == [
        [],
        [f"its parent {first.sig} has run again since"],
        [f"its parent {second.sig} is stale"],
    ]
    go(patterns=["seed=3"], on_stale="redo", monitor=True, interval=0)
    assert [job.sig for job in fake_backend.jobs[4:]] == [second.sig, third.sig]
    assert [status.stale for status in lab.statuses("g")] == [[], [], []]


def test_gc_keeps_the_parents_of_what_stays(lab, fake_backend):
    lab.grid("g", CHAIN)
    fake_backend.on_submit = FakeJob.finish
    first, second, third = go(monitor=True, interval=0)
    lab.grid("g", "launcher(seed=3)")
    go()
    garbage = orchestrator.gc(xps=[first.sig, second.sig], dry_run=True)
    assert {item.path.name: item.reason for item in garbage.kept if item.kind == "xps"} == {
        first.sig: f"{second.sig} continues from it",
        second.sig: f"{third.sig} continues from it",
    }


# Decisions.


def test_what_depends_on_a_decision_is_a_waiting_row_everywhere(lab):
    lab.grid("g", CHOICE.format(options=""))
    dry = orch("grid", "g", "--dry-run")
    assert "2 more XPs would wait for a decision" in dry.stderr
    for table in (dry, orch("grid", "g", "--no-monitoring"), orch("status", "g")):
        assert "continue_from=<best(valid.loss)>" in table.stdout
        assert "#3, #4 waiting for best(valid.loss)" in table.stdout
    candidates = [sig_of(f"seed={seed}") for seed in (1, 2, 3)]
    for command in (["grid", "--no-monitoring"], ["status"], ["ls"]):
        row = json.loads(orch(*command, "g", "--json").stdout)[3]
        assert (row["sig"], row["folder"], row["state"]) == (None, None, "waiting")
        assert (row["reason"], row["waits_for"]) == ("for best(valid.loss)", candidates)
    assert "for best(valid.loss)" in orch("ls", "g").stdout
    assert orchestrator.ls("g").sigs == candidates
    assert "has no folder or log yet" in orch("grid", "g", "--log", "3", status=2).stderr


@pytest.mark.parametrize(
    ("options", "curves", "winner"),
    [
        ("", [(3, 2), (1, 4), (5, 1.5)], 2),
        (", scope='last'", [(3, 2), (1, 4), (5, 1.5)], 3),
        ("", [(2,), (1,), (1,)], 2),
        ("", [(0.1, math.nan), (2,), (-math.inf,)], 2),
    ],
)
def test_the_child_of_the_best_is_the_xp_that_names_the_winner(
    lab, fake_backend, options, curves, winner
):
    choice(lab, options)
    finish(fake_backend, *curves)
    *_, tuned, last = go()
    assert tuned.sig == sig_of(f"continue_from={sig_of(f'seed={winner}')}")
    assert (tuned.state, last.waits_for) == ("pending", [tuned.sig])
    assert f"best(valid.loss) is {sig_of(f'seed={winner}')}" in orch("status", "g").stdout


def test_a_solver_that_continues_from_the_best_gets_the_winners_model(fake_backend, project):
    grid = """
parents = [launcher({"model.width": width, "optim.lr": 1 / width}) for width in (64, 256)]
best = launcher.best(parents, "valid.loss", mode="min")
launcher(resume_from=launcher(continue_from=best))
launcher({"model.width": 8}, continue_from=best)
launcher(label=best)
"""
    project.grid("g", grid)
    go()
    fake_backend.jobs[0].finish(losses(2))
    winner = fake_backend.jobs[1].finish(losses(1))
    (winner.xp.folder / "checkpoints/001-00001-step1").mkdir(parents=True)
    _, _, child, grandchild, stubborn, other = go()
    assert [xp.sig for xp in (child, grandchild, stubborn, other)] == [
        sig_of("model.width=256", f"continue_from={winner.sig}"),
        sig_of("model.width=256", f"resume_from={child.sig}"),
        sig_of("model.width=8", f"continue_from={winner.sig}"),
        sig_of(f"label='{winner.sig}'"),
    ]


def test_a_watch_makes_the_decision_and_runs_what_follows(lab, fake_backend):
    lab.grid("g", CHOICE.format(options=""))
    fake_backend.on_submit = lambda job: job.finish(losses(len(fake_backend.jobs)))
    assert "5 completed" in orch("grid", "g", "--interval", "0").stdout
    assert len(fake_backend.jobs) == 5


def test_a_decision_is_made_once_and_by_no_dry_run(lab, fake_backend):
    first, second, *_ = choice(lab)
    finish(fake_backend, (2,), (1,), (3,))
    before = files_under(lab.root)
    assert go(dry_run=True)[3].sig == sig_of(f"continue_from={second.sig}")
    assert files_under(lab.root) == before
    tuned = go()[3]
    (first.folder / "history.json").write_text(json.dumps(losses(0)))
    assert go()[3].sig == tuned.sig and len(fake_backend.jobs) == 4


def test_a_decision_does_not_outlive_a_candidates_result(lab, fake_backend):
    first, second, *_ = choice(lab)
    finish(fake_backend, (2,), (1,), (3,))
    old = go()[3]
    orchestrator.launch(["seed=1"], clear=True)
    assert f"was {second.sig}, which no longer stands: {first.sig}" in orch("status", "g").stdout
    assert [status.sig for status in go()[3:]] == ["", ""]
    assert orchestrator.info(old.sig).state == "cancelled"
    fake_backend.job(first).finish(losses(0.5))
    assert go()[3].sig == sig_of(f"continue_from={first.sig}")


def test_clearing_a_whole_grid_runs_each_xp_once_more(lab, fake_backend):
    lab.grid("g", CHOICE.format(options=""))
    fake_backend.on_submit = lambda job: job.finish(losses(1))
    go(monitor=True, interval=0)
    fake_backend.on_submit = None
    assert [status.state for status in go(clear=True)] == ["pending"] * 3 + ["waiting"] * 2
    finish(fake_backend, (1,), (1,), (1,))
    fake_backend.on_submit = lambda job: job.finish(losses(1))
    assert [status.state for status in go(monitor=True, interval=0)] == ["completed"] * 5
    assert len(fake_backend.jobs) == 10


def test_a_failed_candidate_holds_the_decision_up_until_it_is_retried(lab, fake_backend):
    third = choice(lab)[2]
    finish(fake_backend, (2,), (1,))
    fake_backend.job(third).fail()
    done = orch("grid", "g", status=2)
    assert f"best(valid.loss) can't be decided: {third.sig} has failed" in done.stdout
    assert "Add --retry" in done.stderr
    orchestrator.launch(["seed=3"], retry=True)
    assert lab.statuses("g")[3].reason == "for best(valid.loss)"
    fake_backend.job(third).finish(losses(0.5))
    assert go()[3].sig == sig_of(f"continue_from={third.sig}")


@pytest.mark.parametrize(
    ("options", "reason", "is_decided"),
    [
        ("", "diverged", True),
        (", skip_failed=True", "exception", True),
        (", skip_failed=True", "killed", False),
    ],
)
def test_which_failed_candidates_merely_lose(lab, fake_backend, options, reason, is_decided):
    _, second, third, *_ = choice(lab, options)
    finish(fake_backend, (2,), (1,))
    fake_backend.job(third).fail(reason)
    assert go()[3].sig == (sig_of(f"continue_from={second.sig}") if is_decided else "")


AFTER_PRUNING = """
parents = [launcher(seed=seed) for seed in (1, 2, 3, 4)]
launcher.prune(parents, "valid.loss", "min", factor=2)
children = [launcher(label=name, data=parent) for name, parent in zip("abcd", parents)]
{more}
launcher(continue_from=launcher.best(children[:3], "valid.loss", "min"))
"""


def prune(job, *values):
    """End a job as its worker would, after these epochs."""
    job.start().xp.history_path.write_text(json.dumps(losses(*values)))
    job.attempt.request_pruning()
    job.attempt.end(ExitRecord("cancelled", "pruned"))
    job.state = State.COMPLETED


def test_a_candidate_whose_parent_is_pruned_loses_once_that_cannot_be_promoted(lab, fake_backend):
    lab.grid("g", AFTER_PRUNING.format(more=""))
    second = go()[1]
    finish(fake_backend, (1, 1))
    prune(fake_backend.job("seed=2"), 2)
    prune(fake_backend.job("seed=3"), 3)
    go()
    fake_backend.live[-1].finish(losses(1))
    outcome = go()
    assert outcome[5].reason.endswith(f"but {second.sig} was pruned") and not outcome.unresolved
    assert outcome[-1].reason == "for best(valid.loss)"
    prune(fake_backend.job("seed=4"), 4)
    assert go()[1].state == "pending"
    fake_backend.job(second).finish(losses(2, 0.5))
    child = go()[5]
    fake_backend.job(child).finish(losses(0.5))
    assert go()[-1].sig == sig_of(f"continue_from={child.sig}")
    fake_backend.finish_all()
    assert "5 completed" in orch("grid", "g").stdout


def test_pruning_ends_although_some_of_its_xps_can_never_start(lab, fake_backend):
    lab.grid("g", AFTER_PRUNING.format(more="launcher.prune(children, 'valid.loss', 'min')"))
    go()
    finish(fake_backend, (1, 1), (2, 2))
    prune(fake_backend.job("seed=3"), 3)
    prune(fake_backend.job("seed=4"), 4)
    winner, loser = go()[4:6]
    fake_backend.job(winner).finish(losses(1, 1))
    prune(fake_backend.job(loser), 2)
    assert go()[-1].sig == sig_of(f"continue_from={winner.sig}")


def test_nothing_wins_among_results_that_are_not_finite(lab, fake_backend):
    choice(lab)
    finish(fake_backend, *[(math.nan,)] * 3)
    assert "has completed with a finite valid.loss" in orch("grid", "g", status=2).stderr


def test_a_result_that_waited_for_another_winner_is_stale(lab, fake_backend):
    grid = """
best = launcher.best([launcher(seed=1), launcher(seed=2)], "valid.loss", mode={!r})
launcher(seed=9, scratch=best.path())
"""
    lab.grid("g", grid.format("min"))
    fake_backend.on_submit = lambda job: record_inputs(job).finish(losses(job.attempt.spec.index))
    first, second, child = go(monitor=True, interval=0)
    assert (child.state, child.stale) == ("completed", [])
    lab.grid("g", grid.format("max"))
    assert go()[2].stale == [f"it came after {first.sig}, and now depends on {second.sig}"]
    assert go(on_stale="redo", monitor=True, interval=0)[2].stale == []
    assert len(fake_backend.jobs) == 4


def test_stored_declarations_hold_no_secret_and_need_no_grid_file(lab, fake_backend):
    lab.write(".env", "HUB_TOKEN=hunter2hunter2hunter2\n")
    first, second, *_ = choice(lab)
    finish(fake_backend, (2,), (1,), (3,))
    project = find_project()
    launcher = Launcher(project=project)
    best = launcher.best([launcher(seed=1), launcher(seed=2)], "valid.loss", "min")
    launcher(continue_from=best, scratch="hunter2hunter2hunter2")
    stored = sign(project, launcher, {})[0].dump()
    assert b"hunter2" not in stored
    pipeline = Pipeline.load(stored)
    assert unfold(project, pipeline, "other", decides=False).is_open
    [child] = unfold(project, pipeline, "other").new
    assert child.sig == sig_of(f"continue_from={second.sig}")
    again = unfold(project, pipeline, "other", decides=False)
    assert ([sig for sig, _ in again.keys], again.new) == ([first.sig, second.sig, child.sig], [])


def test_a_private_grids_decisions_are_private_and_go_with_its_record(lab, fake_backend):
    lab.grid("g", CHOICE.format(options="")).chmod(0o600)
    go()
    store = find_project().store
    assert store.decisions("g").stat().st_mode & 0o077 == 0
    assert "continue_from" not in (store.folder / "grids/g.json").read_text()
    (lab.root / "grids/g.py").unlink()
    orchestrator.gc(forget=["g"], yes=True)
    assert not store.decisions("g").exists()


def test_a_cancelled_candidate_shows_as_the_cause_at_once(lab):
    first = choice(lab)[0]
    orchestrator.cancel(first.sig)
    reason = f"for best(valid.loss), but {first.sig} was cancelled"
    assert lab.statuses("g")[3].reason == reason
    assert reason in orch("status", "g").stdout and reason in orch("ls", "g").stdout


def test_a_moved_xp_folder_keeps_its_signatures_and_decisions(lab, fake_backend, monkeypatch):
    lab.grid("g", CHOICE.format(options=""))
    fake_backend.on_submit = lambda job: record_inputs(job).finish(losses(1))
    before = go(monitor=True, interval=0)
    moved = shutil.move(find_project().store.folder, lab.root.parent / "elsewhere")
    monkeypatch.setenv("ORCH_DIR", str(moved))
    assert [(xp.sig, xp.state, xp.stale) for xp in go()] == [
        (xp.sig, "completed", []) for xp in before
    ]


# Bad input.


def test_a_mistyped_metric_is_told_as_soon_as_one_candidate_has_completed(lab, fake_backend):
    lab.grid("g", CHOICE.format(options="").replace("valid.loss", "valid.los"))
    go()
    finish(fake_backend, (2,))
    told = refusal(lab, "grid", "g")
    assert "without recording 'valid.los'. Did you mean 'valid.loss'?" in told
    orch("grid", "g", "--cancel")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("launcher.after(launcher(seed=1))(seed=1)", "wait in a circle"),
        ("launcher(scratch=launcher().path())", "wait in a circle"),
        ("launcher.after(launcher(data=a))(seed=1)", ", which waits for XP"),
        ("launcher.after(launcher.best([a], 'x', 'min'))(seed=1)", "waits for best(x)"),
        ("launcher.after(launcher.best([a], 'x', 'min'))()\nlauncher()", "is declared twice"),
        ("launcher(sede=launcher.best([a], 'x', 'min'))", "sede"),
        ("launcher.best([], 'x', 'min')", "no XPs to choose from"),
        ("launcher.best([a], 'x', 'lowest')", "mode is 'lowest'"),
        ("launcher.best([a], 'x', 'min', scope='mean')", "scope is 'mean'"),
        ("launcher.best([a], None, 'min')", "The metric is None"),
        ("launcher.after(launcher.bind(seed=1))", "after() takes handles"),
        ("launcher.after('3eb9a1c2')", "after() takes handles"),
        ("launcher(seed=2) or launcher(seed=3)", "put the calls in a list"),
        (
            "launcher.best([a], 'x', 'min')\nlauncher.prune([a, launcher()], 'x', 'min')",
            "declared after that choice",
        ),
        ("launcher(a)", "as an override or a key"),
        ("launcher(data=f'{a:.20}')", "a part of a handle"),
        ("launcher(label=a[:4])", "a part of a handle"),
        ("launcher.best(a, launcher(), 'x')", "Put the candidates in one list"),
        ("launcher(data=a.path('../x'))", "outside the XP's folder"),
        ("launcher.slurm(container=a.path('x.sif'))", "`slurm` settings"),
        ("launcher({'hydra.run.dir': a.path()})", "`hydra` settings"),
    ],
)
def test_a_wrong_pipeline_is_refused_before_anything_is_submitted(lab, body, message):
    lab.grid("g", f"a = launcher(seed=1)\n{body}")
    assert message in refusal(lab, "grid", "g")


def test_a_handle_of_another_project_or_grid_is_refused(lab):
    project = find_project()
    foreign, earlier = Launcher()(seed=1), Launcher(project=project)(seed=1)
    with pytest.raises(UsageError, match="A handle of another project"):
        run_grid(lambda launcher: launcher(data=foreign.path()), "g")
    with pytest.raises(UsageError, match="A handle of another grid"):
        run_grid(lambda launcher: launcher.after(earlier)(), "g")
    with pytest.raises(UsageError, match="only inside the grid that made it"):
        orchestrator.launch([f"data={earlier}"])


def test_validate_checks_a_pipeline_whose_parents_have_not_run(fake_backend, project):
    grid = """
data = launcher.command("echo {folder}")()
parent = launcher({"+datasource.train": data.path("train.bin")})
launcher(continue_from=parent)
launcher(continue_from=launcher.best([parent], "valid.loss", "min"), seed=2)
"""
    project.grid("g", grid)
    found = orchestrator.validate(["g"], imports=False)
    assert found.problems == {}
    assert found.sigs == [status.sig for status in go(dry_run=True) if status.sig]
    project.grid("g", f"{grid}launcher.after(parent).command('echo {{folder}}')()")
    assert "wait in a circle" in str(orchestrator.validate(["g"], imports=False).problems)
