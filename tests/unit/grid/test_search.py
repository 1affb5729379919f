"""`launcher.search` and `launcher.prune` as a launcher sees them. The test plays the jobs."""

import json
import math
import os
import random
import re
import sys
import threading
from unittest import mock

import optuna
import pytest
from in_process import orch, refusal

import orchestrator
from orchestrator.errors import UsageError
from orchestrator.experiment.attempt import ExitRecord
from orchestrator.experiment.pruning import Curve, Rule, read_pruning
from orchestrator.experiment.state import State
from orchestrator.experiment.steps import StepWriter
from orchestrator.experiment.store import Store
from orchestrator.grid import search, trials
from orchestrator.grid.api import declare_pipeline
from orchestrator.grid.explorer import Explorer
from orchestrator.grid.options import GridOptions
from orchestrator.grid.pipeline import Pipeline
from orchestrator.grid.sampling import Draw, Known, pickled_sampler
from orchestrator.grid.unfolding import unfold
from orchestrator.project.discovery import find_project

SECRET = "hf_Zq8rT3vXk2LmN9pWb7YcD4sGh6JfA1uE"
SAMPLERS = optuna.samplers


@pytest.fixture
def queue(fake_backend, plain):
    plain.write(
        "config/config.yaml",
        "{x: 0, y: 0, of: null, num_workers: 0, dora: {exclude: [num_workers]}}",
    )
    fake_backend.store = Store(plain.root / "outputs")
    return fake_backend


def line(trial):
    return {"x": trial.suggest_float("x", 0, 1)}


def searching(space=line, **keywords):
    def explorer(launcher):
        launcher.search(space, "valid.loss", **{"mode": "min", "trials": 5} | keywords)

    return explorer


def run(explorer, name="g", **options):
    return orchestrator.run_grid(explorer, name, monitor=False, silent=True, **options)


def x_of(job):
    return job.attempt.config()["x"]


def history(*losses):
    return [{"valid": {"loss": loss}} for loss in losses]


def prune(job, *losses):
    """End a job as its worker would, after these epochs."""
    job.start()
    job.xp.history_path.write_text(json.dumps(history(*losses)))
    job.attempt.request_pruning()
    job.attempt.end(ExitRecord("cancelled", "pruned"))
    job.state = State.COMPLETED


def run_to_end(queue, explorer):
    """Complete the jobs as they come, and return the last outcome."""
    while True:
        outcome = run(explorer)
        if not queue.live:
            return outcome
        for job in queue.live:
            job.finish(history(x_of(job)))


def test_a_trial_starts_for_each_free_place_and_the_winner_has_children(queue):
    def explorer(launcher, trials=5):
        winner = launcher.search(line, "valid.loss", mode="max", trials=trials, parallel=2)
        launcher(of=winner)

    assert [xp.state for xp in run(explorer, dry_run=True)] == ["waiting"]
    assert not queue.jobs and not queue.store.folder.exists()
    for ended in range(4):
        run(explorer)
        assert (len(queue.jobs), len(queue.live)) == (ended + 2, 2)
        queue.live[0].finish(history(x_of(queue.live[0])))
    assert [xp.state for xp in run_to_end(queue, explorer)] == ["completed"] * 6
    *trials, child = queue.jobs
    assert str(child.attempt.config()["of"]) == max(trials, key=x_of).sig

    run(explorer)
    assert len(queue.jobs) == 6
    run(lambda launcher: explorer(launcher, trials=6))
    assert len(queue.jobs) == 7 and len(set(map(x_of, [*trials, queue.jobs[-1]]))) == 6


@pytest.mark.parametrize(
    "make",
    [
        lambda: SAMPLERS.RandomSampler(seed=1),
        lambda: SAMPLERS.TPESampler(seed=1, n_startup_trials=2),
        lambda: SAMPLERS.NSGAIISampler(seed=1, population_size=2, mutation_prob=1),
        lambda: SAMPLERS.GridSampler({"x": [0.1, 0.2, 0.3, 0.4, 0.5]}, seed=1),
    ],
)
def test_a_seeded_sampler_draws_other_points_each_time_and_always_the_same(make):
    def draws():
        drawer, known = trials.Drawer(line, pickled_sampler(make()), "min", lambda values: []), []
        for number in range(5):
            draw = Draw(**json.loads(json.dumps(drawer.next(known, number, []).draw)))
            known.append(Known(draw, draw.params["x"]))
        return [trial.value for trial in known]

    assert len(set(draws())) == 5 and draws() == draws()


