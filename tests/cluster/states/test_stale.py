"""A job records what it was made from, wherever it runs."""

import json

import pytest

from orchestrator import run_grid


@pytest.mark.parametrize("backend", ["local", "slurm"], indirect=True)
def test_a_job_records_its_inputs(backend, counting):
    [status] = run_grid("g", silent=True)
    own, of_xp = (
        json.loads((folder / "inputs.json").read_text())
        for folder in (status.attempt.folder, status.folder)
    )
    assert own == of_xp
    assert [list(own[kind]) for kind in ("code", "data", "variables")] == [
        ["counting.py", "helper.py"],
        ["data.txt", "words"],
        ["SCALE", "LAB_TOKEN"],
    ]
    assert status.stale == []
    counting.write("helper.py", "VERSION = 2\n")
    assert counting.stale() == [["helper.py has changed"]]
