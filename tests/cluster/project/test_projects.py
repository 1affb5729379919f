"""A copy of an XP folder has no say over the original's jobs, and a moved one keeps them."""

import shutil

import pytest
from support import Sandbox, live_jobs, wait_for

import orchestrator


def copy_of(sandbox):
    return Sandbox(shutil.copytree(sandbox.root, sandbox.root.with_name("copy"), symlinks=True))


@pytest.mark.parametrize("backend", ["local", "slurm"], indirect=True)
def test_a_copy_of_an_xp_folder_does_not_control_the_originals_jobs(backend, plain, tmp_path):
    plain.grid("g", f"launcher(gate='{tmp_path / 'gate'}')")
    orchestrator.run_grid("g", monitor=False)
    wait_for(lambda: plain.states() == ["running"])
    copy = copy_of(plain)
    [status] = copy.statuses()
    assert (status.state, status.reason, status.live) == ("cancelled", "copied", False)
    assert str(plain.root) in status.message
    orchestrator.cancel(status.sig, project=copy.root)
    # With this record damaged, its job is looked for among the submissions.
    (status.folder / "xp.json").write_text("damaged")
    copy.orch("cancel", status.sig, status=None)
    copy.orch("grid", "g", "--clear", "--yes", "--no-monitoring")
    assert live_jobs(plain, backend) == {status.sig: 1}
    (tmp_path / "gate").touch()
    wait_for(lambda: not any(xp.live for xp in [*plain.statuses(), *copy.statuses()]))
    assert plain.states() == copy.states() == ["completed"]


def test_a_moved_xp_folder_keeps_its_jobs(slurm, plain, tmp_path, monkeypatch):
    plain.write(
        "config/config.yaml", "x: 0\nslurm: {gpus: 0, additional_parameters: {hold: true}}\n"
    )
    orchestrator.launch([])
    monkeypatch.setenv("ORCH_DIR", str((plain.root / "outputs").rename(tmp_path / "moved")))
    [status] = plain.statuses()
    assert status.state == "pending"
    orchestrator.cancel(status.sig)
    wait_for(lambda: not live_jobs(plain, "slurm"))