@pytest.mark.filterwarnings("ignore:PartialFixedSampler is experimental")
def test_a_model_learns_to_keep_away_from_what_is_ruled_out():
    def space(trial):
        if trial.suggest_float("x", 0, 1) > 0.6:
            raise optuna.TrialPruned
        return {"y": trial.suggest_int("y", 0, 9)}

    sampler = pickled_sampler(SAMPLERS.PartialFixedSampler({"y": 3}, SAMPLERS.TPESampler(seed=0)))
    drawer, known = trials.Drawer(space, sampler, "min", lambda values: []), []
    for _ in range(24):
        draw = Draw(**drawer.next(known, known[-1].draw.number + 1 if known else 0, []).draw)
        known.append(Known(draw, abs(draw.params["x"] - 0.3)))
    assert draw.number < 100


@pytest.mark.parametrize("mode", ["min", "max"])
def test_the_sampler_learns_from_the_xp_folders(queue, mode):
    run(searching(mode=mode, trials=10, parallel=10))
    for job in queue.live:
        job.finish(history(x_of(job)))
    best = {"min": min, "max": max}[mode](map(x_of, queue.jobs))
    run(searching(mode=mode, trials=11))
    assert abs(x_of(queue.live[0]) - best) < 0.2


@pytest.mark.filterwarnings("ignore:BruteForceSampler is experimental")
def test_a_brute_force_search_passes_over_what_is_ruled_out(queue):
    def space(trial):
        y, x = trial.suggest_int("y", 0, 1), trial.suggest_int("x", 0, 2)
        trial.set_constraint("sum", x + y - 1)
        return {"x": x, "y": y}

    explorer = searching(space, sampler=SAMPLERS.BruteForceSampler(seed=0), parallel=2)
    assert sorted(xp.name for xp in run_to_end(queue, explorer)) == ["", "x=1", "y=1"]
    assert "failed" not in orch("status", "g").stdout


def test_a_sampler_that_lacks_a_package_is_refused_at_once(queue, monkeypatch):
    monkeypatch.setitem(sys.modules, "cmaes", None)
    with pytest.raises(UsageError, match=r"needs a package that is missing.*cmaes"):
        run(searching(sampler=SAMPLERS.CmaEsSampler()))


def test_a_search_keeps_its_trials_when_one_before_it_begins(queue):
    def explorer(launcher):
        best = launcher.best([launcher(y=7)], "valid.loss", mode="min")
        searching(lambda trial: line(trial) | {"of": best}, trials=1)(launcher)
        searching(sampler=SAMPLERS.RandomSampler(), trials=1)(launcher)

    assert len(run_to_end(queue, explorer)) == len(queue.jobs) == 3


def test_a_small_conditional_space_is_used_up_with_no_xp_twice(queue):
    def space(trial):
        x = trial.suggest_int("x", 0, 2)
        trial.suggest_float("unused", 0, 1)
        if x == 2:
            raise optuna.TrialPruned
        return {"x": x, "y": trial.suggest_categorical("y", [0, [1, 2]]) if x else 0}

    outcome = run_to_end(queue, searching(space, trials=10))
    assert sorted(xp.name for xp in outcome) == ["", "x=1", "x=1 y=[1, 2]"]
    assert len(queue.jobs) == 3 and "its space has only 3 trials" in orch("status", "g").stdout


def test_failed_and_nan_trials_lose_and_a_retry_keeps_to_the_places(queue):
    explorer = searching(parallel=2)
    for _ in range(3):
        run(explorer)
        queue.live[0].fail()
    run(explorer)
    diverged, sound = queue.live
    diverged.finish(history(0.0, math.nan))
    sound.finish(history(9.0))
    run(explorer)
    assert f"is {sound.sig}" in orch("status", "g").stdout

    run(explorer, retry=True)
    assert len(queue.live) == 2
    run_to_end(queue, explorer)
    assert len(queue.jobs) == 8 and f"is {sound.sig}" not in orch("status", "g").stdout
    run(explorer, clear=True, yes=True)
    assert len(queue.live) == 2
    assert [xp.state for xp in run_to_end(queue, explorer)] == ["completed"] * 5


