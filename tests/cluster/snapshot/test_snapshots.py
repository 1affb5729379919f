"""A job on a cluster runs the code as it was at submission."""

import json
import os
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
from in_process import orch
from snapshotting import (
    commit_all,
    ended,
    git,
    make_reporting,
    put,
    report,
    waiting,
)
from support import shell, wait_for

import orchestrator
from orchestrator.project.discovery import find_project
from orchestrator.snapshot.provenance import describe_code, package_versions


@pytest.fixture
def reporting(plain, monkeypatch):
    return make_reporting(plain, monkeypatch)


@pytest.mark.parametrize("anywhere", ["local", "slurm"], indirect=True)
def test_a_job_runs_the_code_as_submitted_and_a_retry_takes_the_fix(anywhere, reporting):
    put(reporting, "edited.py", value="committed")
    commit = commit_all()
    put(reporting, "edited.py", "new.py", "src/gone/__init__.py")
    overrides = ["modules=[edited,new,gone,added]", "gate=relative"]
    reporting.write(
        "plain.py",
        (reporting.root / "plain.py").read_text().replace("if cfg.fail", "if cfg.x >= 0"),
    )
    with waiting(reporting, *overrides, backend=anywhere) as sig:
        put(reporting, "edited.py", "new.py", "added.py", "relative", value="later")
        shutil.rmtree("src")
        git("checkout", "plain.py")
    status = ended(sig)
    assert (status.state, status.exit_record.message) == ("failed", "ValueError: asked to fail")
    first = json.loads((status.attempt.folder / "report0.json").read_text())
    assert first == {
        "worker": {"edited": "old", "new": "old", "gone": "old", "added": None},
        "cwd": os.getcwd(),
    }
    code = describe_code(find_project().store, status.attempt)
    assert (code["commit"], code["dirty"]) == (commit, True)
    assert "+++ b/new.py" in Path(code["diff"]).read_text()
    assert package_versions(find_project().store, status.attempt)["torch"] == version("torch")

    orch("launch", *overrides, "--retry", "--no-monitoring")
    assert report(ended(sig))["worker"] == {
        "edited": "later",
        "new": "later",
        "gone": None,
        "added": "later",
    }


def test_a_requeued_job_keeps_its_snapshot(slurm, reporting):
    put(reporting, "edited.py")
    [status] = orchestrator.launch(["modules=[edited]", "gate=go"])
    wait_for((status.attempt.folder / "report0.json").exists, 90)
    put(reporting, "edited.py", value="later")
    shell("scontrol", "requeue", status.job_id)
    wait_for(status.attempt.exit_record, 90)
    Path("go").touch()
    status = ended(status.sig)
    assert (status.attempt.number, report(status)["worker"]) == (2, {"edited": "old"})
