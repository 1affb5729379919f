"""A Dora project's grid that goes on after its command has ended."""

import pytest
from dora_projects import CONFIG, HYDRA, open_lab
from in_process import orch
from support import wait_for

import orchestrator

pytestmark = pytest.mark.filterwarnings(r"ignore:(?s).*(version_base|Future Hydra)")


@pytest.fixture
def lab(builtin, monkeypatch):
    yield from open_lab(builtin, HYDRA, monkeypatch)


def test_what_is_decided_later_is_composed_by_the_snapshots_module(lab):
    best = "launcher.best([launcher(x=1, gate='go')], 'valid.loss', mode='min')"
    lab.grid("g", f"launcher.after({best})(x=3)")
    orch("grid", "g", "--no-monitoring")
    lab.write("train.py", "raise SystemExit('edited')")
    lab.write("conf/config.yaml", CONFIG.replace("lr: 0.1", "lr: 0.2"))
    lab.sandbox.write("go", "")
    wait_for(lambda: not list(lab.root.glob("runs/launches/*/g/launch.json")), 400)
    lab.write("train.py", HYDRA)
    _, child = orchestrator.status("g")
    assert (child.state, child.attempt.config()["lr"]) == ("completed", 0.1)
