"""A job that a release left in Slurm's queue still runs."""

import json

import frozen
import pytest
from released import orch_json, unpacker, wait_for_the_answer
from support import shell

pytestmark = pytest.mark.parametrize("release", frozen.RELEASES)


@pytest.fixture
def unpack(release, tmp_path, monkeypatch):
    yield from unpacker(release, tmp_path, monkeypatch)


def test_a_job_in_slurms_queue_runs_to_its_end(slurm, unpack):
    project = unpack("slurm_queue")
    project.write("job.py", "raise SystemExit('this is not the code that was submitted')")
    [script] = project.root.glob("outputs/submissions/*/job.sbatch")
    job_id = shell("sbatch", "--parsable", script)  # It is held, as it was.
    [attempt] = project.root.glob("outputs/xps/*/attempts/1/attempt.json")
    attempt.write_text(json.dumps(json.loads(attempt.read_text()) | {"job_id": job_id}))
    [adopted] = orch_json("grid", "queued", "--no-monitoring")
    assert (adopted["state"], adopted["job_id"]) == ("pending", job_id)
    shell("scontrol", "release", job_id)
    assert [attempt.spec.job_id for attempt in wait_for_the_answer(project).attempts] == [job_id]
