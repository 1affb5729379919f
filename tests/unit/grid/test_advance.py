"""Carrying a launch on, with `advance` called as a job's tail would call it."""

import os
import stat
import threading
import time
from pathlib import Path

import pytest
from in_process import orch

import orchestrator
from orchestrator import run_grid
from orchestrator.backends.base import Keeper, SubmitLimit
from orchestrator.errors import RecordError, UsageError
from orchestrator.experiment.attempt import ExitRecord
from orchestrator.experiment.owners import user_name
from orchestrator.experiment.reasons import MAX_AUTOMATIC_RETRIES, Reason
from orchestrator.experiment.state import State
from orchestrator.experiment.store import Store
from orchestrator.grid import advance as advancing
from orchestrator.grid import alerts, later_xps, launching, tail
from orchestrator.grid.advance import advance
from orchestrator.scheduling import agenda, stopping, turns
from orchestrator.scheduling.launches import Launch, launches_in
from orchestrator.scheduling.turns import Note, Turns

BEST = """
best = launcher.best([launcher(x=1), launcher(x=2)], "valid.loss", mode="min")
launcher(gate=best, x=3)
"""
CHAIN = "launcher.after(launcher(x=1))(x=2)"


@pytest.fixture
def scheduler(fake_backend, plain, monkeypatch):
    """The fake scheduler. A tail's `advance` stays in this process, which alone knows it."""
    fake_backend.declare(runs_tails=True)
    monkeypatch.setattr(advancing, "ROOM_SECONDS", 0)

    def run_advance(launch, caller, ended=()):
        advance(store(), launch.name, Note(list(ended)), caller, tell=lambda message: None)

    monkeypatch.setattr(tail, "run_advance", run_advance)
    return fake_backend


def store():
    return Store(Path("outputs").resolve())


def submit(grid="g", **options):
    return run_grid(grid, monitor=False, silent=True, **options)


def run_tail(job):
    tail.after_job(job.spec.folder, [job.attempt.spec.index])


def finish(job, loss=1):
    run_tail(job.finish([{"valid": {"loss": loss}}]))


def finish_all(scheduler):
    while scheduler.live:
        finish(scheduler.live[0])


def test_a_killed_job_is_retried_by_its_tail_a_bounded_number_of_times(scheduler, plain):
    plain.grid("g", "launcher()")
    submit()
    plain.write("plain.py", "edited")
    while scheduler.live:
        job = scheduler.live[0].start()
        run_tail(job)  # The scheduler still shows the job as running.
        job.state = None
    [status] = plain.statuses()
    assert (status.reason, len(status.attempts)) == ("killed", MAX_AUTOMATIC_RETRIES + 1)
    assert len({attempt.spec.snapshot for attempt in status.attempts}) == 1
    assert launches_in(store()) == []


def test_a_requeue_is_no_end(scheduler, plain):
    plain.grid("g", CHAIN)
    submit()
    run_tail(scheduler.jobs[0].preempt())
    assert (plain.states("g"), len(scheduler.jobs)) == (["pending", "waiting"], 1)


def test_a_child_follows_a_parent_that_was_killed_while_other_jobs_run(
    scheduler, plain, monkeypatch
):
    monkeypatch.setattr(agenda, "FEW", 0)
    plain.grid("g", f"{CHAIN}\nlauncher(x=9)")
    submit()
    scheduler.job("x=1").kill()
    run_tail(scheduler.job("x=1"))
    finish(scheduler.job("x=1"))
    assert plain.states("g") == ["completed", "pending", "pending"]


def test_what_is_decided_later_has_the_code_and_the_configs_of_its_launch(scheduler, plain):
    plain.grid("g", BEST)
    submit()
    first, second = scheduler.jobs
    for name in ("plain.py", "grids/g.py", "config/config.yaml", "pyproject.toml"):
        (plain.root / name).rename(plain.root / f"{name}.away")
    finish(first, loss=2)
    finish(second, loss=1)
    [child] = scheduler.live
    spec = child.attempt.spec
    assert child.attempt.config()["gate"] == second.sig
    assert (spec.snapshot, spec.project) == (first.attempt.spec.snapshot, str(plain.root))
    assert spec.config_files == first.attempt.spec.config_files


