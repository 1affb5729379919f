"""Grids that go on in the local queue after their command has ended."""

import pytest
from in_process import orch
from local_queue import kill_runners
from support import endings, wait_for
from unattended import environment_of, wait_for_end, worker_of

from orchestrator import run_grid

APP = """
import hydra

@hydra.main(config_path="conf", config_name="app", version_base=None)
def main(cfg):
    return cfg.lr * cfg.scale

if __name__ == "__main__":
    main()
"""


def test_a_completed_xp_of_a_plain_grid_starts_no_python(plain, monkeypatch):
    plain.write(
        "../site/sitecustomize.py", "import sys\nopen('starts', 'a').write(str(sys.orig_argv))"
    )
    monkeypatch.setenv("PYTHONPATH", str(plain.root.parent / "site"))
    plain.grid("g", "launcher()\nlauncher(fail=True)")
    orch("grid", "g", status=1)
    starts = plain.root / "starts"
    wait_for(lambda: "grid.tail" in starts.read_text())
    assert starts.read_text().count("grid.tail") == 1 and "advance" not in starts.read_text()


def test_a_grid_goes_on_although_its_worker_and_its_runner_are_killed(plain):
    plain.grid("g", "launcher.after(launcher(gate='go'))(x=2)")
    orch("grid", "g", "--no-monitoring")
    worker = worker_of(plain.statuses("g")[0])
    kill_runners(plain)
    worker.kill()
    plain.write("go", "")
    parent, child = wait_for_end(plain)
    assert endings(parent) == [("failed", "killed"), ("completed", None)]
    assert endings(child) == [("completed", None)]


def test_an_old_job_submits_a_later_commands_xps_with_that_ones_environment(plain, monkeypatch):
    monkeypatch.setenv("WHO", "first")
    plain.grid("g", "launcher(gate='go')")
    orch("grid", "g", "--no-monitoring")
    monkeypatch.setenv("WHO", "second")
    plain.grid("g", "launcher.after(launcher(gate='go'))(x=2)")
    orch("grid", "g", "--no-monitoring")
    plain.write("go", "")
    assert [environment_of(status)["WHO"] for status in wait_for_end(plain)] == ["first", "second"]


@pytest.mark.parametrize("snapshot, scale", [(True, 1), (False, 100)])
def test_a_script_that_is_decided_later_has_the_config_that_its_job_has(plain, snapshot, scale):
    plain.write("app.py", APP)
    plain.write("conf/app.yaml", "lr: 1\nscale: 1\nparent: null\n")
    plain.grid(
        "g",
        """
        best = launcher.best([launcher(gate="go")], "valid.loss", mode="min")
        launcher.script("app.py").slurm(gpus=0)(parent=best, lr=3)
        """,
    )
    run_grid("g", monitor=False, silent=True, snapshot=snapshot)
    plain.write("conf/app.yaml", "lr: 1\nscale: 100\nparent: null\n")
    plain.write("go", "")
    parent, child = wait_for_end(plain)
    assert child.state == "completed"
    assert child.attempt.config() == {"lr": 3, "scale": scale, "parent": parent.sig}
