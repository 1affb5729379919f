"""What `orch doctor --job` advises when its test job never leaves the queue."""

import pytest

from orchestrator.backends.base import Job
from orchestrator.backends.slurm.backend import SlurmBackend
from orchestrator.config.resources import Resources
from orchestrator.experiment.state import State
from orchestrator.experiment.store import Store
from orchestrator.upkeep.probe_findings import ProbeResult, report_findings
from orchestrator.util.findings import DoctorReport, Section


@pytest.mark.parametrize(
    ("reason", "advice"),
    [
        ("JobHeldUser", "Something holds new jobs"),
        ("PartitionNodeLimit", "choose another --partition"),
        ("QOSMaxJobsPerUserLimit", "A limit of your account or QOS"),
        ("Resources", "give a longer --wait"),
        ("a back end's own words", "add nodes, or ask for less"),
        (None, "give a longer --wait"),
    ],
)
def test_a_pending_job_gets_advice_for_its_reason(tmp_path, reason, advice):
    job = Job(State.PENDING, reason)
    result = ProbeResult(tmp_path, Resources(), SlurmBackend(Store(tmp_path)), 2, wait=5, job=job)
    report = DoctorReport()
    report_findings(Section(report, "Test job"), result)
    [problem] = report.problems
    assert (reason or "pending") in problem.message
    assert advice in problem.next