def test_a_tail_reads_few_xps_of_a_large_grid(scheduler, plain, monkeypatch):
    monkeypatch.setattr(agenda, "FEW", 4)
    monkeypatch.setattr(agenda, "NEXT_IN_LINE", 2)
    scheduler.limit = 5
    plain.grid("g", "for x in range(20):\n    launcher.after(launcher(x=x))(x=x, gate='child')")
    submit()
    read, observe = [], advancing.observe
    monkeypatch.setattr(
        advancing,
        "observe",
        lambda *args, **kwargs: read.extend(args[1]) or observe(*args, **kwargs),
    )
    finish(scheduler.live[0])
    assert len(scheduler.live) == 5 and len(read) < 12
    finish_all(scheduler)
    assert plain.states("g") == ["completed"] * 40
    assert len(scheduler.jobs) == 40 and launches_in(store()) == []


def test_a_later_command_replaces_the_launch_under_the_old_tails(scheduler, plain):
    plain.grid("g", CHAIN)
    submit()
    run_id = Launch.read(store(), "g").run_id
    plain.grid("g", "parent = launcher(x=1)\nlauncher.slurm(time=7).after(parent)(x=3)")
    submit()
    assert Launch.read(store(), "g").run_id == run_id
    finish_all(scheduler)
    assert [job.overrides for job in scheduler.jobs] == [["x=1"], ["x=3"]]
    assert scheduler.jobs[1].spec.resources.time == 7


def test_a_command_with_a_pattern_leaves_the_rest_going_on(scheduler, plain):
    plain.grid("g", BEST)
    submit()
    submit(patterns=["x=1"])
    finish_all(scheduler)
    assert plain.states("g") == ["completed"] * 3


def test_a_command_with_a_pattern_begins_no_decision(scheduler, plain):
    plain.grid("g", BEST)
    submit(patterns=["!x=3"])
    finish_all(scheduler)
    assert plain.states("g") == ["completed", "completed", "waiting"]


def test_the_tail_of_one_grid_serves_another_that_shares_its_xp_or_its_room(scheduler, plain):
    scheduler.limit = 2
    plain.grid("first", "launcher(x=1)\nlauncher(x=8)")
    plain.grid("shares", CHAIN)
    plain.grid("crowded", "launcher(x=5)")
    submit("first")
    submit("shares")
    assert "leaves no room for any job" in orch("grid", "crowded", "--no-monitoring").stderr
    finish(scheduler.job("x=8"))
    assert plain.states("crowded") == ["pending"]
    finish(scheduler.job("x=1"))
    assert plain.states("shares") == ["completed", "pending"]


def test_a_single_xp_waits_for_a_parent_of_another_launch(scheduler, plain):
    plain.write("config/config.yaml", "x: 0\ncontinue_from: null\nslurm: {gpus: 0}\n")
    [parent] = orchestrator.launch(["x=1"])
    [child] = orchestrator.launch([f"continue_from={parent.sig}"])
    finish(scheduler.job(parent))
    assert [job.sig for job in scheduler.live] == [child.sig]


def test_a_cancelled_xp_stays_cancelled_and_the_rest_goes_on(scheduler, plain):
    scheduler.limit = 1
    plain.grid("g", "for x in range(4):\n    launcher(x=x)")
    first, second, *_ = submit()
    orchestrator.cancel(first.sig, second.sig)
    finish_all(scheduler)
    assert plain.states("g") == ["cancelled", "cancelled", "completed", "completed"]


