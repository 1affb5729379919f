"""Which files a state costs, and that they are read in an order which a job can't outrun."""

from unittest import mock

import pytest
from support import launch

from orchestrator.backends.base import Job
from orchestrator.experiment.attempt import ExitRecord
from orchestrator.experiment.state import State
from orchestrator.states.observation import observe_attempt


@pytest.mark.parametrize(
    ("exit_record", "job"),
    [
        (None, Job(State.PENDING)),
        (None, Job(State.RUNNING)),
        (ExitRecord("requeued", "preempted"), Job(State.PENDING)),
        (ExitRecord("completed"), None),
        (ExitRecord("failed", "exception"), Job(State.FAILED)),
        (ExitRecord("cancelled", "by request"), None),
    ],
)
def test_the_common_states_cost_no_file(fake_backend, plain, exit_record, job):
    attempt = launch().attempt
    with (
        mock.patch("builtins.open", side_effect=AssertionError),
        mock.patch.multiple("os", open=mock.DEFAULT, stat=mock.DEFAULT, listdir=mock.DEFAULT) as os,
    ):
        observe_attempt(attempt, exit_record, job, being_submitted=False)
    assert not any(call.called for call in os.values())


def test_a_job_that_ends_while_its_back_end_is_asked_is_completed(fake_backend, plain, monkeypatch):
    job = fake_backend.job(launch()).start()
    backend = fake_backend.backend_class
    states = backend.states

    def states_after_the_end(self, attempts):
        if job.is_live:
            job.finish().lose()
        return states(self, attempts)

    monkeypatch.setattr(backend, "states", states_after_the_end)
    assert plain.states() == ["completed"]
