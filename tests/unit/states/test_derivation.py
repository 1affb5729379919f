"""What state an attempt is in, as a table."""

from pathlib import Path

import pytest

from orchestrator.backends.base import Capabilities, Elsewhere, Job
from orchestrator.errors import BackendError
from orchestrator.experiment.attempt import Cancellation, ExitRecord, Heartbeat
from orchestrator.experiment.state import State
from orchestrator.states.derivation import Observation, derive_status

NOW, JUST_NOW, LONG_AGO = 10_000, 9_999, 0
SLURM = Capabilities(requeues_unasked=True, loses_jobs=True)
LOCAL = Capabilities()
FOREGROUND = Capabilities(is_queued=False)
DORA = Capabilities(requeues_unasked=True, runs_worker=False)
DOWN, ELSEWHERE = BackendError("down"), Elsewhere("far")
BY_REQUEST = Cancellation("by request")
PENDING, RUNNING = Job(State.PENDING, "Priority"), Job(State.RUNNING, "running")
HIDDEN = Job(State.UNKNOWN, "private", is_hidden=True)
FAILED, CANCELLED = Job(State.FAILED), Job(State.CANCELLED)


def exited(state, reason=None, time=LONG_AGO, **fields):
    return {"exit_record": ExitRecord(state, reason, time=time, **fields)}


def beat(time):
    worker = {"host": "node1", "pid": 1, "started": 0}
    return {"heartbeat": Heartbeat(worker, "1", ["node1"], 1, LONG_AGO, time)}


def failed(reason, **fields):
    return Job(State.FAILED, reason, **fields)


def derive(facts):
    defaults = {"now": NOW, "backend": "slurm", "capabilities": SLURM, "created": LONG_AGO}
    return derive_status(Observation(**defaults | facts))


def check(facts, expected):
    """`expected` is the state, the reason after a colon, and "live " before them if it is."""
    status = derive(facts)
    reason = f": {status.reason}" if status.reason else ""
    assert f"{'live ' if status.live else ''}{status.state}{reason}" == expected