@pytest.mark.parametrize("was_requeued", [False, True])
def test_a_pending_job_that_vanishes_may_have_been_cancelled(scheduler, plain, was_requeued):
    scheduler.declare(loses_jobs=True)
    plain.grid("g", f"{CHAIN}\nlauncher(x=9)")
    submit()
    job = scheduler.job("x=9")
    (job.preempt() if was_requeued else job).lose()
    finish_all(scheduler)
    assert plain.states("g") == ["completed", "completed", "failed"]


@pytest.mark.parametrize("command", [["cancel", "g"], ["grid", "g", "--cancel"]])
@pytest.mark.parametrize("moment", ["deciding", "claiming", "sending"])
def test_cancelling_stops_an_advance_that_is_under_way(
    scheduler, plain, monkeypatch, command, moment
):
    plain.grid("g", BEST)
    submit()
    finish(scheduler.jobs[0])
    # It can't wait for a job that this very thread is sending.
    monkeypatch.setattr(
        "orchestrator.grid.cancelling.wait_until_stopped", lambda store, statuses: []
    )
    monkeypatch.setattr("orchestrator.scheduling.stopping.wait_until_stopped", lambda *_: [])
    owner, name = {
        "deciding": (later_xps, "unfold"),
        "claiming": (advancing.Submitter, "_claim"),
        "sending": (advancing.Submitter, "_send_what_fits"),
    }[moment]
    real, calls = getattr(owner, name), []

    def cancel_first(*args, **kwargs):
        if not calls:
            calls.append(name)
            orch(*command)
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, cancel_first)
    finish(scheduler.jobs[1])
    assert calls and not scheduler.live
    assert launches_in(store()) == [] and not list(store().launches().glob("g/*.context"))


def test_a_cancellation_reaches_an_xp_that_a_tail_has_just_submitted(scheduler, plain, monkeypatch):
    plain.grid("g", CHAIN)
    _, child = submit()
    request_cancel = type(child.attempt).request_cancel

    def after_the_tail(attempt, reason):
        if scheduler.jobs[0].is_live:
            finish(scheduler.jobs[0])
        request_cancel(attempt, reason)

    monkeypatch.setattr(type(child.attempt), "request_cancel", after_the_tail)
    orchestrator.cancel(child.sig)
    assert len(scheduler.jobs) == 2 and plain.states("g") == ["completed", "cancelled"]


def test_a_refusal_in_a_job_is_shown_and_loses_nothing(scheduler, plain):
    plain.grid("g", f"{CHAIN}\nlauncher(x=9)")
    submit()
    scheduler.refusal = "Access/permission denied"
    finish(scheduler.job("x=1"))
    for command in (["status"], ["status", "g"], ["grid", "g", "--dry-run"]):
        told = orch(*command).stderr
        assert "g couldn't go on by itself" in told and "Access/permission denied" in told
    scheduler.refusal = None
    finish_all(scheduler)
    assert plain.states("g") == ["completed"] * 3
    assert "warning" not in orch("status").stderr


def test_an_advance_that_cannot_run_is_shown(fake_backend, plain):
    fake_backend.declare(runs_tails=True)  # Its process doesn't know this back end.
    plain.grid("g", CHAIN)
    submit()
    finish(fake_backend.jobs[0])
    assert "There is no back end 'fake'" in orch("status").stderr


def test_each_run_of_a_grid_ends_once(scheduler, plain, monkeypatch):
    ends = []
    monkeypatch.setattr(alerts, "are_on", lambda project: True)
    monkeypatch.setattr(
        alerts,
        "send_due",
        lambda project, launch, statuses, has_ended: (
            has_ended
            and ends.append((launch.run_id, [(status.state, status.epoch) for status in statuses]))
        ),
    )
    plain.grid("g", "launcher(x=1)\nlauncher(x=2)")
    submit()
    run_tail(scheduler.jobs[0].fail())
    submit()
    finish_all(scheduler)
    submit()
    submit(retry=True)
    finish_all(scheduler)
    (first_run, first), (second_run, second) = ends
    assert sorted(first) == [("completed", 1), ("failed", 0)] and second == [("completed", 1)] * 2
    assert first_run != second_run


