"""Why a job stops, where a crashed controller has forgotten that."""

import pytest

from orchestrator.backends.running import SUBMISSION
from orchestrator.backends.slurm.inside import SlurmJob, _JobFields
from orchestrator.config.resources import Resources

NOTICE = "slurmstepd: error: *** JOB 9 ON node2 CANCELLED AT 2026-01-01T10:51:28{} ***\n"


@pytest.mark.parametrize(
    "cause, requeues, expected",
    [(" DUE TO PREEMPTION", 0, "preempted"), ("", 0, None), (" DUE TO PREEMPTION", 1, None)],
    ids=["preempted", "cancelled", "an earlier start was preempted"],
)
def test_a_notice_from_before_the_worker_began(tmp_path, monkeypatch, cause, requeues, expected):
    (tmp_path / "0.log").write_text(NOTICE.format(cause))
    monkeypatch.setenv(SUBMISSION, str(tmp_path))
    monkeypatch.setenv("SLURM_RESTART_COUNT", str(requeues))
    blank = _JobFields(*["N/A"] * len(_JobFields._fields))
    answer = blank._replace(State="COMPLETING", RestartCnt=str(requeues))
    monkeypatch.setattr(SlurmJob, "_ask", lambda self: answer)
    assert SlurmJob(Resources()).interruption() == expected