def test_an_edit_keeps_the_trials_that_the_space_still_has(queue):
    def within(low, high, **more):
        return searching(
            lambda trial: {"x": trial.suggest_float("x", low, high), **more}, parallel=5
        )

    def sigs(explorer):
        return [xp.sig for xp in run_to_end(queue, explorer)]

    first = sigs(within(0, 1))
    assert sigs(within(0, 2)) == sigs(within(0, 1, num_workers=3)) == first
    middle = sorted(map(x_of, queue.jobs))[2]
    kept = [job.sig for job in queue.jobs if x_of(job) <= middle]
    assert sigs(within(0, middle))[:3] == kept and len(queue.jobs) == 7
    assert not set(sigs(within(0, 1, y=1))) & set(first) and len(queue.jobs) == 12

    def with_one_before(launcher):
        searching(trials=1)(launcher.bind(y=5))
        searching()(launcher.bind(num_workers=2))

    assert sigs(with_one_before)[1:] == first and len(queue.jobs) == 13


def test_a_space_that_fails_later_costs_only_that_trial(queue):
    def space(trial):
        return {"x": trial.suggest_float("x", 0, 1) / (trial.number != 12)}

    explorer = searching(space, trials=14, parallel=14)
    run(explorer)
    for job in queue.live:
        job.finish(history(1.0))
    assert len(run(explorer)) == len(queue.jobs) == 13
    assert "has failed for 1 trial" in (notes := orch("status", "g").stdout)
    assert "ZeroDivisionError" in notes


def test_callers_at_once_draw_each_trial_once(queue):
    explorer = searching(sampler=SAMPLERS.RandomSampler(), parallel=3)
    project = find_project()
    pipeline, _ = declare_pipeline(project, Explorer(explorer), None, GridOptions())
    stale_read = trials.read_trials

    def read_then_let_another_caller_in(folder, start):
        found = stale_read(folder, start)
        with mock.patch.object(search, "read_trials", stale_read):
            others.append(unfold(project, Pipeline.load(pipeline.dump()), "g"))
        return found

    others = []
    with mock.patch.object(search, "read_trials", read_then_let_another_caller_in):
        own = unfold(project, pipeline, "g")
    assert len(own.keys) == 3 and own.keys == others[0].keys


@pytest.mark.parametrize(
    ("explorer", "message"),
    [
        (searching(trials=0), "trials is 0, but must be a whole number from 1 to 10,000"),
        (searching(parallel="2"), "parallel is '2'"),
        (searching(mode="minimize"), "mode is 'minimize'"),
        (searching(prune="hyperband"), "must be 'asha' or 'median'"),
        (searching(prune="asha", factor=1), "factor is 1"),
        (searching(grace=3), "grace is given, but prune is not"),
        (searching(sampler="tpe"), "one of Optuna's"),
        (searching({"x": [1, 2]}), "must be a function"),
        (searching(lambda trial: trial.suggest_float("x", 0, 1)), "not the values to bind"),
        (searching(lambda trial: {"x": 1 / trial.suggest_int("x", 0, 1)}), r"search.py:.*Zero"),
        (searching(lambda trial: {"xx": trial.suggest_int("x", 0, 1)}), "no key 'xx'"),
        (searching(lambda trial: {"x": random.random()}), "other values each time"),
        (searching(lambda trial: {"x": trial.suggest_categorical("x", [(1,)])}), "can't be stored"),
        (searching(lambda trial: {"x": os.environ["HF_TOKEN"]}), "HF_TOKEN"),
        (searching(lambda trial, lock=threading.Lock(): {"x": 1}), "can't be stored"),  # noqa: B008
        (lambda launcher: launcher.prune([], "valid.loss", mode="min"), "no XPs"),
    ],
)
def test_a_mistake_is_explained_before_anything_is_submitted(queue, monkeypatch, explorer, message):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    with pytest.raises(UsageError, match=message) as error:
        run(explorer)
    assert SECRET not in str(error.value) and not queue.store.folder.exists()