def test_the_environment_is_stored_without_secrets_and_only_while_needed(
    scheduler, plain, monkeypatch
):
    plain.write(".env", "COLOUR=ultramarine\n")
    monkeypatch.setenv("MY_TOKEN", "x7Kq2mZp9Lw4Rt8v")
    monkeypatch.setenv("SHAPE", "dodecahedron")
    plain.grid("g", CHAIN)
    submit()

    def holders(text):
        files = filter(os.path.isfile, store().folder.rglob("*"))
        return [path for path in files if text.encode() in path.read_bytes()]

    [context] = holders("dodecahedron")
    assert stat.S_IMODE(context.stat().st_mode) == 0o600
    assert holders("ultramarine") == holders("x7Kq2mZp9Lw4Rt8v") == []
    monkeypatch.setenv("SHAPE", "set by the job")
    monkeypatch.setenv("SLURM_NTASKS", "4")
    restored = Launch.read(store(), "g").context().restored_environment()
    assert (restored["SHAPE"], restored["MY_TOKEN"]) == ("dodecahedron", "x7Kq2mZp9Lw4Rt8v")
    assert restored["COLOUR"] == "ultramarine" and "SLURM_NTASKS" not in restored
    finish_all(scheduler)
    assert holders("dodecahedron") == []


def test_a_pickle_of_another_user_is_not_loaded(scheduler, plain, monkeypatch):
    plain.grid("g", CHAIN)
    submit()
    launch = Launch.read(store(), "g")
    real = os.fstat
    monkeypatch.setattr(
        os, "fstat", lambda fd: os.stat_result([*real(fd)[:4], 4321, *real(fd)[5:]])
    )
    with pytest.raises(RecordError, match="another user's"):
        launch.context()


def test_gc_keeps_the_snapshot_of_an_undecided_grid_and_lists_old_launches(scheduler, plain):
    plain.grid("g", BEST)
    submit()
    plain.write("plain.py", "# Edited, so that only the launch names this snapshot.")
    submit()
    snapshot = store().snapshot(Launch.read(store(), "g").code["snapshot"])

    def listed():
        long_ago = time.time() - 3 * 86400
        for path in (snapshot, store().launches() / "g"):
            os.utime(path, (long_ago, long_ago))
        return orch("gc", "--json").stdout

    assert snapshot.name not in listed() and "launches" not in listed()
    orchestrator.cancel("g")
    assert snapshot.name in listed() and "launches" in listed()


def test_a_note_outlives_a_holder_that_fails_and_one_that_is_silent(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "SILENT_SECONDS", 0.2)
    first, second = Turns(tmp_path), Turns(tmp_path)
    second.leave(Note(["a/train"]))
    with pytest.raises(KeyboardInterrupt), first.lease(), first.reading():
        raise KeyboardInterrupt
    monkeypatch.setattr(first, "_show_life", threading.Event.wait)
    with first.lease(), second.lease() as is_taken_over, second.reading() as note:
        assert is_taken_over and note.ended == ["a/train"]
    assert not second.have_notes()


def test_the_holder_of_the_lease_acts_on_news_that_comes_meanwhile(scheduler, plain, monkeypatch):
    monkeypatch.setattr(agenda, "FEW", 0)
    plain.grid("g", f"{CHAIN}\nlauncher.after(launcher(x=3))(x=4)")
    submit()
    late = scheduler.job("x=3")

    def end_meanwhile(job):
        scheduler.on_submit = None
        late.attempt.end(ExitRecord("completed"))
        Turns(store().launches() / "g").leave(Note([f"{late.sig}/train"]))

    scheduler.on_submit = end_meanwhile
    finish(scheduler.job("x=1"))
    assert plain.states("g") == ["completed", "pending"] * 2


