"""A secret stays out of a job's script."""

from support import shell

import orchestrator

SECRET = "hunter2-s3cret"


def test_a_set_up_line_gets_its_secret_from_the_jobs_environment(plain, slurm, monkeypatch):
    monkeypatch.setenv("TEST_TOKEN", SECRET)
    plain.write(
        "config/config.yaml",
        "slurm:\n  gpus: 0\n  setup:\n    - export KEY='a ${oc.env:TEST_TOKEN} $b'\n",
    )
    [script] = orchestrator.launch(dry_run=True).requests
    [line] = [line for line in script.splitlines() if "KEY" in line]
    assert SECRET not in script
    assert shell("bash", "-c", f"{line}\nprintenv KEY") == f"a {SECRET} $b"
