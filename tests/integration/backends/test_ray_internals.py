"""The private names of Ray Train that orch uses."""

import sys

import pytest
from support import shell


def test_ray_train_still_has_the_helpers_that_a_job_does_without(tmp_path):
    pytest.importorskip("ray")
    script = f"""
from orchestrator.backends.ray import trainer as t
def kinds(kind):
    made = kind(lambda: None, run_config=t.RunConfig(name="run", storage_path={str(tmp_path)!r}))
    return {{type(one).__name__ for one in made._create_default_callbacks()}}
print(kinds(t.DataParallelTrainer) - kinds(t._LeanTrainer) == set(t._LeanTrainer.UNWANTED))
"""
    assert shell(sys.executable, "-c", script) == "True"