def test_a_keeper_goes_on_after_a_tail_that_took_its_news_and_found_no_room(
    scheduler, plain, monkeypatch
):
    plain.grid("g", CHAIN)
    submit()
    parent, leave = scheduler.jobs[0].finish(), Turns.leave

    def leave_to_a_tail(self, note):
        monkeypatch.setattr(Turns, "leave", leave)
        left = leave(self, note)
        scheduler.limit = 0
        run_tail(parent)
        scheduler.limit = None
        assert not left.exists() and not scheduler.live
        return left

    monkeypatch.setattr(Turns, "leave", leave_to_a_tail)
    advance(store(), "g", Note(wants_all=True), tail.KEEPER, tell=lambda message: None)
    assert plain.states("g") == ["completed", "pending"]


def test_news_that_comes_during_a_question_is_acted_on_after_a_no(scheduler, plain, monkeypatch):
    monkeypatch.setattr(launching, "run_advance", tail.run_advance)
    plain.grid("g", CHAIN)
    submit()

    def end_meanwhile(question):
        parent = scheduler.jobs[0].finish()
        Turns(store().launches() / "g").leave(Note([f"{parent.sig}/train"]))
        return False

    monkeypatch.setattr("orchestrator.grid.api.ask", end_meanwhile)
    with pytest.raises(UsageError, match="Nothing was changed"):
        submit(clear=True, yes=False)
    assert plain.states("g") == ["completed", "pending"]


def test_a_command_and_a_tail_do_not_wait_for_each_other(scheduler, plain, monkeypatch):
    scheduler.declare(requeues_unasked=True)  # So a job counts as live after its exit record.
    monkeypatch.setattr(stopping, "STOP_SECONDS", 0)
    plain.grid("g", f"{CHAIN}\nlauncher(x=9)")
    submit()
    woken = []
    monkeypatch.setattr(tail, "run_advance", lambda *arguments: woken.append(arguments))
    failed = scheduler.job("x=1").fail()
    failed.state = State.RUNNING
    run_tail(failed)
    assert len(woken) == 1 and plain.statuses("g")[0].live
    submit(retry=True)
    assert scheduler.job("x=1") is not failed

    replaced = scheduler.job("x=9").start()
    stopping.cancel_jobs(store(), plain.statuses("g")[2:], Reason.REPLACED)
    run_tail(replaced)
    assert len(woken) == 1


def test_a_grid_is_cancelled_by_the_name_of_the_callers_own_record(scheduler, plain):
    record = f"g@{user_name(os.getuid())}"
    plain.grid("g", BEST)
    submit()
    grids = store().folder / "grids"
    (grids / "g.json").rename(grids / f"{record}.json")
    orchestrator.cancel(record)
    assert not scheduler.live and launches_in(store()) == []


class OnePlace(Keeper):
    """A keeper at a site whose limit is a single job."""

    def __init__(self, scheduler):
        self.scheduler, self.was_armed = scheduler, False
        scheduler.limit = 1

    def arm(self, resources, job_ids, seconds):
        self.was_armed = True
        if self.scheduler.live:
            raise SubmitLimit("The queue is full.")
        self.scheduler.limit = 0

    def is_wanted(self):
        return self.was_armed

    def dismiss(self):
        self.was_armed, self.scheduler.limit = False, 1


def test_under_a_limit_of_one_job_a_watcher_takes_the_keepers_place(scheduler, plain, monkeypatch):
    keeper = OnePlace(scheduler)
    monkeypatch.setattr(scheduler.backend_class, "keeper", lambda self, folder: keeper)
    monkeypatch.setattr(advancing, "ROOM_SECONDS", 600)
    monkeypatch.setattr(advancing, "_ROOM_PAUSE_SECONDS", 0)
    plain.grid("g", CHAIN)
    assert "room only for the grid's keeper" in orch("grid", "g", "--no-monitoring").stderr
    outcome = submit()
    for _ in range(2):
        outcome.tend([0, 1])
        [job] = scheduler.live
        job.finish()
    assert plain.states("g") == ["completed"] * 2