@pytest.mark.filterwarnings("ignore:.*constraints_func")
def test_constraints_that_would_be_ignored_are_refused(queue):
    with pytest.raises(UsageError, match="set_constraint"):
        run(searching(sampler=SAMPLERS.TPESampler(constraints_func=lambda trial: [1])))


def test_a_metric_that_no_trial_records_ends_the_search_at_the_first_result(queue):
    run(searching(parallel=1))
    queue.live[0].finish([{"valid": {"los": 1.0}}])
    with pytest.raises(UsageError, match=r"without recording 'valid.loss'.*valid.los"):
        run(searching(parallel=1))
    assert len(queue.jobs) == 1

    def mended(launcher):
        launcher.search(line, "valid.los", mode="min", trials=5, parallel=1)

    assert [xp.state for xp in run(mended)] == ["completed", "pending"]


def test_a_pruned_trial_is_promoted_before_a_new_one_is_drawn_and_never_wins_unfinished(queue):
    explorer = searching(prune="asha", factor=2, parallel=1, trials=5)
    run(explorer)
    queue.live[0].finish(history(1, 1, 1))
    for loss in (2, 3, 4):
        run(explorer, retry=True)
        prune(queue.live[0], loss)
    second = queue.jobs[1]
    run(explorer)
    assert [job.sig for job in queue.live] == [second.sig]  # It is second of four now.
    prune(queue.live[0], 2, 1.5)
    run(explorer)
    prune(queue.live[0], 5, 0.1, 0.1)
    states = [xp.state for xp in run(explorer)]
    assert states[:4] == ["completed", "pruned", "pruned", "pruned"]
    prune(queue.live[0], 5, 7)
    run(explorer)
    assert not queue.live and f"is {queue.jobs[0].sig}" in orch("status", "g").stdout
    assert "1 completed, 4 pruned" in orch("status", "g").stdout
    assert orch("ls", "--where", "state==pruned").stderr == "4 XPs\n"

    run(searching(parallel=2))  # Without pruning, all are wanted in full.
    assert len(queue.live) == 2 and read_pruning(queue.store, "g") is None


def fixed(launcher, xs=(1, 2, 3), **keywords):
    handles = [launcher(x=x) for x in xs]
    launcher.prune(handles, keywords.pop("metric", "valid.loss"), mode="min", **keywords)
    return handles


def test_those_pruned_for_a_leader_that_fails_go_on(queue):
    run(fixed)
    leader, second, third = queue.live
    leader.xp.history_path.write_text(json.dumps(history(1)))
    prune(second, 2)
    prune(third, 3)
    assert [xp.state for xp in run(fixed)] == ["pending", "pruned", "pruned"]
    leader.fail()
    assert [xp.state for xp in run(fixed)] == ["failed", "pending", "pruned"]


def test_whoever_else_wants_a_pruned_xp_resumes_it(queue):
    def explorer(launcher):
        launcher(of=launcher.best(fixed(launcher, range(4)), "valid.loss", mode="min"))

    run(explorer)
    best, *others = queue.live
    best.finish(history(0, 0))
    for job in others:
        prune(job, x_of(job))
    assert [xp.state for xp in run(explorer)] == ["completed", *["pruned"] * 3, "pending"]
    assert orchestrator.launch(["x=1"])[0].state == "pending"
    assert run(lambda launcher: launcher(x=2), "other")[0].state == "pending"
    assert run(explorer)[3].state == "pruned"


def test_a_trial_that_the_grid_also_declares_is_spared(queue):
    def explorer(launcher):
        launcher(x=0)
        searching(lambda trial: {"x": trial.suggest_int("x", 0, 1)}, prune="asha")(launcher)

    baseline, trial = run(explorer)
    record = read_pruning(queue.store, "g")
    assert record.groups_of(trial.sig) and not record.groups_of(baseline.sig)
    assert baseline.sig in record.groups_of(trial.sig)[0].rivals_of(trial.sig)
    run(lambda launcher: launcher(x=1), yes=True)
    assert read_pruning(queue.store, "g") is None


