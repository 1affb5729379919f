"""What the worker records when its job is stopped, and whether it requeues the job."""

import dataclasses

import pytest

from orchestrator.backends.running import RunningJob
from orchestrator.config.resources import Resources
from orchestrator.errors import BackendError
from orchestrator.experiment.reasons import Reason
from orchestrator.worker.context import Run
from orchestrator.worker.exits import end_stopped

NO_ANSWER = BackendError("no answer")


class StoppedJob(RunningJob):
    def __init__(self, cause):
        super().__init__(Resources())
        self.cause = cause
        self.requeues = 0

    def interruption(self):
        if isinstance(self.cause, Exception):
            raise self.cause
        return self.cause

    def requeue(self, avoiding=()):
        self.requeues += 1


def stop(xp, cause, out_of_time=False, limit=1):
    """The state and reason on record afterwards, and how often the job was requeued."""
    attempt, job = xp.latest(), StoppedJob(cause)
    attempt.spec = dataclasses.replace(attempt.spec, resources={"max_num_timeout": limit})
    end_stopped(Run(xp, xp.folder), attempt, job, out_of_time)
    record = attempt.exit_record()
    return record and (record.state, record.reason), job.requeues


@pytest.mark.parametrize(
    ("cause", "out_of_time", "limit", "recorded", "requeues"),
    [
        (None, False, 1, ("cancelled", "interrupted"), 0),
        (Reason.PREEMPTED, False, 1, ("requeued", "preempted"), 1),
        (Reason.PREEMPTED, True, 1, ("requeued", "time limit"), 1),
        (Reason.PREEMPTED, False, 0, ("failed", "too many requeues"), 0),
        (Reason.TIME_LIMIT, True, 0, ("failed", "time limit"), 0),
        (Reason.NODE_FAILURE, True, 1, ("failed", "node failure"), 0),
        (Reason.REQUEUED_BY_SCHEDULER, False, 1, None, 0),
        (NO_ANSWER, False, 1, ("failed", "killed"), 0),
        (NO_ANSWER, True, 1, ("requeued", "time limit"), 1),
    ],
)
def test_the_cause_of_a_stop_decides(shelf, cause, out_of_time, limit, recorded, requeues):
    assert stop(shelf.add(state="running"), cause, out_of_time, limit) == (recorded, requeues)


def test_a_cancellation_wins_over_what_the_scheduler_says(shelf):
    xp = shelf.add(state="running")
    xp.latest().request_cancel(Reason.BY_REQUEST)
    assert stop(xp, Reason.PREEMPTED) == (("cancelled", "by request"), 0)