CRASH = exited("failed", "exception")
RECENT_CRASH = exited("failed", "exception", JUST_NOW)
REQUEUE = exited("requeued", "preempted")


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        (exited("completed"), "completed"),
        (exited("completed") | {"job": RUNNING}, "live completed"),
        (exited("completed") | {"error": DOWN}, "completed"),
        (exited("cancelled", "interrupted"), "cancelled: interrupted"),
        (exited("unsubmitted", "no room"), "new: no room"),
        (exited("unsubmitted") | {"cancellation": BY_REQUEST}, "cancelled: by request"),
        (CRASH | {"job": failed("node failure")}, "failed: exception"),
        (CRASH | {"original": Path("there")}, "failed: exception"),
        # The scheduler has requeued the job all the same.
        (CRASH | {"job": PENDING}, "live pending: requeued: exception"),
        (CRASH | {"job": RUNNING}, "live running"),
        (RECENT_CRASH | {"job": RUNNING}, "live failed: exception"),
        (RECENT_CRASH | {"job": RUNNING, "capabilities": DORA}, "live running"),
        (CRASH | {"job": Job(State.RUNNING, "completing")}, "live failed: exception"),
        (CRASH | {"job": PENDING, "capabilities": LOCAL}, "live failed: exception"),
        (CRASH | {"job": PENDING, "cancellation": BY_REQUEST}, "live failed: exception"),
        (exited("failed", "no progress") | {"job": PENDING}, "live failed: no progress"),
        (RECENT_CRASH | {"job": HIDDEN}, "live failed: exception"),
        (CRASH | {"job": HIDDEN}, "failed: exception"),
        # The surviving ranks know only that another is gone.
        (exited("failed", "killed") | {"job": failed("time limit")}, "failed: time limit"),
        (exited("failed", "killed") | {"logged_cause": failed("crashed")}, "failed: crashed"),
        (exited("failed", "killed") | {"logged_cause": CANCELLED}, "failed: killed"),
    ],
)
def test_with_an_exit_record(facts, expected):
    check(facts, expected)


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"job": PENDING}, "live pending: Priority"),
        ({"job": RUNNING}, "live running"),
        (REQUEUE | {"job": PENDING}, "live pending: requeued: preempted"),
        (REQUEUE | {"job": RUNNING}, "live pending: requeued: preempted"),
        (REQUEUE | {"job": Job(State.PENDING, "stuck", is_stranded=True)}, "live pending: stuck"),
        ({"job": HIDDEN}, "live unknown: private"),
        ({"job": HIDDEN, "is_beating": True}, "live running"),
        ({"is_beating": True}, "live running"),
        ({"is_being_submitted": True}, "live pending: being submitted"),
        ({"job": FAILED, "has_successor": True}, "live pending: a new attempt is starting"),
        ({"original": Path("there")}, "cancelled: copied"),
    ],
)
def test_while_a_job_is_or_may_be_live(facts, expected):
    check(facts, expected)


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"job": failed("hang"), "cancellation": BY_REQUEST}, "cancelled: by request"),
        ({"job": failed("time limit"), "logged_cause": failed("killed")}, "failed: time limit"),
        ({"job": Job(State.NEW, "moved", is_whole_story=True)}, "new: moved"),
        ({"job": FAILED, "logged_cause": failed("preempted")}, "failed: preempted"),
        ({"job": CANCELLED}, "cancelled"),
        ({"job": CANCELLED, "logged_cause": failed("killed")}, "cancelled"),
        ({"job": CANCELLED, "logged_cause": failed("time limit")}, "failed: time limit"),
        ({"logged_cause": CANCELLED}, "cancelled"),
        (beat(LONG_AGO), "failed: killed"),
        (beat(LONG_AGO) | {"has_hung": True, "logged_cause": failed("killed")}, "failed: hang"),
        (beat(LONG_AGO) | {"job": Job(State.COMPLETED)}, "failed: killed"),
        (
            beat(JUST_NOW) | {"job": Job(State.COMPLETED)},
            "live unknown: the job has ended, and its exit record isn't visible yet",
        ),
        # It asked to be requeued, and never went on.
        (REQUEUE, "failed: preempted"),
        (REQUEUE | {"logged_cause": failed("killed")}, "failed: preempted"),
        (REQUEUE | {"logged_cause": failed("killed", failed_to_start=True)}, "failed: killed"),
        (exited("requeued", "to leave node1", nodes=["node1"]), "failed: node failure"),
        # No worker has reported.
        ({"job": FAILED}, "failed: never started"),
        ({"has_output": True}, "failed: never started"),
        ({"has_output": True, "has_started": True}, "failed: killed"),
        ({}, "failed: killed"),
        ({"capabilities": LOCAL}, "failed: never started"),
        ({"capabilities": FOREGROUND, "has_job_id": False}, "failed: killed"),
        ({"has_job_id": False}, "new: its launcher stopped before submitting it"),
    ],
)
def test_after_a_job_that_left_no_exit_record(facts, expected):
    check(facts, expected)


OUT_OF_REACH = "live unknown: far; `orch cancel` gives the job up"
UNSENT = {"has_job_id": False, "capabilities": LOCAL}


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"error": DOWN}, "live unknown: down"),
        ({"error": DOWN} | beat(JUST_NOW), "live unknown: down"),
        ({"error": DOWN, "capabilities": LOCAL} | beat(LONG_AGO), "live unknown: down"),
        ({"error": DOWN, "cancellation": BY_REQUEST}, "live unknown: down"),
        ({"error": ELSEWHERE}, OUT_OF_REACH),
        ({"error": ELSEWHERE} | beat(JUST_NOW), "live running"),
        ({"error": ELSEWHERE} | beat(JUST_NOW) | REQUEUE, OUT_OF_REACH),
        ({"error": ELSEWHERE} | beat(LONG_AGO), OUT_OF_REACH),
        ({"error": ELSEWHERE, "capabilities": LOCAL} | beat(LONG_AGO), "failed: killed"),
        ({"error": ELSEWHERE, "cancellation": BY_REQUEST}, "cancelled: by request"),
        ({"error": ELSEWHERE} | UNSENT, "new: its launcher stopped before submitting it"),
        ({"error": ELSEWHERE, "created": JUST_NOW} | UNSENT, OUT_OF_REACH),
        ({"error": ELSEWHERE, "is_being_submitted": True} | UNSENT, OUT_OF_REACH),
    ],
)
def test_when_the_back_end_cannot_be_asked(facts, expected):
    check(facts, expected)


def test_what_only_the_scheduler_knows_is_marked_to_be_written_down():
    status = derive({"job": failed("node failure", nodes=["node2"])})
    assert (status.is_from_scheduler, status.nodes) == (True, ["node2"])
    assert derive({"job": CANCELLED}).is_from_scheduler
    assert not derive({"logged_cause": failed("node failure")}).is_from_scheduler
    assert not derive({"job": Job(State.UNKNOWN, is_whole_story=True)}).is_from_scheduler