def test_steps_get_rungs_from_the_length_of_a_completed_xp(queue):
    def explorer(launcher):
        fixed(launcher, metric="step.loss")

    run(explorer)
    assert read_pruning(queue.store, "g") is None
    job = queue.live[0].start()
    writer = StepWriter(job.attempt.folder, 0)
    writer.write(6400, {"loss": 1})
    writer.close()
    job.finish()
    run(explorer)
    [group] = read_pruning(queue.store, "g").groups_of(job.sig)
    assert [group.rung_at(step) for step in (99, 100, 399, 400, 6399)] == [0, 100, 100, 400, 1600]


def curve(*costs, every=1):
    return Curve(range(every, every * len(costs) + 1, every), costs)


def test_asha_keeps_the_best_share_of_those_at_a_rung():
    rule = Rule("loss", "min", "asha", first=1, factor=3)
    rivals = [curve(cost) for cost in (1, 2, 3, 4, 5)]
    assert not rule.why_poor(curve(1.5), rivals) and not rule.why_poor(curve(2), rivals)
    assert rule.why_poor(curve(2.5), rivals) == "At epoch 1, its loss of 2.5 was in place 3 of 6."
    assert not rule.why_poor(curve(9, 9, 9), rivals)  # No other has got so far.
    assert rule.why_poor(curve(math.inf), [])
    # A metric of every fifth epoch is judged at 5 and 10, for the rungs 3 and 9.
    assert "At epoch 10" in rule.why_poor(curve(1, 3, 0, every=5), [curve(2, 2, 2, every=5)])
    highest = Rule("accuracy", "max", "asha", first=1, factor=3)
    poor, good = (highest.curve_of_epochs([{"accuracy": value}]) for value in (0.1, 0.9))
    assert "of 0.1 was in place 2" in highest.why_poor(poor, [good])


def test_the_median_rule_goes_by_running_means():
    rule = Rule("loss", "min", "median", first=1, factor=3)
    rivals = [curve(4, 0), curve(4, 2), curve(6, 4), curve(0)]
    assert not rule.why_poor(curve(3, 9), rivals) and rule.why_poor(curve(9, 3.1), rivals)
    assert not rule.why_poor(curve(9, 9), rivals[1:])


def test_a_sweep_with_trials_is_a_search(queue):
    words = ["sweep", "x=tag(log,interval(1e-4,1e-2))", "y=int(interval(1,9))", "of=a,b"]
    words += ["num_workers=range(4)", "+z=1", "--no-monitoring", "--prune=asha", "--parallel=9"]
    name = re.search(r"is the grid (\S+), a search of 3", orch(*words, "--trials=3").stderr)[1]
    assert name in orch(*words, "--trials=4").stderr
    orch("grid", name, "--no-monitoring")
    assert len(queue.jobs) == 4 and read_pruning(queue.store, name)
    for config in (job.attempt.config() for job in queue.jobs):
        assert 1e-4 <= config["x"] <= 1e-2 and config["y"] in range(1, 10) and config["z"] == 1

    for _ in range(2):
        orch(*words, "--trials=4", "--name", name, "--save")
    orch("grid", name, "--no-monitoring")
    assert len(queue.jobs) == 4 and not queue.store.sweep_names()
    orch("cancel", name)
    (queue.store.folder.parent / f"grids/{name}.py").unlink()
    orch("gc", "--forget", name, "--yes")
    assert not (read_pruning(queue.store, name) or queue.store.decisions(name).exists())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("x=1,2 --prune asha", "Add --trials"),
        ("x=1 --trials 3", "nothing to draw from"),
        ("x=1,2 --trials 3 --metric q", "Add --mode"),
        ("x=interval(1,0) --trials 3", "to a higher one"),
        ("x=tag(log,interval(0,1)) --trials 3", "must begin above 0"),
        ("x=tag(lag,interval(0,1)) --trials 3", "The only one is log"),
    ],
)
def test_a_mistake_in_a_sweep_is_explained(queue, plain, words, message):
    assert message in refusal(plain, "sweep", *words.split())
