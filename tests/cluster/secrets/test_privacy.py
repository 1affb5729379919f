"""A Slurm job's script is no more readable than what its values came from."""

import os
from pathlib import Path

import pytest
from in_process import orch
from other_readers import TYPED, give, open_site, readers
from support import Sandbox

import orchestrator

pytestmark = pytest.mark.fresh_composers


@pytest.fixture
def site(monkeypatch):
    yield from open_site(monkeypatch)


@pytest.fixture
def lab(site, monkeypatch):
    sandbox = Sandbox.with_plain_main(site / "home" / "project")
    monkeypatch.chdir(sandbox.root)
    yield sandbox
    sandbox.close()


@pytest.mark.parametrize(
    "way", ["grid", "config file", "typed into the config", "typed as an override", "set-up line"]
)
def test_values_from_anywhere_private_close_the_records_and_the_job_script(lab, slurm, way):
    held = "slurm: {gpus: 0, comment: the-site, additional_parameters: {hold: true}}\n"
    lab.write("config/config.yaml", f"x: {TYPED if way == 'typed into the config' else 0}\n{held}")
    if way == "grid":
        give(lab.grid("g", f"launcher(x={TYPED[3:]!r})"), 0o600)
        orch("grid", "g", "--no-monitoring")
    elif way == "config file":
        orch(
            "launch",
            "--config",
            give(lab.write("../mine.yaml", f"x: {TYPED[3:]}\n"), 0o600),
            "--no-tail",
        )
    elif way == "set-up line":
        orchestrator.launch([], slurm={"setup": [f"export HF_TOKEN={TYPED}"]})
    else:
        orch("launch", *[f"x={TYPED}"] * (way == "typed as an override"), "--no-tail")
    assert lab.states() == ["pending"] and readers(TYPED[3:]) == []
    if way != "typed as an override":
        assert readers("the-site", Path(os.environ["ORCH_DIR"], "submissions")) == []
